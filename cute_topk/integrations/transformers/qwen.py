"""Qwen4's sparse attention (QSA): gated grouped-query attention over the best groups of tokens, and the unfinished group."""

from typing import Any

import torch
from torch import Tensor

from ... import signatures
from ...jit import Signature
from ...ops.attention import sparse_attention
from ...sources import KVCache
from .replacement import Replacement


class _Layer(Replacement):
    """What the indexer and the attention share."""

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply RoPE to the first channels of `[batch, tokens, heads, dim]`."""
        return self.modeling.apply_rotary_pos_emb(x, cos=cos, sin=sin, unsqueeze_dim=2)


class Indexer(_Layer):
    """A group's key is the mean of its tokens', rotated like the first. Heads have no weights. Returns int32 rows `[batch, length, k]`."""

    selects = True

    @property
    def _groups(self) -> int:
        return self.module.token_budget // self.module.compress_ratio

    def signatures(self, dtype: torch.dtype) -> list[Signature]:
        layout = signatures.IndexLayout(dtype=dtype, dim=self.module.index_head_dim)
        return [signatures.Indexer(dtype=dtype, heads=self.module.index_n_heads, cache=layout, k=self._groups)]

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Tensor, cache: Any = None, **options: Any
    ) -> Tensor:
        module, step = self.module, self.begin(hidden_states, attention_mask, options)
        group_size, dim = module.compress_ratio, module.index_head_dim
        cos, sin = (angles.expand(step.batch, -1, -1) for angles in position_embeddings)
        projected = module.index_qk_proj(hidden_states).unflatten(2, (-1, dim))  # the query's heads, and then the key

        tail = None if cache is None else cache.get_compression_tail(module.layer_idx)
        keys_and_angles = torch.cat((projected[:, :, -1], cos, sin), 2)
        groups, tail = self.modeling.prepare_compression_groups(keys_and_angles, step.counts, group_size, tail=tail)
        pooled = module.k_layernorm(groups[..., :dim].float().mean(2, keepdim=True).to(projected.dtype))
        pooled = self.rotate(pooled, *groups[:, :, 0, dim:].chunk(2, 2))[:, :, 0]
        keys = step.store_groups(cache, module.layer_idx, pooled, group_size, groups, tail)

        def select(chunk: slice) -> Tensor:
            q = self.rotate(module.q_layernorm(projected[:, chunk, :-1]), cos[:, chunk], sin[:, chunk])
            chosen = step.select(chunk, q, None, keys, self._groups, group_size)
            return step.rows_of(step.ranks_of_groups(chunk, chosen, group_size, with_tail=True))

        return step.in_chunks(select)


class Attention(_Layer):
    """All the heads attend to the same rows, and the kernel applies the gate."""

    def signatures(self, dtype: torch.dtype) -> list[Signature]:
        config = self.module.config
        layout = signatures.CacheLayout(kv_heads=config.num_key_value_heads, dim=self.module.head_dim, separate_values=True)
        return [signatures.Attention(dtype=dtype, heads=config.num_attention_heads, caches=[layout])]

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        module, step = self.module, self.begin(hidden_states, attention_mask, options)
        (cos, sin), by_head = position_embeddings, (-1, module.head_dim)
        keys = self.rotate(module.k_norm(module.k_proj(hidden_states).unflatten(2, by_head)), cos, sin).transpose(1, 2)
        values = module.v_proj(hidden_states).unflatten(2, by_head).transpose(1, 2)
        if cache is not None:
            keys, values = cache.update(keys, values, module.layer_idx, kwargs=options)
        pages = KVCache(keys.transpose(1, 2), values.transpose(1, 2))
        rows = module.indexer(hidden_states, position_embeddings, attention_mask, cache, **options)

        def attend(chunk: slice) -> Tensor:
            q, gate = module.q_proj(hidden_states[:, chunk]).unflatten(2, (-1, 2, module.head_dim)).unbind(3)
            q = self.rotate(module.q_norm(q), cos[:, chunk], sin[:, chunk])
            source = step.selected(chunk, pages, rows, module.indexer.compress_ratio)
            attended = sparse_attention(q.flatten(0, 1), source, scale=module.scaling, gate=gate.flatten(0, 1))
            return module.o_proj(attended.view(*q.shape[:2], -1))

        return step.in_chunks(attend), None
