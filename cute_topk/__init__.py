"""Exact top-k and paged sparse attention for LLM decoding."""

from . import reference, signatures
from .jit.devices import is_available
from .ops.attention import sparse_attention
from .ops.block_max import block_max
from .ops.topk import indexer_topk
from .ops.warmup import warmup
from .sources import KVCache, Selected, Window

__all__ = ["KVCache", "Selected", "Window", "block_max", "indexer_topk", "is_available", "reference", "signatures", "sparse_attention", "warmup"]
