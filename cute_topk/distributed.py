"""Context parallelism: top-k and attention over rows that are spread across the ranks of a `torch.distributed` group.

Each call makes one all-gather and reads no device value on the host, so with NCCL it can be captured in a CUDA graph.
"""

from typing import Literal

import torch
import torch.distributed as dist

from . import Selected, Window, indexer_topk, merge_attention, sparse_attention
from .ops import checks

__all__ = ["sharded_attention", "sharded_topk"]

_LARGEST_K = 4096  # the limit of an ordered top-k, which both of the steps are
_ABSENT = checks.INT32_MAX  # the position of a slot that a short shard leaves empty: it sorts behind every real one
_LSE_BYTES = 16  # what an lse takes behind its row of output, so that the next row stays aligned to 8 elements


def sharded_topk(
    logits: torch.Tensor,
    lens: torch.Tensor | None,
    k: int,
    *,
    offsets: torch.Tensor | None = None,
    page_size: int | None = None,
    order: Literal["index", "value"] | None = None,
    group: "dist.ProcessGroup | None" = None,
    out_values: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The exact top k of rows whose scores are spread over a group's ranks. Ties go to the lowest global position.

    Args:
        logits: `[rows, width]`, this rank's scores. Ranks may differ in width, not in rows or dtype.
        lens: `[rows]`, how many scores of each row this rank holds; None for the whole width.
        k: from 1 to 4096.
        offsets: for contiguous pieces: `[rows]`, the global position of this rank's first score.
        page_size: for interleaved pages: page p of a row is page `p // ranks` of rank `p % ranks`.
        order: as in `indexer_topk`, whose result on the whole rows this then equals bit for bit.
        group: the process group; by default the world.
        out_values: `[rows, k]` in the logits' dtype, receives the selected scores.

    Returns:
        Two int32 tensors `[rows, k]`. The global positions, the same on every rank, with -1 after those of a short row;
        and, slot for slot, their columns in this rank's `logits`, with -1 for those that another rank holds.
    """
    _check_topk(logits, lens, offsets, page_size, order)
    k = checks.integer("k", k, 1, _LARGEST_K)
    if out_values is not None:
        checks.output("out_values", out_values, (logits.dtype,), (len(logits), k), logits.device)
    rank, ranks = _membership(group)
    rows, width = logits.shape
    pages = None if page_size is None else _own_pages(logits, page_size, rank, ranks)

    # Each rank nominates its own top k, which holds all its members of the global one. Nominating in index order makes
    # ties go to the lowest position, so that ranks agree even where the caller asks for no order.
    message = torch.empty(rows, 2, k, dtype=torch.int32, device=logits.device)
    positions, scores = _nominees(message, logits.dtype)
    indexer_topk(
        logits,
        lens,
        k,
        order="index",
        offsets=offsets,
        page_table=pages,
        page_size=page_size,
        fill=_ABSENT,
        out=positions,
        out_values=scores,
    )
    positions, scores = (part.transpose(0, 1).flatten(1) for part in _nominees(_all_gather(message, ranks, group), logits.dtype))

    # In global order, with empty slots last, the nominees form a row whose ties fall as the whole row's do.
    positions, places = positions.contiguous().sort(dim=1)  # `flatten` copies nothing for k = 1, and `sort` keeps the order of strides
    counts = (positions != _ABSENT).sum(dim=1)
    chosen = indexer_topk(
        scores.gather(1, places), counts, k, order=order or "index", page_table=positions, page_size=1, out_values=out_values
    )

    if page_size is not None:
        page = chosen // page_size
        columns, held = page // ranks * page_size + chosen % page_size, page % ranks == rank
    else:
        assert offsets is not None
        columns = chosen - offsets[:, None]
        held = (columns >= 0) & (columns < (width if lens is None else lens.clamp(max=width)[:, None]))
    return chosen, torch.where(held & (chosen >= 0), columns, -1).int()


def sharded_attention(
    q: torch.Tensor,
    *sources: Selected | Window,
    scale: float | None = None,
    softcap: float = 0.0,
    sink: torch.Tensor | None = None,
    batch_invariant: bool = False,
    group: "dist.ProcessGroup | None" = None,
    out: torch.Tensor | None = None,
    out_lse: torch.Tensor | None = None,
) -> torch.Tensor:
    """`sparse_attention` with one softmax over the sources of all of a group's ranks. Every rank gets the whole result.

    `q` and `sink` are the same on every rank, and the sink counts once. `sources` name rows of this rank's caches; a row
    that several ranks name counts once for each.
    """
    _, ranks = _membership(group)
    checks.tensor("q", q, (torch.float16, torch.bfloat16), ("tokens", "heads", "dim"))
    lse = q.new_zeros((*q.shape[:-1], _LSE_BYTES // 4), dtype=torch.float32)
    part = sparse_attention(q, *sources, scale=scale, softcap=softcap, batch_invariant=batch_invariant, out_lse=lse[..., 0])
    gathered = _all_gather(torch.cat([part.view(torch.uint8), lse.view(torch.uint8)], dim=-1), ranks, group)
    outs = gathered[..., :-_LSE_BYTES].view(q.dtype)
    lses = gathered[..., -_LSE_BYTES:].view(torch.float32)[..., 0].contiguous()
    return merge_attention(outs, lses, sink=sink, out=out, out_lse=out_lse)


def _check_topk(logits: torch.Tensor, lens: torch.Tensor | None, offsets: object, page_size: object, order: object) -> None:
    """What must hold before the message is laid out. `indexer_topk` checks the rest."""
    checks.tensor("logits", logits, checks.SCORES, ("rows", "width"))
    checks.per_row("lens", lens, len(logits), logits.device)
    checks.choice("order", order, (None, "index", "value"))
    if (offsets is None) == (page_size is None):
        got = "neither" if offsets is None else "both"
        raise ValueError(f"give either offsets (contiguous pieces) or page_size (interleaved pages), got {got}")
    if page_size is not None:
        checks.integer("page_size", page_size, 1)


def _membership(group: "dist.ProcessGroup | None") -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("group must be one that this process belongs to, got one without it")
    return rank, dist.get_world_size(group)


def _own_pages(logits: torch.Tensor, page_size: int, rank: int, ranks: int) -> torch.Tensor:
    """A page table of one row, from this rank's pages to the global ones."""
    count = max(1, -(-logits.shape[1] // page_size))
    if count * ranks * page_size > _ABSENT:
        raise ValueError(f"logits must span fewer than 2^31 global positions, got {count} pages of {page_size} on each of {ranks} ranks")
    return torch.arange(rank, count * ranks, ranks, dtype=torch.int32, device=logits.device)[None]


def _nominees(message: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """Views of the k positions and the k scores in int32 messages `[..., 2, k]`."""
    return message[..., 0, :], message.view(dtype)[..., 1, : message.shape[-1]]


def _all_gather(message: torch.Tensor, ranks: int, group: "dist.ProcessGroup | None") -> torch.Tensor:
    """Every rank's message, stacked on a new first dimension."""
    gathered = message.new_empty((ranks, *message.shape))
    if message.numel():
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its older name, which PyTorch 2.13 deprecates
        gather(gathered.view(-1), message.view(-1), group=group)
    return gathered
