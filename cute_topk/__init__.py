"""The kernels of a sparse-attention layer: score the cached keys, keep the exact top k, attend to those."""

from . import reference, signatures
from .jit.devices import is_available
from .ops.append_index import append_index
from .ops.append_kv import append_kv
from .ops.attention import sparse_attention
from .ops.block_max import block_max
from .ops.indexer import indexer_logits, indexer_select
from .ops.merge_attention import merge_attention
from .ops.topk import indexer_topk
from .ops.warmup import warmup
from .sources import IndexCache, KVCache, Selected, Window

__version__ = "0.2.2"

__all__ = [
    "IndexCache",
    "KVCache",
    "Selected",
    "Window",
    "__version__",
    "append_index",
    "append_kv",
    "block_max",
    "indexer_logits",
    "indexer_select",
    "indexer_topk",
    "is_available",
    "merge_attention",
    "reference",
    "signatures",
    "sparse_attention",
    "warmup",
]
