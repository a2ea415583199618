"""The operations in plain PyTorch. CPU tensors take these; they run on any device, and do not check their arguments."""

from .attention import merge_attention, sparse_attention
from .block_max import block_max
from .cache import append_kv
from .indexer import append_index, indexer_logits, indexer_select
from .topk import indexer_topk

__all__ = [
    "append_index",
    "append_kv",
    "block_max",
    "indexer_logits",
    "indexer_select",
    "indexer_topk",
    "merge_attention",
    "sparse_attention",
]
