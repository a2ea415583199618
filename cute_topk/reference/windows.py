"""Which scores each row has, and how to visit them in bounded memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

TILE = 1 << 22  # scores handled at once; their temporaries take about 200 MiB
_FAR = 1 << 62  # beyond any width times any compress_ratio, and far enough from the ends of int64 to add next_n


def windows(
    logits: Tensor, lens: Tensor | None, next_n: int, compress_ratio: int, starts: Tensor | None, ends: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Each row's first column and its number of scores, as int64 `[rows, 1]`."""
    rows, width = logits.shape
    first = logits.new_zeros(rows, dtype=torch.int64) if starts is None else starts.long().clamp(0, width)
    if lens is None:
        lengths = (width if ends is None else ends.long().clamp(0, width)) - first
    else:
        tokens = lens.long().clamp(-_FAR, _FAR)
        if lens.ndim == 1:
            tokens = tokens[:, None] + torch.arange(1 - int(next_n), 1, device=lens.device)
        lengths = tokens.reshape(rows) // int(compress_ratio)
    return first[:, None], lengths.clamp(min=0).minimum(width - first)[:, None]


def row_groups(rows: int, width: int) -> Iterator[slice]:
    """Consecutive rows that together fill at most one tile, or single rows."""
    step = max(TILE // max(width, 1), 1)
    return (slice(row, row + step) for row in range(0, rows, step))


def reach(ends: Tensor, width: int) -> int:
    """A bound on some rows' ends. Only the CPU can look at them without synchronising."""
    return int(ends.max()) if ends.is_cpu else width
