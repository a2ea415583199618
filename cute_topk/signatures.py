"""What picks an operation's kernels, without tensors. `warmup` takes these."""

from dataclasses import dataclass
from typing import Literal

import torch

from .kernels.contract import Device, KernelConfig, Limits
from .ops import checks

__all__ = ["TopK"]

_LARGEST_K, _LARGEST_ORDERED_K = 16384, 4096


@dataclass(frozen=True, kw_only=True)
class TopK:
    """`indexer_topk` on logits of this dtype. Nothing else about a call needs another kernel."""

    dtype: torch.dtype
    k: int
    order: Literal["index", "value"] | None = None

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.SCORES)
        checks.choice("order", self.order, (None, "index", "value"))
        object.__setattr__(self, "k", checks.integer("k", self.k, 1, _LARGEST_K))
        if self.order is not None and self.k > _LARGEST_ORDERED_K:
            raise ValueError(f"k must be at most {_LARGEST_ORDERED_K} with order={self.order!r}, got {self.k}")

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]:
        from .kernels.topk import config

        return config.variants(checks.dtype_name(self.dtype), self.k, self.order, limits)

    def _prepare(self, device: Device) -> None:
        from .ops import workspace

        workspace.prepare(device)
