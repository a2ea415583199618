"""`block_max` in plain PyTorch."""

import torch
from torch import Tensor

from .modes import inference
from .windows import TILE, reach, row_groups, windows


@inference
def block_max(
    logits: Tensor,
    lens: Tensor | None,
    block_size: int = 8,
    *,
    next_n: int = 1,
    compress_ratio: int = 1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    keep_last: bool = True,
    skip_up_to: int = 0,
    out: Tensor | None = None,
    out_lens: Tensor | None = None,
) -> Tensor:
    """What `cute_topk.block_max` computes, on any device and without its checks."""
    (rows, width), block_size = logits.shape, int(block_size)
    out = logits.new_empty((rows, -(-width // block_size)), dtype=torch.float32) if out is None else out
    first, lengths = windows(logits, lens, next_n, compress_ratio, starts, ends)
    longest = min(width, out.shape[1] * block_size)
    lengths = lengths.clamp(max=longest)
    counts = -(-lengths // block_size)
    if out_lens is not None:
        out_lens.copy_(counts[:, 0])

    for group in row_groups(rows, longest):
        end = -(-reach(lengths[group], longest) // block_size)
        for begin in range(0, end, TILE // block_size):
            stop = min(begin + TILE // block_size, end)
            positions = torch.arange(begin * block_size, stop * block_size, device=logits.device)
            inside = positions < lengths[group]
            scores = logits[group].gather(1, (first[group] + positions) * inside)
            maxima = scores.masked_fill_(~inside | scores.isnan(), -torch.inf).unflatten(1, (-1, block_size)).amax(dim=2)
            blocks = torch.arange(begin, stop, device=logits.device)
            if keep_last:
                maxima.masked_fill_(blocks == counts[group] - 1, torch.inf)
            written = (blocks < counts[group]) & (counts[group] > skip_up_to)
            out[group, begin:stop] = torch.where(written, maxima.to(out.dtype), out[group, begin:stop])
    return out
