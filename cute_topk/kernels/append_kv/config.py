"""The append kernel's arguments and configuration. Imports no compiler."""

from dataclasses import dataclass
from typing import NamedTuple

from ..attention.arguments import Heads, Rows, Scales, Storage
from ..contract import I32, Column, KernelConfig, Limits

THREADS = 128  # a block takes one token, and a thread 8 channels at a time: one pass covers a row of any packed format


class Part(NamedTuple):
    """New rows of K or of V, at any alignment, and where they go."""

    new: Heads
    rows: Rows
    scale: Scales
    channels: I32  # 0: the cache has no such tensor


class Arguments(NamedTuple):
    key: Part
    value: Part
    slots: Column
    pages: I32
    page_size: I32
    kv_heads: I32


@dataclass(frozen=True)
class AppendConfig(KernelConfig):
    program = "cute_topk.kernels.append_kv.kernel:append_kv"
    arguments = Arguments

    dtype: str  # of the new rows
    format: str
    stored: str  # the dtype of a plain cache
    early: bool

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def early_launch(self) -> bool:
        return self.early


def variants(dtype: str, storage: Storage, limits: Limits) -> tuple[AppendConfig]:
    """One kernel serves every width and head count."""
    storage.require_support(limits)
    return (AppendConfig(dtype, storage.format, storage.dtype, early=limits.clusters),)
