"""`indexer_topk` in plain PyTorch."""

import torch
from torch import Tensor

from .modes import inference
from .windows import TILE, reach, row_groups, windows

_INT32, _INT64 = torch.iinfo(torch.int32), torch.iinfo(torch.int64)
_NAN_KEY = _INT32.max
_ABSENT = _INT64.min  # the rank of a column outside its row's window


@inference
def indexer_topk(
    logits: Tensor,
    lens: Tensor | None,
    k: int,
    *,
    next_n: int = 1,
    compress_ratio: int = 1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    order: str | None = None,
    on_nan: str = "largest",
    offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    requests: Tensor | None = None,
    fill: int = -1,
    out: Tensor | None = None,
    out_values: Tensor | None = None,
    out_positions: Tensor | None = None,
) -> Tensor:
    """What `cute_topk.indexer_topk` computes, on any device and without its checks. Ties always go to the lowest position."""
    (rows, width), k, fill = logits.shape, int(k), int(fill)
    out = logits.new_empty((rows, k), dtype=torch.int32) if out is None else out
    first, lengths = windows(logits, lens, next_n, compress_ratio, starts, ends)
    if page_table is not None and requests is None and rows:
        requests = torch.arange(rows, device=logits.device) // (rows // len(page_table))

    for group in row_groups(rows, max(width, k)):
        ranks = _best_ranks(logits[group], first[group], lengths[group], k)
        taken = ranks != _ABSENT
        positions = _INT32.max - (ranks & _INT32.max)  # an empty slot's is above every real one
        if order != "value":
            positions = positions.sort().values
        spoiled = (ranks[:, :1] >> 32 == _NAN_KEY) & (lengths[group] > k)
        if on_nan == "abort" and spoiled.any():
            raise RuntimeError(f"row {group.start + int(spoiled.nonzero()[0, 0])} of logits holds a NaN, and on_nan is 'abort'")
        if on_nan == "first":
            positions = positions.masked_fill(spoiled, 0)

        indices, mapped = positions, taken
        if offsets is not None:
            shift = offsets[group, None].long()
            mapped = taken & (shift <= _INT64.max - positions)
            indices = positions + shift * mapped
        if page_table is not None and requests is not None and page_size is not None:
            pages = look_up(page_table, requests[group, None].long(), positions // page_size)
            indices, mapped = pages * page_size + positions % page_size, taken & (pages >= 0)
        if out.dtype == torch.int32:
            mapped = mapped & (indices >= _INT32.min) & (indices <= _INT32.max)

        out[group] = indices.masked_fill(~mapped, fill)
        if out_positions is not None:
            out_positions[group] = positions.masked_fill(~taken, fill)
        if out_values is not None:
            values = logits[group].gather(1, (first[group] + positions) * taken) if width else out_values[group]
            out_values[group] = values.masked_fill(~taken, -torch.inf)
    return out


def _best_ranks(logits: Tensor, first: Tensor, lengths: Tensor, k: int) -> Tensor:
    """Each row's k highest ranks, descending. A rank is a score's key above its reversed position, so no two of a row are equal."""
    best = logits.new_full((len(logits), k), _ABSENT, dtype=torch.int64)
    end = reach(first + lengths, logits.shape[1])
    for column in range(0, end, TILE):
        scores = logits[:, column : min(column + TILE, end)]
        positions = torch.arange(column, column + scores.shape[1], device=logits.device) - first
        ranks = (_keys(scores).long() << 32) | (_INT32.max - positions)
        ranks.masked_fill_((positions < 0) | (positions >= lengths), _ABSENT)
        best = torch.cat((best, ranks), dim=1).topk(k).values
    return best


def _keys(scores: Tensor) -> Tensor:
    """int32 numbers in the scores' order, with both zeros equal and every NaN on top."""
    bits = scores.float().view(torch.int32)
    return torch.where(bits < 0, -(bits & _INT32.max), bits).masked_fill_(scores.isnan(), _NAN_KEY)


def look_up(table: Tensor, requests: Tensor, columns: Tensor) -> Tensor:
    """The table's entries as int64, and -1 where it has none."""
    if table.numel() == 0:
        return torch.full_like(columns, -1)
    inside = (requests >= 0) & (requests < table.shape[0]) & (columns < table.shape[1])
    return table[requests * inside, columns * inside].long().masked_fill_(~inside, -1)
