"""One call of a layer: which keys each of its tokens sees, and how to work through a long prompt in bounded memory.

A sparse layer's mask is int64 `[batch, capacity + 1]`: the cumulative counts of real tokens, aligned to the right, so that its last
entries belong to this call's tokens. It is negative over the unused part of a static cache. A *row* is a token's place in the KV cache,
pads included. Its *rank* is its place among the real tokens. Most indexers store their keys by rank; K and V are stored by row.

Nothing here reads a device value on the host.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...ops.indexer import indexer_select
from ...sources import IndexCache, KVCache, Selected

CHUNK_TOKENS = 8192  # at a time, over the whole batch: DeepSeek V3.2's absorbed queries and their results then take 1 GiB each


def check_counts(mask: Any, tokens: Tensor) -> None:
    """`tokens` is any tensor `[batch, length, ...]`."""
    batch, length = tokens.shape[:2]
    if not (isinstance(mask, Tensor) and mask.dtype == torch.int64 and mask.ndim == 2 and len(mask) == batch and mask.shape[1] > length):
        found = f"{mask.dtype} of shape {list(mask.shape)}" if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(
            f"an accelerated layer's attention_mask must be create_compression_mask's int64 [{batch}, more than {length}], got {found}"
        )


class Step:
    """The tokens `[batch, length]` of one call. A `chunk` is a slice of the length, over the whole batch."""

    def __init__(self, hidden_states: Tensor, mask: Any) -> None:
        check_counts(mask, hidden_states)
        self.batch, self.length = hidden_states.shape[:2]
        self.counts: Tensor = mask
        self.capacity = mask.shape[1] - 1
        latest = mask[:, -self.length - 1 :]
        self.lens = (latest[:, 1:] * latest.diff()).int()  # the real tokens up to and including each token; 0 for a pad
        # Each request's part of a cache is one page. A single page needs no table.
        self.page_table = None if self.batch == 1 else torch.arange(self.batch, dtype=torch.int32, device=mask.device)[:, None]

    def row_ends(self) -> Tensor:
        """`[batch, length]`: one past each token's own row."""
        return self.counts[:, :1] + torch.arange(self.capacity + 1 - self.length, self.capacity + 1, device=self.counts.device)

    def real_rows(self) -> Tensor:
        """`[batch, capacity]`: False where a row holds a pad. Rows that are not yet written have any value."""
        places = torch.arange(self.capacity, device=self.counts.device) - self.counts[:, :1]
        return self.counts.diff().gather(1, places.clamp_max(self.capacity - 1)) > 0

    def in_chunks(self, compute: Callable[[slice], Tensor], most_tokens: int | None = None) -> Tensor:
        """Join the results `[batch, chunk, ...]` of consecutive chunks."""
        size = max(1, min(CHUNK_TOKENS, CHUNK_TOKENS if most_tokens is None else most_tokens) // self.batch)
        if self.length <= size:
            return compute(slice(None))
        first = compute(slice(0, size))
        out = first.new_empty(self.batch, self.length, *first.shape[2:])
        out[:, :size] = first
        del first
        for start in range(size, self.length, size):
            out[:, start : start + size] = compute(slice(start, start + size))
        return out

    def store_groups(
        self, cache: Any, layer: int, pooled: Tensor, group_size: int, groups: Tensor, tail: Tensor, name: str = "indexer"
    ) -> Tensor:
        """Store one pooled entry for each of this call's groups of tokens. Returns those of the whole context, `[batch, groups, dim]`.

        The cache also keeps the unfinished group, `tail`, and the unpooled `groups` if it may be cropped.
        """
        if cache is None:
            return pooled
        return cache.update_compressed_states(pooled, layer, self.counts, self.length, group_size, name, tail=tail, groups=groups)

    def select(self, chunk: slice, q: Tensor, weights: Tensor | None, keys: Tensor, k: int, group_size: int = 1) -> Tensor:
        """The `k` best complete groups of real tokens, as int32 `[batch, chunk, k]`. Any -1 come last.

        `q` is `[batch, chunk, heads, dim]`, `weights` `[batch, chunk, heads]` and `keys` `[batch, groups, dim]`. The models multiply
        their scores by positive constants too, which change no selection.
        """
        chosen = indexer_select(
            q.flatten(0, 1),
            None if weights is None else weights.flatten(0, 1),
            IndexCache(keys[:, :, None]),
            self.lens[:, chunk].flatten(),
            k,
            compress_ratio=group_size,
            page_table=self.page_table,
        )
        return chosen.view(self.batch, -1, k)

    def ranks_of_groups(self, chunk: slice, groups: Tensor, group_size: int, with_tail: bool) -> Tensor:
        """The ranks of the tokens in some groups, -1 where there is none. The *tail* is a token's own unfinished group."""
        offsets = torch.arange(group_size, dtype=torch.int32, device=groups.device)
        ranks = torch.add(offsets, groups[..., None], alpha=group_size).flatten(2).clamp_min_(-1)
        if not with_tail:
            return ranks
        lens = self.lens[:, chunk, None]
        tail = lens - lens % group_size + offsets[:-1]
        return torch.cat((tail.masked_fill_(tail >= lens, -1), ranks), 2)

    def rows_of(self, ranks: Tensor) -> Tensor:
        """The rows of int32 ranks `[batch, ...]`. A rank of -1 stays -1."""
        if ranks[0].numel() <= self.capacity + 1:
            return self._search_rows(ranks.flatten(1)).view(ranks.shape)
        # A prompt selects each rank many times, and looking it up costs far less than searching again.
        every_rank = torch.arange(-1, self.capacity, dtype=torch.int32, device=ranks.device)
        table = self._search_rows(every_rank.repeat(self.batch, 1))
        rank_zero = torch.arange(1, table.numel() + 1, self.capacity + 1, dtype=torch.int32, device=ranks.device)
        places = ranks.flatten(1).clamp(-1, self.capacity - 1).add_(rank_zero[:, None])
        return table.flatten().index_select(0, places.flatten()).view(ranks.shape)

    def _search_rows(self, ranks: Tensor) -> Tensor:
        counts = self.counts.int()
        return torch.searchsorted(counts, ranks, right=True, out_int32=True).add_(counts[:, :1] - 1)

    def selected(self, chunk: slice, cache: KVCache, rows: Tensor, group_size: int = 1) -> Selected:
        """The source for a chunk's part of the rows `[batch, length, k]` that an indexer chose.

        The counts spare a short context the -1 at the end of its lists. A tail's entries come first, whether they are used or not.
        """
        counts = self.lens[:, chunk] if group_size == 1 else self.lens[:, chunk] + (group_size - 1)
        return Selected(cache, rows[:, chunk].flatten(0, 1), counts=counts.flatten(), page_table=self.page_table)
