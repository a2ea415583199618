"""Exact top-k and paged sparse attention for LLM decoding."""

from . import reference, signatures
from .jit.devices import is_available
from .ops.append_kv import append_kv
from .ops.attention import sparse_attention
from .ops.block_max import block_max
from .ops.merge_attention import merge_attention
from .ops.topk import indexer_topk
from .ops.warmup import warmup
from .sources import KVCache, Selected, Window

__all__ = [
    "KVCache",
    "Selected",
    "Window",
    "append_kv",
    "block_max",
    "indexer_topk",
    "is_available",
    "merge_attention",
    "reference",
    "signatures",
    "sparse_attention",
    "warmup",
]
