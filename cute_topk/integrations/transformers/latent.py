"""Multi-head latent attention (MLA) over the rows that an indexer chose: DeepSeek V3.2, and the models that vary it.

The cache holds a latent and a RoPE key for each token. The stock layer expands all of them to K and V with `kv_b_proj` at every step.
Here that weight is *absorbed*: its key half multiplies the query and its value half the result, so attention reads the cache as it lies.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ... import signatures
from ...jit import Signature
from ...ops.attention import sparse_attention
from ...sources import KVCache
from .replacement import Replacement
from .rope import rotate

Angles = tuple[Tensor, Tensor]  # RoPE's cos and sin, `[batch or 1, tokens, channels]`


class Attention(Replacement):
    """DeepSeek V3.2's layer. The other models override the parts in which they differ."""

    def check(self) -> None:
        super().check()
        _check_absorbable(self.module.kv_b_proj)

    def signatures(self, dtype: torch.dtype) -> list[Signature]:
        latent, rope = self.module.kv_lora_rank, self.module.qk_rope_head_dim
        layout = signatures.CacheLayout(dim=latent + rope, key_split=latent if rope else None)
        return [signatures.Attention(dtype=dtype, heads=self.module.num_heads, caches=[layout])]

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        position_ids: Any = None,
        prev_topk_indices: Tensor | None = None,
        shared_kv_states: Any = None,
        **options: Any,
    ) -> tuple[Tensor | None, ...]:
        module, step = self.module, self.begin(hidden_states, attention_mask, options)
        if module.indexer is None and prev_topk_indices is None:
            raise ValueError("prev_topk_indices must be given to a layer that shares an earlier layer's selection, got None")
        weight = _absorbable_weight(module.kv_b_proj, hidden_states.dtype).unflatten(0, (module.num_heads, -1))
        key_weight, value_weight = weight.split((module.qk_nope_head_dim, module.v_head_dim), 1)

        latents, rope_keys = self.cached_keys(hidden_states, position_embeddings, cache, shared_kv_states, options)
        latents, rope_keys = latents.transpose(1, 2), rope_keys.transpose(1, 2)
        keys = KVCache((latents, rope_keys) if module.qk_rope_head_dim else latents)
        query_input, index_input = self.query_inputs(hidden_states)
        rows: Any = prev_topk_indices
        if module.indexer is not None:
            positions = {"position_embeddings": position_embeddings, "position_ids": position_ids}
            rows = module.indexer(hidden_states, index_input, attention_mask=attention_mask, cache=cache, **positions, **options)

        def attend(chunk: slice) -> Tensor:
            q, gate = self.query_and_gate(query_input[:, chunk], hidden_states[:, chunk])
            q_nope, q_rope = q.split((module.qk_nope_head_dim, module.qk_rope_head_dim), 3)
            q_rope = self.rotate(q_rope, position_embeddings, chunk)
            q_nope, q_rope = self.scale_query(q_nope, q_rope, position_ids, chunk)
            absorbed = _per_head(q_nope.flatten(0, 1), key_weight)
            attended = sparse_attention(
                (absorbed, q_rope.flatten(0, 1)) if module.qk_rope_head_dim else absorbed,
                step.selected(chunk, keys, rows, module.config.index_group_size),
                scale=module.scaling,  # with YaRN's factor
                sink=self.sink(),
            )
            values = _per_head(attended, value_weight.mT).unflatten(0, (step.batch, -1))
            return module.o_proj((values if gate is None else values * gate.sigmoid()).flatten(2))

        return self.result(step.in_chunks(attend), rows)

    def cached_keys(self, hidden_states: Tensor, angles: Angles, cache: Any, shared: Any, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Store this call's latents and RoPE keys. Returns those of the whole context, each `[batch, 1, rows, channels]`."""
        module = self.module
        projected = module.kv_a_proj_with_mqa(hidden_states)[:, :, None]
        latents, rope_keys = self.normalise(*projected.split((module.kv_lora_rank, module.qk_rope_head_dim), 3))
        latents, rope_keys = latents.transpose(1, 2), self.rotate(rope_keys, angles, slice(None)).transpose(1, 2)
        return (latents, rope_keys) if cache is None else cache.update(latents, rope_keys, module.layer_idx, kwargs=options)

    def rotate(self, x: Tensor, angles: Angles, chunk: slice) -> Tensor:
        """Apply RoPE to all the channels of `[batch, chunk, heads, channels]`, if it has any."""
        if x.shape[3] == 0:
            return x
        cos, sin = angles
        return rotate(self.modeling.apply_rotary_pos_emb_interleave, x, cos[:, chunk], sin[:, chunk]).to(x.dtype)

    def normalise(self, latents: Tensor, rope_keys: Tensor) -> tuple[Tensor, Tensor]:
        return self.module.kv_a_layernorm(latents), rope_keys

    def query_inputs(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        """What the layer's query is projected from, and what the indexer's is."""
        compressed = self.module.q_a_layernorm(self.module.q_a_proj(hidden_states))
        return compressed, compressed

    def query_and_gate(self, query_input: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        """Both are `[batch, chunk, heads, channels]`. The gate's sigmoid multiplies the expanded values, so no kernel can apply it."""
        return self.by_head(self.module.q_b_proj(query_input)), None

    def scale_query(self, q_nope: Tensor, q_rope: Tensor, position_ids: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        return q_nope, q_rope

    def sink(self) -> Tensor | None:
        return None

    def result(self, output: Tensor, rows: Tensor) -> tuple[Tensor | None, ...]:
        """The tuple that the model's decoder layer expects. Its second entry is the attention weights."""
        return output, None

    def by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(2, (self.module.num_heads, -1))


class GlmAttention(Attention):
    """GLM-5: a layer passes its selection on, and later ones without an indexer use it."""

    def result(self, output: Tensor, rows: Tensor) -> tuple[Tensor | None, ...]:
        return output, None, rows


class Glm5NextAttention(Attention):
    """GLM-5 Next: no RoPE part, and the selection is passed on only if the next layer uses it."""

    def result(self, output: Tensor, rows: Tensor) -> tuple[Tensor | None, ...]:
        return output, None, rows if self.module.next_skip_topk else None


class HyAttention(GlmAttention):
    """HY V4: GLM-5's layer with a sink, and a gate for each channel."""

    def query_and_gate(self, query_input: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.by_head(self.module.q_b_proj(query_input)), self.by_head(self.module.gate_proj(hidden_states))

    def sink(self) -> Tensor | None:
        return self.module.sinks


class AxkAttention(Attention):
    """A.X K2: one projection gives the query and a gate, from the compressed query both with and without its norm."""

    def query_inputs(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        compressed = self.module.q_a_proj(hidden_states)
        normalised = self.module.q_a_layernorm(compressed)
        return torch.cat((normalised, compressed), 2), normalised

    def query_and_gate(self, query_input: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        q, gate = self.by_head(self.module.q_gate_proj(query_input)).split((self.module.qk_head_dim, self.module.v_head_dim), 3)
        return q, gate


class Dots3Attention(Attention):
    """Dots 3 Note: both compressions are rescaled, the RoPE key has a norm, and each head has one gate."""

    def normalise(self, latents: Tensor, rope_keys: Tensor) -> tuple[Tensor, Tensor]:
        return self.module.kv_a_layernorm(latents) * self.module.kv_lora_scale, self.module.k_rope_only_layernorm(rope_keys)

    def query_inputs(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        compressed = super().query_inputs(hidden_states)[0] * self.module.q_lora_scale
        return compressed, compressed

    def query_and_gate(self, query_input: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.by_head(self.module.q_b_proj(query_input)), self.by_head(self.module.g_proj(hidden_states))


class MistralAttention(GlmAttention):
    """Mistral Large 4: the query is not compressed, and is scaled by its position. Some layers have no RoPE, some no cache of their own."""

    def cached_keys(self, hidden_states: Tensor, angles: Angles, cache: Any, shared: Any, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
        name = "rope" if self.module.use_rope else "nope"
        if self.module.is_kv_shared_layer:
            return shared[name]
        keys = super().cached_keys(hidden_states, angles, cache, shared, options)
        if self.module.store_full_length_kv:
            shared[name] = keys
        return keys

    def query_inputs(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        return hidden_states, hidden_states

    def query_and_gate(self, query_input: Tensor, hidden_states: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.by_head(self.module.q_proj(query_input)), None

    def scale_query(self, q_nope: Tensor, q_rope: Tensor, position_ids: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
        scale, positions = self.module.softmax_scaling, position_ids[:, chunk]
        return scale(q_nope, positions, head_dim_first=False), scale(q_rope, positions, head_dim_first=False)


def _per_head(x: Tensor, weight: Tensor) -> Tensor:
    """`[tokens, heads, m]` times `[heads, m, n]`. The product is written token by token, so that nothing has to transpose it."""
    if torch.compiler.is_compiling():  # Dynamo refuses a strided `out`
        return torch.bmm(x.transpose(0, 1), weight).transpose(0, 1)
    out = x.new_empty(*x.shape[:2], weight.shape[2])
    torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
    return out


def _check_absorbable(linear: Any) -> None:
    """`kv_b_proj` is never called, so its weight must say all that it does."""
    kind = type(linear)
    if kind is not nn.Linear and (kind.__module__, kind.__name__) != ("transformers.integrations.finegrained_fp8", "FP8Linear"):
        found = f"a {kind.__module__}.{kind.__name__}: merge an adapter first, and leave kv_b_proj out of other quantisations"
    elif type(linear.weight) is not nn.Parameter:
        found = f"a weight of type {type(linear.weight).__name__}"
    elif linear.weight.is_meta:
        found = "a weight that is offloaded or not yet loaded"
    elif linear.bias is not None:
        found = "one with a bias"
    elif linear._forward_hooks or linear._forward_pre_hooks:
        found = "one with forward hooks, which would not run"
    elif linear.weight.element_size() == 1 and not _has_plain_scales(linear):
        found = f"a {linear.weight.dtype} weight whose scales are missing, are integers, or are for blocks that do not divide it"
    else:
        return
    raise ValueError(f"kv_b_proj must be an nn.Linear or an FP8Linear, whose weight can be absorbed, got {found}")


def _has_plain_scales(linear: Any) -> bool:
    if not (hasattr(linear, "weight_scale_inv") and linear.weight_scale_inv.is_floating_point() and linear.weight.is_floating_point()):
        return False
    return linear.block_size is None or all(size % block == 0 for size, block in zip(linear.weight.shape, linear.block_size, strict=True))


def _absorbable_weight(linear: Any, dtype: torch.dtype) -> Tensor:
    """The weight as it is now. An FP8 one is dequantised at each call, since a copy would go stale."""
    _check_absorbable(linear)
    if linear.weight.element_size() > 1:
        return linear.weight
    rows, columns = linear.block_size or linear.weight.shape
    blocks = linear.weight.float().unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    return blocks.mul_(linear.weight_scale_inv.float().view(len(blocks), 1, -1, 1)).to(dtype).view(linear.weight.shape)
