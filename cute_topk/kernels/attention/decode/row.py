"""How a cache row lies in the decode kernel's shared memory, derived from its format.

Imports no compiler: on the device, the methods get traced integers.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from ...formats import BITS, KINDS, Storage
from ..arguments import Source


class Span(NamedTuple):
    """Neighbouring channels of one type."""

    element: str  # e4m3 | int8 | f16 | bf16
    channels: range
    at: int  # the first channel's offset in the row, in bytes

    @property
    def narrow(self) -> bool:
        """Whether its elements are bytes, which are widened to f16 on their way to the tensor cores."""
        return self.element in ("e4m3", "int8")

    @property
    def kind(self) -> str:
        """The type in which the tensor cores see it."""
        return "f16" if self.narrow else self.element

    def offset(self, channel: Any) -> Any:
        return self.at + (channel - self.channels.start) * (1 if self.narrow else 2)


@dataclass(frozen=True)
class Row:
    """One position's keys and values, as they lie in shared memory."""

    pieces: tuple[int, ...]  # the bytes copied from each address that `locate` gives, laid end to end
    keys: tuple[Span, ...]
    values: tuple[Span, ...]
    planar: bool = False  # the pieces are a packed page's planes, rather than rows of the key and value tensors
    scale_dtype: str | None = None  # of the scales that the row itself holds
    scale_group: int = 0  # narrow channels per scale
    scales_at: int = 0

    def locate(self, source: Source, page: Any, row: Any, kv_head: Any) -> list[Any]:
        """The address of each piece. The three numbers have 64 bits."""
        if self.planar:
            start, page_size = source.keys.address + page * source.keys.page_stride, type(row)(source.page_size)
            return [start + page_size * at + row * size for at, size in zip(accumulate(self.pieces, initial=0), self.pieces, strict=False)]
        tensors = (source.keys, source.values)[: len(self.pieces)]
        return [rows.address + page * rows.page_stride + row * rows.row_stride + kv_head * rows.head_stride for rows in tensors]

    def decode_scales(self, words: list[Any]) -> list[Any]:
        """The bits of each group's float32 scale, from the `scale_words` at `scales_at`."""
        return [(words[group // 4] >> group % 4 * 8 & 0xFF) << 23 for group in range(self.scale_count)] if self.exact_scales else words

    @property
    def scale_words(self) -> int:
        return -(-self.scale_count * BITS[self.scale_dtype] // 32) if self.scale_dtype else 0

    @property
    def exact_scales(self) -> bool:
        """Whether the scales are powers of two, so that an f16 product with one is not rounded."""
        return self.scale_dtype == "e8m0"

    @property
    def bulk_pieces(self) -> tuple[int, ...]:
        """The pieces that are multiples of 16 bytes. Only the last may be shorter."""
        return tuple(size for size in self.pieces if size % 16 == 0)

    @property
    def stride(self) -> int:
        """An odd multiple of 16 bytes, so that eight rows fall in different banks and `ldmatrix` needs no swizzle."""
        return -(-sum(self.pieces) // 16) * 16 | 16

    @property
    def scale_count(self) -> int:
        return len(self.keys[0].channels) // self.scale_group if self.scale_group else 0

    @property
    def has_channel_scales(self) -> bool:
        """Whether the caller's `key_scale` and `value_scale` apply."""
        return self.keys[0].narrow and not self.scale_group


def supports(storage: Storage) -> bool:
    """Whether the kernel can read a cache. A warp takes 64 value channels, and has one scale for them."""
    if not storage.packed:
        return True
    first, *rest = storage.packed.segments
    scaled = first.data.dtype == "e4m3" and first.scales is not None and first.scales.dtype in ("f32", "e8m0") and first.group % 64 == 0
    return scaled and all(segment.data.dtype == "bf16" and segment.data.length == 64 for segment in rest) and len(rest) <= 1


def describe_row(storage: Storage, dim: int, value_dim: int) -> Row:
    if format := storage.packed:
        planes_at, first = list(accumulate(format.planes, initial=0)), format.segments[0]
        keys = tuple(Span(data.dtype, channels, planes_at[data.plane] + data.at) for channels, (data, _) in format.by_channels.items())
        values = tuple(span for span in keys if span.channels.start < value_dim)
        assert first.scales
        scales_at = planes_at[first.scales.plane] + first.scales.at
        return Row(format.planes, keys, values, len(format.planes) > 1, first.scales.dtype, first.group, scales_at)
    element = KINDS[storage.dtype]
    size, keys = BITS[element] // 8, (Span(element, range(dim), at=0),)
    if storage.separate_values:
        return Row((dim * size, value_dim * size), keys, values=(Span(element, range(value_dim), at=dim * size),))
    return Row((dim * size,), keys, values=(Span(element, range(value_dim), at=0),))
