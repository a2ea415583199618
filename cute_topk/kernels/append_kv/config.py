"""This module has the append kernel's arguments and configuration. It imports no compiler."""

from dataclasses import dataclass
from typing import NamedTuple

from ..common.arguments import Part
from ..contract import I32, KernelConfig, Limits, PerRow
from ..formats import Storage

THREADS = 128  # a block takes one token, and a thread 8 channels at a time: one pass covers a row of any packed format


class Arguments(NamedTuple):
    key: Part
    value: Part
    slots: PerRow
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
    pdl: bool

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def use_pdl(self) -> bool:
        return self.pdl


def variants(dtype: str, storage: Storage, limits: Limits) -> tuple[AppendConfig]:
    """List a signature's kernels. One serves every width and head count."""
    storage.require_support(limits)
    return (AppendConfig(dtype, storage.format, storage.dtype, pdl=limits.clusters),)
