"""Derives from a cache's format how one of its rows lies in the decode kernel's shared memory.

Imports no compiler: on the device, the methods get traced integers.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

from ...formats import BITS, KINDS, Storage
from ..arguments import Source


class RowSegment(NamedTuple):
    """Neighbouring channels of one type, in a row in shared memory."""

    dtype: str  # e4m3 | int8 | f16 | bf16
    channels: range
    at: int  # the first channel's offset in the row, in bytes

    @property
    def narrow(self) -> bool:
        """Whether its elements are bytes, which are widened to f16 on their way to the tensor cores."""
        return self.dtype in ("e4m3", "int8")

    @property
    def kind(self) -> str:
        """The type in which the tensor cores see it."""
        return "f16" if self.narrow else self.dtype

    def offset(self, channel: Any) -> Any:
        """Return a channel's offset in the row, in bytes."""
        return self.at + (channel - self.channels.start) * (1 if self.narrow else 2)


@dataclass(frozen=True)
class Row:
    """One position's keys and values, as they lie in shared memory."""

    pieces: tuple[int, ...]  # the bytes copied from each address that `locate` gives, laid end to end
    keys: tuple[RowSegment, ...]
    values: tuple[RowSegment, ...]
    planar: bool = False  # the pieces are a packed page's planes, rather than rows of the key and value tensors
    scale_dtype: str | None = None  # of the scales that the row itself holds
    scale_group: int = 0  # narrow channels per scale
    scales_at: int = 0  # their offset in the row, in bytes

    def locate(self, source: Source, page: Any, row: Any, kv_head: Any) -> list[Any]:
        """Return the global address of each piece. `page`, `row` and `kv_head` have 64 bits."""
        if self.planar:
            start = source.keys.address + page * source.keys.page_stride
            page_size = type(row)(source.page_size)
            return [start + page_size * at + row * size for at, size in zip(accumulate(self.pieces, initial=0), self.pieces, strict=False)]
        tensors = (source.keys, source.values)[: len(self.pieces)]
        return [rows.address + page * rows.page_stride + row * rows.row_stride + kv_head * rows.head_stride for rows in tensors]

    def decode_scales(self, words: list[Any]) -> list[Any]:
        """Turn the `scale_words` words at `scales_at` into the bits of each group's float32 scale."""
        return [(words[group // 4] >> group % 4 * 8 & 0xFF) << 23 for group in range(self.scale_count)] if self.exact_scales else words

    @property
    def scale_count(self) -> int:
        return len(self.keys[0].channels) // self.scale_group if self.scale_group else 0

    @property
    def scale_words(self) -> int:
        """The number of 32-bit words that hold the row's scales."""
        return -(-self.scale_count * BITS[self.scale_dtype] // 32) if self.scale_dtype else 0

    @property
    def exact_scales(self) -> bool:
        """Whether the scales are powers of two, so that an f16 product with one is not rounded."""
        return self.scale_dtype == "e8m0"

    @property
    def has_channel_scales(self) -> bool:
        """Whether the caller's `key_scale` and `value_scale` apply."""
        return self.keys[0].narrow and not self.scale_group

    @property
    def bulk_pieces(self) -> tuple[int, ...]:
        """The pieces that a bulk copy can move, which are multiples of 16 bytes. Only the last piece may be another size."""
        return tuple(size for size in self.pieces if size % 16 == 0)

    @property
    def stride(self) -> int:
        """The bytes between rows: an odd multiple of 16, so that eight rows fall in different banks and ldmatrix needs no swizzle."""
        return -(-sum(self.pieces) // 16) * 16 | 16


def supports(storage: Storage) -> bool:
    """Tell whether the kernel can read a cache.

    A packed row must be scaled e4m3, and then at most 64 channels of bf16. A value warp takes 64 channels and has one scale for them.
    """
    if not storage.packed:
        return True
    first, *rest = storage.packed.segments
    scaled = first.data.dtype == "e4m3" and first.scales is not None and first.scales.dtype in ("f32", "e8m0") and first.group % 64 == 0
    return scaled and all(segment.data.dtype == "bf16" and segment.data.length == 64 for segment in rest) and len(rest) <= 1


def describe_row(storage: Storage, dim: int, value_dim: int) -> Row:
    """Lay out a row of a cache that `supports` accepts. A packed row's planes, or a plain row's K and V, lie end to end."""
    if format := storage.packed:
        plane_at = list(accumulate(format.planes, initial=0))
        keys = tuple(RowSegment(data.dtype, channels, plane_at[data.plane] + data.at) for channels, (data, _) in format.by_channels.items())
        first = format.segments[0]
        assert first.scales
        return Row(
            pieces=format.planes,
            keys=keys,
            values=tuple(segment for segment in keys if segment.channels.start < value_dim),
            planar=len(format.planes) > 1,
            scale_dtype=first.scales.dtype,
            scale_group=first.group,
            scales_at=plane_at[first.scales.plane] + first.scales.at,
        )
    dtype = KINDS[storage.dtype]
    size = BITS[dtype] // 8
    keys = (RowSegment(dtype, range(dim), at=0),)
    if storage.separate_values:
        return Row(pieces=(dim * size, value_dim * size), keys=keys, values=(RowSegment(dtype, range(value_dim), at=dim * size),))
    return Row(pieces=(dim * size,), keys=keys, values=(RowSegment(dtype, range(value_dim), at=0),))
