"""DeepSeek V4: one KV head whose V is its K, a sink, and one softmax over a sliding window and compressed entries.

A compressed entry pools a group of real tokens. A CSA layer attends to the entries that its indexer selects, an HCA layer to all the
complete ones, and a sliding layer to the window alone.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import signatures
from ...jit import Signature
from ...ops.attention import sparse_attention
from ...sources import KVCache, Selected, Window
from .replacement import Replacement
from .step import Step


class _Layer(Replacement):
    """What the three kinds of module share."""

    def rotate_(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply RoPE to the last channels of `[batch, tokens, heads, dim]`, in place: the other seven eighths are not copied."""
        rope = x[..., x.shape[3] - cos.shape[2] :]
        rope.copy_(self.modeling.apply_rotary_pos_emb(rope, cos, sin, unsqueeze_dim=2))
        return x

    def cached_entries(self, step: Step, hidden_states: Tensor, cache: Any, name: str, overlap_groups: int) -> Tensor:
        """Compress this call's tokens into one of the cache's two streams. Returns all of it, `[batch, entries, dim]`."""
        module = self.module
        tail = None if cache is None else cache.get_compression_tail(module.layer_idx, name=name)
        projections = module.kv_proj(hidden_states), module.gate_proj(hidden_states)
        entries, positions, tail, groups = self.modeling.compress_kv(*projections, module.position_bias, step.counts, tail, overlap_groups)
        entries = module.kv_norm(entries)
        entries = self.rotate_(entries[:, :, None], *module.rotary_emb(entries, positions, "compress"))[:, :, 0]
        return step.store_groups(cache, module.layer_idx, entries, module.compress_rate, groups, tail, name)


class Indexer(_Layer):
    """Returns the selected entries as int32 `[batch, length, k]`."""

    selects = True

    def signatures(self, dtype: torch.dtype) -> list[Signature]:
        layout = signatures.IndexLayout(dtype=dtype, dim=self.module.head_dim)
        return [signatures.Indexer(dtype=dtype, heads=self.module.num_heads, cache=layout, k=self.module.index_topk)]

    def forward(
        self, hidden_states: Tensor, q_residual: Tensor, position_ids: Tensor, attention_mask: Tensor, cache: Any = None, **options: Any
    ) -> Tensor:
        module, step = self.module, self.begin(hidden_states, attention_mask, options)
        keys = self.cached_entries(step, hidden_states, cache, "indexer", overlap_groups=1)
        cos, sin = module.rotary_emb(hidden_states, position_ids, "compress")

        def select(chunk: slice) -> Tensor:
            q = module.q_b_proj(q_residual[:, chunk]).unflatten(2, (module.num_heads, -1))
            weights = module.scorer.weights_proj(hidden_states[:, chunk])
            return step.select(chunk, self.rotate_(q, cos[:, chunk], sin[:, chunk]), weights, keys, module.index_topk, module.compress_rate)

        return step.in_chunks(select)


class Compressor(_Layer):
    """Returns the entries `[batch, 1, entries, dim]` and, in place of the stock mask over them, the indexer's selection or None."""

    def forward(
        self, hidden_states: Tensor, q_residual: Tensor, position_ids: Tensor, attention_mask: Tensor, cache: Any = None, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        module, step = self.module, self.begin(hidden_states, attention_mask, options)
        entries = self.cached_entries(step, hidden_states, cache, "compressor", module.overlap_groups)[:, None]
        if module.indexer is None:
            return entries, None
        return entries, module.indexer(hidden_states, q_residual, position_ids, attention_mask, cache, **options)


class Attention(_Layer):
    """All three kinds of layer."""

    def signatures(self, dtype: torch.dtype) -> list[Signature]:
        layouts = [signatures.CacheLayout(dim=self.module.head_dim)] * (1 if self.module.compressor is None else 2)
        return [signatures.Attention(dtype=dtype, heads=self.module.num_heads, caches=layouts)]

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        attention_mask: dict[str, Tensor],
        cache: Any = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        module, step = self.module, self.begin(hidden_states, attention_mask.get("compression"), options)
        cos, sin = position_embeddings[module.rope_layer_type]
        q_residual = module.q_a_norm(module.q_a_proj(hidden_states))
        recent = self.rotate_(module.kv_norm(module.kv_proj(hidden_states))[:, :, None], cos, sin).transpose(1, 2)
        if cache is not None:
            recent = cache.update(recent, recent, module.layer_idx, kwargs=options)[0]
        windows = _windows(step, module.sliding_window, recent.shape[2])
        entries: Any = None
        chosen: Any = None
        if module.compressor is not None:
            entries, chosen = module.compressor(hidden_states, q_residual, position_ids, step.counts, cache, **options)

        def compressed_source(chunk: slice) -> Selected | Window:
            compressed = KVCache(entries.transpose(1, 2))
            complete = (step.lens[:, chunk] // module.compressor.compress_rate).flatten()
            if chosen is None:
                return Window(compressed, torch.zeros_like(complete), complete, page_table=step.page_table)
            return Selected(compressed, chosen[:, chunk].flatten(0, 1), counts=complete, page_table=step.page_table)

        def attend(chunk: slice) -> Tensor:
            q = module.q_b_norm(module.q_b_proj(q_residual[:, chunk]).unflatten(2, (module.num_heads, -1)))
            q = self.rotate_(q, cos[:, chunk], sin[:, chunk])
            window = Selected(KVCache(recent.transpose(1, 2)), windows[:, chunk].contiguous().flatten(0, 1), page_table=step.page_table)
            sources = (window,) if module.compressor is None else (window, compressed_source(chunk))
            attended = sparse_attention(q.flatten(0, 1), *sources, scale=module.scaling, sink=module.sinks).view(q.shape)
            attended = self.rotate_(attended, cos[:, chunk], -sin[:, chunk])  # V is K, so it carries K's rotation
            return module.o_b_proj(module.o_a_proj(attended.view(*q.shape[:2], module.config.o_groups, -1)).flatten(2))

        return step.in_chunks(attend), None


def _windows(step: Step, size: int, buffer_rows: int) -> Tensor:
    """A view `[batch, length, size]` of each token's window, as places in the buffer that the sliding cache returned; negative for none.

    A window counts pads but must skip them, so it is a list and not a range. The buffer begins with the context's first row until the
    context outgrows it, and from then on ends with the newest.
    """
    span = step.length + size - 1
    is_real = step.counts[:, -span - 1 :].diff() > 0
    is_real = F.pad(is_real, (span - is_real.shape[1], 0))
    end = (step.counts[:, :1] + step.capacity).clamp_max(buffer_rows)
    places = end + torch.arange(-span, 0, device=end.device)
    return places.where(is_real, -1).int().unfold(1, size, 1)
