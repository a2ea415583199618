"""The names of element types, and the byte layouts of packed cache rows. Imports no compiler."""

from dataclasses import dataclass
from typing import NamedTuple

from .contract import Limits

KINDS = {"float32": "f32", "bfloat16": "bf16", "float16": "f16"}  # PTX's names

ROPE_CHANNELS = 64  # every packed row ends in this many bfloat16 channels
SMALLEST_AMAX = 1e-4  # keeps the scale of an all-zero group finite


class PackedFormat(NamedTuple):
    row_bytes: int
    quantised: int  # leading e4m3 channels
    group: int  # channels per scale
    value_dim: int

    @property
    def dim(self) -> int:
        return self.quantised + ROPE_CHANNELS

    @property
    def groups(self) -> int:
        return self.quantised // self.group

    @property
    def data_bytes(self) -> int:
        """A row without its scales."""
        return self.quantised + 2 * ROPE_CHANNELS


PACKED = {
    "deepseek_v32": PackedFormat(row_bytes=656, quantised=512, group=128, value_dim=512),
    "deepseek_v4": PackedFormat(row_bytes=584, quantised=448, group=64, value_dim=512),
}


@dataclass(frozen=True)
class Storage:
    """How one source's cache stores a row."""

    format: str  # plain | deepseek_v32 | deepseek_v4
    dtype: str  # of a plain cache: float16 | bfloat16 | int8 | float8_e4m3fn; otherwise uint8
    separate_values: bool  # V has a tensor of its own; otherwise it is K's first channels
    kv_heads: int

    def require_support(self, limits: Limits) -> None:
        if not limits.fp8 and (self.format != "plain" or self.dtype == "float8_e4m3fn"):
            stored = self.dtype if self.format == "plain" else self.format
            raise ValueError(f"cache: {stored} needs sm_89 or later, but the GPU is {limits.arch}; it takes 16-bit and int8 caches")
