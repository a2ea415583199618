"""Launching top-k with a kernel and a grid of the benchmark's own choosing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from cute_topk import jit
from cute_topk.kernels.contract import Device, KernelConfig, Limits
from cute_topk.kernels.topk import config
from cute_topk.kernels.topk.config import OnNan, Problem
from cute_topk.kernels.topk.tuning import Table
from cute_topk.ops import plans, records, topk, workspace

from .topk import TopkCell, TopkProblem


@dataclass(frozen=True)
class _Kernels:
    """A signature for any configurations."""

    configs: tuple[KernelConfig, ...]

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]:
        return self.configs


def described(place: torch.device) -> Device:
    device = jit.device_of(torch.empty(0, device=place))
    if device is None:
        raise ValueError(f"this needs a GPU, got {place}")
    return device


def choice_for(cell: TopkCell, device: Device, table: Table | None = None) -> config.Choice:
    configs = config.variants(cell.dtype, cell.k, None, device.limits, table)
    return config.choose(configs, device, cell.rows, cell.width, cell.k, workspace.MOST_LIST_BYTES, table)


def build(choices: Iterable[config.Choice], device: Device) -> None:
    """All at once, so that they compile in parallel."""
    jit.kernels(_Kernels(tuple(dict.fromkeys(choice.config for choice in choices))), device)


def call_with(inputs: TopkProblem, choice: config.Choice) -> Callable[[], torch.Tensor]:
    logits, lens, out, k = inputs.logits, inputs.lens, inputs.out, inputs.cell.k
    outputs = topk.checked_outputs(logits, logits.dtype, k, -1, out, None, None)
    problem = Problem(records.matrix(logits), records.checked_logits(logits, lens, 1, 1, None, None), k, OnNan.LARGEST.value, outputs)
    device = described(logits.device)
    call = topk.topk_call(topk.TopK(dtype=logits.dtype, k=k), device, problem, choice)._replace(signature=_Kernels((choice.config,)))
    return lambda: plans.runner(plans.Work(out, [call]), device, (logits, lens, out), written=())(logits, lens, out)  # on any stream
