"""Launching top-k with a kernel and a grid of the benchmark's own choosing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch

from cute_topk import jit
from cute_topk.kernels.common.arguments import RowBounds
from cute_topk.kernels.contract import Device, KernelConfig, Limits, Matrix, PerRow
from cute_topk.kernels.topk import config
from cute_topk.kernels.topk.arguments import OnNan, Outputs, Problem
from cute_topk.kernels.topk.tuning import Table
from cute_topk.ops import topk_launch, workspace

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
    cell, device, none = inputs.cell, described(inputs.logits.device), PerRow(None, 0)
    logits, out = (Matrix(tensor.data_ptr(), tensor.stride(0) * tensor.itemsize) for tensor in (inputs.logits, inputs.out))
    windows = RowBounds(logits, cell.rows, cell.width, PerRow(inputs.lens.data_ptr(), 4), none, none, 1, -1, 1)
    outputs = Outputs(out, 0, -1, none, Matrix(*none), 0, 0, 1, 1, none, Matrix(*none), Matrix(*none), 0)
    problem = Problem(windows, cell.k, OnNan.LARGEST.value, outputs)
    launch = topk_launch.launcher(jit.kernels(_Kernels((choice.config,)), device)[choice.config], choice, device, problem)

    def call() -> torch.Tensor:
        launch.start()
        return inputs.out

    return call
