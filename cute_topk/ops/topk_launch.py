"""Launching a checked top-k: the kernel, its grid, its workspace and its seed."""

import contextlib
import functools
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import cast

import torch

from .. import jit
from ..kernels.contract import Device
from ..kernels.topk import config
from ..kernels.topk.arguments import Problem
from ..signatures import TopK
from . import workspace

_random_bits = random.Random().getrandbits  # seeded by the system, and apart from the application's generator


@dataclass
class _Overrides:
    """For tests and benchmarks."""

    seed: int | None = None
    trace: int = 0


_overrides = _Overrides()


def plan(signature: TopK, device: Device, problem: Problem) -> Callable[..., None]:
    """Returns the function that launches such a problem, flattened, on the current stream. This one has tensors or None for addresses."""
    kernels, windows = jit.kernels(signature, device), problem.windows
    configs = cast(tuple[config.TopKConfig, ...], tuple(kernels))
    choice = config.choose(configs, device, windows.rows, windows.width, signature.k, workspace.MOST_LIST_BYTES)
    return launcher(kernels[choice.config], choice, device, problem)


def launcher(kernel: jit.Launch, choice: config.Choice, device: Device, problem: Problem) -> Callable[..., None]:
    launch, fixed = functools.partial(kernel, *choice.grid, choice.cluster), (*_shortcuts(problem), *choice.division)
    rows, list_bytes = problem.windows.rows, choice.list_bytes

    def run(*scalars: int) -> None:
        seed = _random_bits(31) if _overrides.seed is None else _overrides.seed
        headers, lists, _held = workspace.acquire(device, rows, list_bytes) if list_bytes else (0, 0, ())
        launch(*scalars, *fixed, seed, headers, lists, _overrides.trace)

    return run


def _shortcuts(problem: Problem) -> tuple[int, int]:
    """`Arguments.plain_lens_step` and `plain_output`: found here once, and not by every thread of every launch."""
    windows, outputs = problem.windows, problem.outputs
    plain_lens = windows.lens.address is not None and windows.starts.address is None and windows.next_n == windows.compress_ratio == 1
    step = max(windows.lens.step, 4) if windows.rows == 1 else windows.lens.step
    extras = outputs.offsets, outputs.table, outputs.values, outputs.positions
    plain_output = all(extra.address is None for extra in extras) and not outputs.wide and outputs.fill == -1
    return step if plain_lens and windows.lens.step % 2 == 0 and step < 2**31 else 0, int(plain_output)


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
