"""Exact top-k and paged sparse attention for LLM decoding."""

from . import reference, signatures
from .jit.devices import is_available
from .ops.topk import indexer_topk
from .ops.warmup import warmup

__all__ = ["indexer_topk", "is_available", "reference", "signatures", "warmup"]
