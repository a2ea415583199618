"""Builds, stores and loads kernels, and describes the GPU. Knows nothing of any one kernel."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from ..kernels.contract import Device, KernelConfig, Limits

Launch = Callable[..., None]
"""`launch(grid_x, grid_y, cluster, *scalars)`, on the device's current stream."""


class Signature(Protocol):
    """Frozen and hashable."""

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]: ...


def device_of(tensor: torch.Tensor) -> Device | None:
    """The tensor's GPU, probed once; None for a CPU tensor."""
    if not tensor.is_cuda:
        return None
    raise NotImplementedError


def kernels(signature: Signature, device: Device) -> Mapping[KernelConfig, Launch]:
    """All the signature's kernels, in the order of its variants; built and loaded on first use."""
    raise NotImplementedError


def current_stream(device: Device) -> int:
    raise NotImplementedError


def is_capturing(device: Device) -> bool:
    raise NotImplementedError


def allocate_zeroed(device: Device, size: int) -> int:
    """The address of zeroed memory that lasts as long as the process. Allowed during graph capture, and no part of the graph."""
    raise NotImplementedError


def pretend(
    *, family: str | None = None, sm_count: int | None = None, largest_cluster: int | None = None
) -> AbstractContextManager[None]:
    """Within this context `device_of` describes a smaller GPU, whose kernels then run on the real one."""
    raise NotImplementedError
