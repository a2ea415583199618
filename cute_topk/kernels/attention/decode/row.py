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

    dtype: str  # e2m1 | e4m3 | int8 | f16 | bf16
    channels: range
    at: int  # the first channel's offset in the row, in bytes

    @property
    def narrow(self) -> bool:
        """Whether its elements are bytes or nibbles, which are widened to f16 on their way to the tensor cores."""
        return self.dtype not in ("f16", "bf16")

    @property
    def kind(self) -> str:
        """The type in which the tensor cores see it."""
        return "f16" if self.narrow else self.dtype

    def offset(self, channel: Any) -> Any:
        """Return a channel's offset in the row, in bytes."""
        within = channel - self.channels.start
        return self.at + (within >> 1 if self.dtype == "e2m1" else within * (BITS[self.dtype] // 8))


@dataclass(frozen=True)
class Row:
    """One position's keys and values, as they lie in shared memory."""

    pieces: tuple[int, ...]  # the bytes copied from each address that `locate` gives, laid end to end
    keys: tuple[RowSegment, ...]
    values: tuple[RowSegment, ...]
    tensors: tuple[str, ...] = ("keys",)  # the fields of `Source` that the pieces come from
    planar: bool = False  # the pieces are instead a packed page's planes
    scale_dtype: str | None = None  # of the scales that the row itself holds
    scale_group: int = 0  # narrow channels per scale
    scales_at: int = 0  # their offset in the row, in bytes

    def locate(self, source: Source, page: Any, row: Any, kv_head: Any) -> list[Any]:
        """Return the global address of each piece. `page`, `row` and `kv_head` have 64 bits."""
        if self.planar:
            start = source.keys.address + page * source.keys.page_stride
            page_size = type(row)(source.page_size.value)
            return [start + page_size * at + row * size for at, size in zip(accumulate(self.pieces, initial=0), self.pieces, strict=False)]
        tensors = [getattr(source, name) for name in self.tensors]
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
    def has_fine_scales(self) -> bool:
        """Whether a value warp's 64 channels have several scales. Those are too many for one thread to hold (see scales.py)."""
        return 0 < self.scale_group < 64

    @property
    def ratio_pitch(self) -> int:
        """The bytes of one group's scale ratios for a tile. Those that ldmatrix reads are padded against bank conflicts."""
        return 128 + 16 * self.has_fine_scales

    @property
    def query_layout(self) -> tuple[Any, ...]:
        """Rows with equal layouts can be multiplied with one copy of the query."""
        return tuple((segment.channels, BITS[segment.dtype], segment.kind) for segment in self.keys)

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

    A packed row must be scaled e4m3 and then at most 64 channels of bf16, or be all e4m3 or e2m1 with fine scales of one of two kinds.
    """
    if not storage.packed:
        return True
    first, *rest = storage.packed.segments
    kinds = (first.data.dtype, first.scales and first.scales.dtype)
    if first.group < 64:
        return not rest and (*kinds, first.group, first.data.length) in (("e4m3", "e8m0", 32, 512), ("e2m1", "e4m3", 16, 512))
    scaled = kinds in (("e4m3", "f32"), ("e4m3", "e8m0")) and first.group % 64 == 0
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
    split = storage.key_split or dim
    pieces = {"keys": split * size, "key_rest": (dim - split) * size, "values": value_dim * size * storage.separate_values}
    values = (RowSegment(dtype, range(value_dim), at=dim * size * storage.separate_values),)
    return Row(tuple(filter(None, pieces.values())), keys, values, tensors=tuple(name for name, piece in pieces.items() if piece))
