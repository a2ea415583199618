"""What picks an operation's kernels, without tensors. `warmup` takes these. Each class is defined beside its operation."""

from .ops.append_index import AppendIndex
from .ops.append_kv import AppendKV
from .ops.attention import Attention
from .ops.block_max import BlockMax
from .ops.caches import CacheLayout
from .ops.index_cache import IndexLayout
from .ops.indexer import Indexer
from .ops.merge_attention import MergeAttention
from .ops.onnx_prologue import OnnxPrologue
from .ops.topk import TopK

__all__ = [
    "AppendIndex",
    "AppendKV",
    "Attention",
    "BlockMax",
    "CacheLayout",
    "IndexLayout",
    "Indexer",
    "MergeAttention",
    "OnnxPrologue",
    "TopK",
]
