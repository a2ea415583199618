"""The arguments and the configuration of the kernel that appends index keys. Imports no compiler."""

from dataclasses import dataclass
from typing import NamedTuple

from ..common.arguments import IndexKeys
from ..contract import I32, KernelConfig, Limits, Matrix, PerRow

THREADS = 128  # each takes 8 channels of one key


class Arguments(NamedTuple):
    new: Matrix
    slots: PerRow
    tokens: I32
    keys: IndexKeys
    round_scale: I32


@dataclass(frozen=True)
class AppendIndexConfig(KernelConfig):
    program = "cute_topk.kernels.append_index.kernel:append_index"
    arguments = Arguments
    threads = THREADS

    kind: str  # of the new keys: f32 | bf16 | f16
    key_kind: str  # of the cache: e4m3 | bf16 | f16
    dim: int
    has_fp8: bool  # otherwise e4m3 is converted with integer instructions
    pdl: bool

    @property
    def use_pdl(self) -> bool:
        return self.pdl

    def blocks(self, tokens: int) -> int:
        return -(-tokens * self.dim // (8 * THREADS))


def variants(kind: str, key_kind: str, dim: int, limits: Limits) -> tuple[AppendIndexConfig]:
    """One kernel serves every alignment, with scales or without."""
    return (AppendIndexConfig(kind, key_kind, dim, limits.fp8, limits.clusters),)
