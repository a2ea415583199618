"""The operations in plain PyTorch. CPU tensors take these; they run on any device, and do not check their arguments."""

from .topk import indexer_topk

__all__ = ["indexer_topk"]
