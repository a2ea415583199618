"""`append_index`: check the arguments, then launch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import jit, reference
from ..kernels.append_index import config
from ..kernels.contract import Limits
from ..sources import IndexCache
from . import checks, records
from .index_cache import IndexLayout, checked_index_cache, index_keys, kind_of
from .op import op
from .plans import KernelCall, Work


@dataclass(frozen=True, kw_only=True)
class AppendIndex:
    """`append_index` of keys of this dtype. `cache` is a layout, or a cache to take one from."""

    dtype: torch.dtype
    cache: IndexLayout | IndexCache

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.SCORES)
        object.__setattr__(self, "cache", IndexLayout._of(self.cache))

    def _variants(self, limits: Limits) -> tuple[config.AppendIndexConfig]:
        layout = IndexLayout._of(self.cache)
        return config.variants(kind_of(self.dtype), layout._kind, layout.dim, limits)


@op(writes=("cache.keys", "cache.scales"), reference=reference.append_index)
def append_index(cache: IndexCache, keys: Tensor, slots: Tensor, *, round_scale: bool = True) -> Work[None]:
    """Convert new index keys to the cache's type, and write them to their slots.

    In an e4m3 cache with scales, a key's scale is `max(amax, 1e-4) / 448`. A 16-bit cache with scales gets scales of 1.

    Args:
        cache: Written in place.
        keys: `[tokens, dim]` in bfloat16, float16 or float32.
        slots: `[tokens]`, each `page * page_size + offset`. Slots out of range are skipped. Tokens that share a slot race for it.
        round_scale: Round each scale up to a power of two.
    """
    checks.tensor("keys", keys, checks.SCORES, ("tokens", "dim"))
    checks.sizes_fit("keys", keys)
    layout, tokens = checked_index_cache(cache, keys.device), len(keys)
    for name, written in (("cache.keys", cache.keys), ("cache.scales", cache.scales)):
        if written is not None:
            checks.no_overlap(name, written)
    if keys.shape[1] != layout.dim:
        raise ValueError(f"keys must have shape [tokens, {layout.dim}] for this cache, got {list(keys.shape)}")
    checks.tensor("slots", slots, checks.INTEGERS, (tokens,), keys.device, any_strides=True)
    checks.flag("round_scale", round_scale)

    if tokens == 0:
        return Work(None, [])
    if (device := jit.device_of(keys)) is None:
        return Work(None, None)
    signature = AppendIndex(dtype=keys.dtype, cache=layout)
    [kernel] = signature._variants(device.limits)
    arguments = config.Arguments(records.matrix(keys), records.per_row(slots), tokens, index_keys(cache), int(round_scale))
    return Work(None, [KernelCall(signature, kernel, (kernel.blocks(tokens), 1), arguments)])
