"""DeepSeek V4: 448 e4m3 and 64 bfloat16 channels, keys and values alike. A page ends with its rows' scales, an exponent for each 64."""

from typing import Any

from ....formats import Storage
from ...arguments import Source
from .row import Row, Span

DATA_BYTES, SCALE_BYTES = 576, 8
SPANS = (Span("e4m3", range(448), at=0), Span("bf16", range(448, 512), at=448))


class SplitRow(Row):
    def locate(self, source: Source, page: Any, row: Any, kv_head: Any) -> list[Any]:
        start = source.keys.address + page * source.keys.page_stride
        return [start + row * DATA_BYTES, start + type(row)(source.page_size) * DATA_BYTES + row * SCALE_BYTES]

    def decode_scales(self, words: list[Any]) -> list[Any]:
        return [(words[group // 4] >> group % 4 * 8 & 0xFF) << 23 for group in range(self.scale_count)]


def describe(storage: Storage, dim: int, value_dim: int) -> Row:
    return SplitRow((DATA_BYTES, SCALE_BYTES), SPANS, SPANS, scale_group=64, scales_at=DATA_BYTES, scale_words=2, exact_scales=True)
