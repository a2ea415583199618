from dataclasses import dataclass
from typing import NamedTuple

from cute_topk.kernels.contract import I32, Address, KernelConfig

THREADS = 32


class Arguments(NamedTuple):
    out: Address  # one int32 per thread of the grid
    value: I32


@dataclass(frozen=True)
class AddConfig(KernelConfig):
    """Adds `value * factor` to every element."""

    program = "tests.jit.tiny.kernel:add"
    arguments = Arguments
    threads = THREADS

    factor: int
    in_clusters: bool = False
    fault: str | None = None  # what goes wrong in the compiler: "raises", "crashes" or "hangs"

    @property
    def clustered(self):
        return self.in_clusters


@dataclass(frozen=True)
class Add:
    """A signature with one kernel per factor."""

    factors: tuple[int, ...] = (1,)
    fault: str | None = None

    def _variants(self, limits):
        return tuple(AddConfig(factor, limits.clusters, self.fault) for factor in self.factors)
