"""The byte layouts of packed cache rows, as one table that the checks, the reference, the writers and the readers all follow.

Imports no compiler. Code branches on a field's dtype, never on a format's name, and nothing finds a format by its size.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from .contract import Limits

KINDS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16", "float8_e4m3fn": "e4m3", "int8": "int8"}  # PyTorch's names to ours
BITS = {"f32": 32, "bf16": 16, "f16": 16, "e4m3": 8, "e8m0": 8, "int8": 8, "e2m1": 4}
E4M3_MAX, E2M1_MAX = 448.0, 6.0
SMALLEST_AMAX = 1e-4  # keeps the scale of an all-zero group of e4m3 finite
SMALLEST_E4M3 = 2.0**-9


class Field(NamedTuple):
    """Neighbouring elements of one type. Of two that share a byte, the first is in the low nibble."""

    dtype: str  # a key of BITS
    length: int
    at: int  # the first one's offset in its plane's row, in bytes
    plane: int = 0

    @property
    def end(self) -> int:
        return self.at + self.length * BITS[self.dtype] // 8


class Segment(NamedTuple):
    """Neighbouring channels of one type, with a scale for each group of them if they are quantised."""

    data: Field
    scales: Field | None = None

    @property
    def group(self) -> int:
        """Channels per scale."""
        return self.data.length // (self.scales.length if self.scales else 1)


class Format(NamedTuple):
    """A *plane* is so many bytes of each row. A page holds all its rows of one plane, and then of the next."""

    planes: tuple[int, ...]
    value_dim: int  # V is K's first channels
    segments: tuple[Segment, ...]  # in the order of their channels

    @property
    def row_bytes(self) -> int:
        return sum(self.planes)

    @property
    def dim(self) -> int:
        return sum(segment.data.length for segment in self.segments)

    @property
    def by_channels(self) -> dict[range, Segment]:
        starts = accumulate((segment.data.length for segment in self.segments), initial=0)
        return {range(start, start + segment.data.length): segment for start, segment in zip(starts, self.segments, strict=False)}

    @property
    def padding(self) -> list[Field]:
        """The bytes that belong to no field. Writers set them to zero."""
        fields = [field for segment in self.segments for field in segment if field]
        every_byte = (Field("int8", 1, at, plane) for plane, size in enumerate(self.planes) for at in range(size))
        return [byte for byte in every_byte if not any(field.plane == byte.plane and field.at <= byte.at < field.end for field in fields)]


FORMATS = {
    "deepseek_v32": Format(
        planes=(656,),
        value_dim=512,
        segments=(Segment(Field("e4m3", 512, at=0), scales=Field("f32", 4, at=512)), Segment(Field("bf16", 64, at=528))),
    ),
    "deepseek_v4": Format(
        planes=(576, 8),
        value_dim=512,
        segments=(Segment(Field("e4m3", 448, at=0), scales=Field("e8m0", 7, at=0, plane=1)), Segment(Field("bf16", 64, at=448))),
    ),
    "deepseek_v32_no_rope": Format(
        planes=(528,), value_dim=512, segments=(Segment(Field("e4m3", 512, at=0), scales=Field("f32", 4, at=512)),)
    ),
    "deepseek_v41": Format(planes=(528,), value_dim=512, segments=(Segment(Field("e4m3", 512, at=0), scales=Field("e8m0", 16, at=512)),)),
    "deepseek_v41_fp4": Format(
        planes=(288,), value_dim=512, segments=(Segment(Field("e2m1", 512, at=0), scales=Field("e4m3", 32, at=256)),)
    ),
}
INDEX_FORMAT = Format(planes=(128, 4), value_dim=0, segments=(Segment(Field("e4m3", 128, at=0), scales=Field("f32", 1, at=0, plane=1)),))


@dataclass(frozen=True)
class Storage:
    """How one cache stores a row."""

    format: str  # "plain", or a key of FORMATS
    dtype: str  # of a plain cache: float16 | bfloat16 | int8 | float8_e4m3fn; otherwise uint8
    separate_values: bool  # V has a tensor of its own; otherwise it is K's first channels
    kv_heads: int
    key_split: int | None = None  # if a plain key lies in two tensors, the channels of the first

    @property
    def packed(self) -> Format | None:
        return FORMATS.get(self.format)

    @property
    def has_channel_scales(self) -> bool:
        """Whether the caller's `key_scale` and `value_scale` apply."""
        return self.dtype in ("int8", "float8_e4m3fn")

    def require_support(self, limits: Limits) -> None:
        if not limits.fp8 and (self.packed or self.dtype == "float8_e4m3fn"):
            stored = self.format if self.packed else self.dtype
            raise ValueError(f"cache: {stored} needs sm_89 or later, but the GPU is {limits.arch}; it takes 16-bit and int8 caches")
