"""What the kernel needs to know of a cache format. Imports no compiler: on the device, the methods get traced integers."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ...arguments import Source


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
    scale_group: int = 0  # each group of this many narrow channels has a scale in the row; 0: the row holds no scales
    scales_at: int = 0
    scale_words: int = 0
    exact_scales: bool = False  # they are powers of two, so an f16 product with one is not rounded

    def locate(self, source: Source, page: Any, row: Any, kv_head: Any) -> list[Any]:
        """The address of each piece. The three numbers have 64 bits."""
        tensors = (source.keys, source.values)[: len(self.pieces)]
        return [rows.address + page * rows.page_stride + row * rows.row_stride + kv_head * rows.head_stride for rows in tensors]

    def decode_scales(self, words: list[Any]) -> list[Any]:
        """The bits of each group's float32 scale, from the `scale_words` at `scales_at`."""
        return words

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
