"""The operations in plain PyTorch. CPU tensors take these; they run on any device, and do not check their arguments."""

from .attention import merge_attention, sparse_attention
from .block_max import block_max
from .cache import append_kv
from .topk import indexer_topk

__all__ = ["append_kv", "block_max", "indexer_topk", "merge_attention", "sparse_attention"]
