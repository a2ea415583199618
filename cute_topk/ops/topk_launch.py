"""Launching a checked top-k: the kernel, its grid, its workspace and its seed."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from .. import jit
from ..kernels.contract import Device
from ..kernels.topk import config
from ..signatures import TopK
from . import workspace

_random_bits = random.Random().getrandbits  # seeded by the system, and apart from the application's generator


@dataclass
class _Overrides:
    """For tests and benchmarks."""

    seed: int | None = None
    trace: int = 0


_overrides = _Overrides()


def plan(signature: TopK, device: Device, rows: int, width: int) -> Callable[..., None]:
    """Returns the function that launches a flattened `Problem` of this shape on the current stream."""
    kernels = jit.kernels(signature, device)
    choice = config.choose(tuple(kernels), device, rows, width, signature.k)  # type: ignore[arg-type]
    if choice.list_bytes > workspace.MOST_LIST_BYTES:
        choice = config.choose(tuple(kernels), device, rows, width, signature.k, may_deal=False)  # type: ignore[arg-type]
    launch, blocks, cluster, division, list_bytes = (
        kernels[choice.config],
        choice.blocks,
        choice.cluster,
        choice.division,
        choice.list_bytes,
    )

    def run(*problem: int) -> None:
        seed = _random_bits(31) if _overrides.seed is None else _overrides.seed
        headers, lists, _held = workspace.acquire(device, rows, list_bytes) if list_bytes else (0, 0, ())
        launch(blocks, 1, cluster, *problem, *division, seed, headers, lists, _overrides.trace)

    return run


@contextlib.contextmanager
def fixed_seed(seed: int) -> Iterator[None]:
    """Launch with a known seed, so that an input can be built against the sample."""
    before, _overrides.seed = _overrides.seed, seed
    try:
        yield
    finally:
        _overrides.seed = before


@contextlib.contextmanager
def traced(trace: torch.Tensor) -> Iterator[None]:
    """Launches record their `Event`s in the first word of this zeroed int32 tensor."""
    before, _overrides.trace = _overrides.trace, trace.data_ptr()
    try:
        yield
    finally:
        _overrides.trace = before
