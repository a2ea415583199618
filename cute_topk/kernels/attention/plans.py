"""The terms in which each family of attention kernels offers to serve a call. Imports no compiler."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from ..contract import KernelConfig
from .arguments import Arguments, Shape


@dataclass(frozen=True)
class AttentionConfig(KernelConfig):
    """What the kernels of every family have in common."""

    arguments: ClassVar[type] = Arguments

    def grid(self, shape: Shape, tokens: int, cluster: int) -> tuple[int, int]:
        """Blocks along x, a multiple of `cluster`, and along y, at most 65535."""
        raise NotImplementedError


class Work(NamedTuple):
    """What the host knows of one call."""

    tokens: int
    positions: tuple[int, ...]  # for each source, how many a token may attend to; a guess for a window
    aligned: bool  # every cache address and stride is a multiple of 16 bytes


class Plan(NamedTuple):
    """One way to serve a call."""

    microseconds: float  # an estimate, good only for comparing plans
    config: AttentionConfig
    cluster: int = 1
    most_blocks: int | None = None  # along x, for a kernel whose blocks take up the rest of its grid in turn
