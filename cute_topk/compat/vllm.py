"""vLLM's indexer top-k."""

from torch import Tensor

from ..ops.topk import indexer_topk

__all__ = ["persistent_topk"]


def persistent_topk(logits: Tensor, lengths: Tensor, output: Tensor, workspace: Tensor | None, k: int, max_seq_len: int | None) -> None:
    """Fill `output` with each row's top k, and -1 where a row runs out.

    `lengths` has one entry per row, as `[rows]` or `[requests, next_n]`. `workspace` and `max_seq_len` are not used.
    """
    for name, tensor in (("lengths", lengths), ("output", output)):  # `indexer_topk` would give None a meaning
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    indexer_topk(logits, lengths, k, next_n=max(lengths.shape[1], 1) if lengths.ndim == 2 else 1, out=output)
