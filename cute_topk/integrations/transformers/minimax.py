"""MiniMax M3: grouped-query attention in which each KV head selects its own blocks of rows, by the best score in each block.

Unlike the other models it stores the indexer's keys by row, and its blocks count the pads.
"""

from typing import Any

import torch
from torch import Tensor

from ... import signatures
from ...jit import Signature
from ...ops.attention import sparse_attention
from ...ops.block_max import block_max
from ...ops.indexer import indexer_logits
from ...ops.topk import indexer_topk
from ...sources import IndexCache, KVCache, Selected, Window
from .dense import DenseAttention
from .replacement import Replacement
from .step import Step

BLOCK_SIZES = (4, 8, 16, 32, 64, 128)  # those of `block_max`
MOST_SCORES = 1 << 26  # at a time: 256 MiB, as in `indexer_select`
MOST_WINDOW_TOKENS = 16  # a dense layer takes a `Window` up to here. That reads the cache once for each token, which suits no prefill


def _rotate(layer: Replacement, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply RoPE to the first channels of `[batch, tokens, heads, dim]`."""
    dim = x.shape[3]
    return layer.modeling.apply_rotary_pos_emb(x, x[:, :, :0], cos[..., :dim], sin[..., :dim], unsqueeze_dim=2)[0]


class Indexer(Replacement):
    """Returns int32 blocks `[batch, kv_heads, length, k]` and None, as the stock indexer does for a kernel that takes blocks."""

    selects = True

    def check(self) -> None:
        super().check()
        if self.module.block_size not in BLOCK_SIZES:
            raise ValueError(f"index_block_size must be one of {BLOCK_SIZES}, got {self.module.block_size}")
        if self.module.num_heads != (kv_heads := self.module.config.num_key_value_heads):
            raise ValueError(f"index_n_heads must be num_key_value_heads, {kv_heads}, got {self.module.num_heads}")

    def signatures(self, dtype: torch.dtype) -> list[Signature]:
        return [
            signatures.Indexer(dtype=dtype, heads=1, cache=signatures.IndexLayout(dtype=dtype, dim=self.module.head_dim)),
            signatures.BlockMax(dtype=torch.float32),
            signatures.TopK(dtype=torch.float32, k=self.module.topk_blocks),
        ]

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Tensor, cache: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        module, step = self.module, self.begin(hidden_states, attention_mask, options)
        by_head = (-1, module.head_dim)
        q = _rotate(self, module.q_norm(module.q_proj(hidden_states).unflatten(2, by_head)), *position_embeddings)
        keys = _rotate(self, module.k_norm(module.k_proj(hidden_states).unflatten(2, by_head)), *position_embeddings)[:, :, 0]
        if cache is not None:
            counts_with_pads = step.counts[:, :1] + torch.arange(step.capacity + 1, device=keys.device)
            keys = cache.update_compressed_states(keys, module.layer_idx, counts_with_pads, step.length)
        # A pad's scale makes its scores NaN, which `block_max` ignores.
        scales = torch.where(step.real_rows(), 1.0, torch.nan).float()
        index_cache = IndexCache(keys[:, :, None], scales)
        ends = step.row_ends().int()[:, :, None].repeat(1, 1, module.num_heads)

        def select(chunk: slice) -> Tensor:
            heads, lens = q[:, chunk].reshape(-1, 1, module.head_dim), ends[:, chunk].flatten()  # each head is a row of scores
            scores = indexer_logits(heads, None, index_cache, lens, page_table=step.page_table, relu=False)
            return self._best_blocks(scores, lens).view(step.batch, -1, module.num_heads, module.topk_blocks)

        return step.in_chunks(select, MOST_SCORES // (module.num_heads * step.capacity)).transpose(1, 2), None

    def _best_blocks(self, scores: Tensor, lens: Tensor) -> Tensor:
        """The newest `local_blocks` are always among them. A block that holds only pads never is."""
        module, block_lens = self.module, torch.empty_like(lens)
        maxima = block_max(scores, lens, module.block_size, keep_last=module.local_blocks > 0, out_lens=block_lens)
        if module.local_blocks > 1:
            is_local = torch.arange(maxima.shape[1], device=lens.device) >= block_lens[:, None] - module.local_blocks
            maxima.masked_fill_(is_local & (maxima > -torch.inf), torch.inf)
        best = maxima.new_empty(len(maxima), module.topk_blocks)
        return indexer_topk(maxima, block_lens, module.topk_blocks, out_values=best).masked_fill_(best == -torch.inf, -1)


class Attention(DenseAttention):
    """Both the sparse layers and the dense ones. The stock code of a dense one would copy the cache for each query head in decode."""

    def check(self) -> None:
        (DenseAttention if self.module.indexer is None else Replacement).check(self)

    def signatures(self, dtype: torch.dtype) -> list[Signature]:
        config = self.module.config
        layout = signatures.CacheLayout(kv_heads=config.num_key_value_heads, dim=self.module.head_dim, separate_values=True)
        return [signatures.Attention(dtype=dtype, heads=config.num_attention_heads, caches=[layout])]

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Tensor, cache: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        if self.module.indexer is None and hidden_states.shape[1] > MOST_WINDOW_TOKENS:
            return super().forward(hidden_states, position_embeddings, attention_mask, cache, **options)
        module, step = self.module, self.begin(hidden_states, attention_mask, options)
        (cos, sin), by_head = position_embeddings, (-1, module.head_dim)
        keys = _rotate(self, module.k_norm(module.k_proj(hidden_states).unflatten(2, by_head)), cos, sin).transpose(1, 2)
        values = module.v_proj(hidden_states).unflatten(2, by_head).transpose(1, 2)
        if cache is not None:
            keys, values = cache.update(keys, values, module.layer_idx, kwargs=options)
        pages, table, row_ends = KVCache(_one_row_pages(keys), _one_row_pages(values)), _table_without_pads(step, keys), step.row_ends()
        blocks: Any = None
        if module.indexer is not None:
            blocks = module.indexer(hidden_states, position_embeddings, attention_mask, cache, **options)[0].transpose(1, 2)

        def attend(chunk: slice) -> Tensor:
            q = _rotate(self, module.q_norm(module.q_proj(hidden_states[:, chunk]).unflatten(2, by_head)), cos[:, chunk], sin[:, chunk])
            ends = row_ends[:, chunk].flatten()
            source: Selected | Window
            if module.indexer is None:
                source = Window(pages, torch.zeros_like(ends), ends, page_table=table)
            else:
                source = Selected(pages, blocks[:, chunk].flatten(0, 1), span=module.indexer.block_size, ends=ends, page_table=table)
            return module.o_proj(sparse_attention(q.flatten(0, 1), source, scale=module.scaling).view(*q.shape[:2], -1))

        return step.in_chunks(attend), None


def _one_row_pages(states: Tensor) -> Tensor:
    """View `[batch, kv_heads, rows, dim]` as pages of one row, so that a table can leave out a pad in the middle of a block.

    Request b's row r is page `b * kv_heads * rows + r`. The pages between one request and the next are never used.
    """
    batch, kv_heads, rows, dim = states.shape
    return states.contiguous().as_strided(((batch - 1) * kv_heads * rows + rows, 1, kv_heads, dim), (dim, dim, rows * dim, 1))


def _table_without_pads(step: Step, states: Tensor) -> Tensor:
    batch, kv_heads, rows, _ = states.shape
    first_pages = torch.arange(batch, dtype=torch.int32, device=states.device) * (kv_heads * rows)
    return (first_pages[:, None] + torch.arange(rows, dtype=torch.int32, device=states.device)).where(step.real_rows(), -1)
