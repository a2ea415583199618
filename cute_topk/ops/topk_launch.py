"""Launching a checked top-k: the kernel, its grid, its workspace and its seed."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import torch

from .. import jit
from ..kernels.contract import Device, flatten
from ..kernels.topk import config
from ..kernels.topk.arguments import Arguments, OutputForm, Problem
from ..signatures import TopK
from . import workspace
from .plans import slot, without_tensors


def words_of(*fields: str) -> list[int]:
    """Where fields of `Arguments`, such as "problem.windows.lens", begin among a launch's words."""
    return jit.words_of(Arguments, [slot(Arguments, field) for field in fields])


_SEED, _HEADERS, _LISTS, _TRACE = words_of("seed", "headers", "lists", "trace")
_random_bits = random.Random().getrandbits  # seeded by the system, and apart from the application's generator


@dataclass
class _Overrides:
    """For tests and benchmarks."""

    seed: int | None = None
    trace: int = 0


_overrides = _Overrides()


def plan(signature: TopK, device: Device, problem: Problem) -> jit.Launch:
    """For problems like this one, which has tensors or None in place of addresses."""
    kernels, windows = jit.kernels(signature, device), problem.windows
    configs = cast(tuple[config.TopKConfig, ...], tuple(kernels))
    choice = config.choose(configs, device, windows.rows, windows.width, signature.k, workspace.MOST_LIST_BYTES)
    return launcher(kernels[choice.config], choice, device, problem)


def launcher(kernel: jit.Kernel, choice: config.Choice, device: Device, problem: Problem) -> jit.Launch:
    """Its caller writes the addresses of the problem's tensors."""
    arguments = Arguments(problem, *_shortcuts(problem), choice.division, seed=0, headers=0, lists=0, trace=0)
    words, start = kernel.plan(choice.grid, choice.cluster, without_tensors(flatten(arguments)))
    rows, list_bytes = problem.windows.rows, choice.list_bytes

    def start_afresh() -> None:
        words[_SEED] = _random_bits(30) if _overrides.seed is None else _overrides.seed
        words[_TRACE] = _overrides.trace
        if list_bytes:
            words[_HEADERS], words[_LISTS], _held = workspace.acquire(device, rows, list_bytes)
        start()

    return jit.Launch(words, start_afresh)


def _shortcuts(problem: Problem) -> tuple[int, int]:
    """`Arguments.plain_lens_step` and `output_form`: found here once, and not by every thread of every launch."""
    windows, outputs = problem.windows, problem.outputs
    plain_lens = windows.lens.address is not None and windows.starts.address is None and windows.next_n == windows.compress_ratio == 1
    step = max(windows.lens.step, 4) if windows.rows == 1 else windows.lens.step
    step = step if plain_lens and windows.lens.step % 2 == 0 and step < 2**31 else 0
    if (
        outputs.wide
        or outputs.fill != -1
        or any(extra.address is not None for extra in (outputs.offsets, outputs.values, outputs.positions))
    ):
        return step, OutputForm.ANY.value
    if outputs.table.address is None:
        return step, OutputForm.PLAIN.value
    return step, (OutputForm.PAGED if outputs.page_size.bit_count() == 1 else OutputForm.ANY).value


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
