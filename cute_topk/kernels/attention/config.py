"""Lists the attention kernels that are built for a shape, and chooses one for a call. Imports no compiler.

Each family of kernels has a `config` module with three functions:

    supports(storage)           whether its kernels can read a cache
    variants(shape, limits)     its kernels for a shape; none if the family does not apply
    plans(shape, device, work)  the ways in which it could serve a call, each with an estimated time
"""

from typing import NamedTuple

from ..contract import Device, KernelConfig, Limits
from .arguments import AttentionConfig, Shape, Work
from .decode import config as decode
from .general import config as general
from .wide import config as wide

FAMILIES = (decode, wide, general)
WINDOW_POSITIONS = 512  # a guess, since a window's length is known only on the device; models use 128 to 4096
INVARIANT_TOKENS, INVARIANT_POSITIONS = 32, 2048  # every batch-invariant call is planned as this typical decode step


class Choice(NamedTuple):
    """The kernel that serves a call, and how to launch it."""

    config: AttentionConfig
    grid_x: int
    grid_y: int
    cluster: int


def variants(shape: Shape, limits: Limits) -> tuple[KernelConfig, ...]:
    """List every kernel that `choose` can return for this shape. Raises ValueError for a cache that this GPU cannot read."""
    for source in shape.sources:
        source.require_support(limits)
    return tuple(config for family in FAMILIES for config in family.variants(shape, limits))


def choose(shape: Shape, device: Device, tokens: int, positions: tuple[int | None, ...], *, aligned: bool, batch_invariant: bool) -> Choice:
    """Choose the plan with the lowest estimated time. That takes a fraction of a millisecond, so callers keep the answer.

    `positions` holds `k * span` for each list of indices and None for each window. `aligned` says that every cache address and
    stride is a multiple of 16 bytes.
    """
    lengths = tuple(WINDOW_POSITIONS if count is None else count for count in positions)
    work = Work(tokens, lengths, aligned)
    if batch_invariant:
        work = Work(INVARIANT_TOKENS, (INVARIANT_POSITIONS // len(lengths),) * len(lengths), aligned)
    best = min((plan for family in FAMILIES for plan in family.plans(shape, device, work)), key=lambda plan: plan.microseconds)
    grid_x, grid_y = best.config.grid(shape, tokens, best.cluster)
    return Choice(best.config, min(grid_x, best.max_blocks or grid_x), grid_y, best.cluster)
