"""The indexers of the models in `latent`. Each returns int32 rows `[batch, length, k]`, -1 where there is none, as the stock one does."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import signatures
from ...jit import Signature
from .latent import Angles
from .replacement import Replacement
from .rope import rotate
from .step import Step


class Indexer(Replacement):
    """The indexer of DeepSeek V3.2 and A.X K2: a key for each token, and RoPE on the first channels, in halves."""

    selects = True
    rope_function = "apply_rotary_pos_emb"

    @property
    def group_size(self) -> int:
        """The tokens that one key stands for."""
        return 1

    def signatures(self, dtype: torch.dtype) -> list[Signature]:
        module = self.module
        layout = signatures.IndexLayout(dtype=dtype, dim=module.head_dim)
        return [signatures.Indexer(dtype=dtype, heads=module.n_heads, cache=layout, k=module.index_topk // self.group_size)]

    def forward(
        self,
        hidden_states: Tensor,
        q_resid: Tensor,
        position_embeddings: Any = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        position_ids: Any = None,
        **options: Any,
    ) -> Tensor:
        module, step = self.module, self.begin(hidden_states, attention_mask, options)
        keys = self.cached_keys(step, hidden_states, position_embeddings, cache).to(hidden_states.dtype)  # Dots 3 stores float32

        def select(chunk: slice) -> Tensor:
            q = self.query(q_resid[:, chunk], position_ids, chunk)
            if (channels := self.rope_channels()) is not None:
                q[..., channels] = self.rotate(q[..., channels], position_embeddings, chunk)
            weights = module.weights_proj(hidden_states[:, chunk].to(module.weights_proj.weight.dtype))
            chosen = step.select(chunk, q, weights, keys, module.index_topk // self.group_size, self.group_size)
            return step.rows_of(self.ranks(step, chunk, chosen))

        return step.in_chunks(select)

    def cached_keys(self, step: Step, hidden_states: Tensor, angles: Angles, cache: Any) -> Tensor:
        """Store this call's keys, without the pads'. Returns those of the whole context, `[batch, ranks, dim]`."""
        keys = self.key(hidden_states)[:, :, None]
        if (channels := self.rope_channels()) is not None:
            rotated = self.rotate(keys[..., channels], angles, slice(None))
            keys = keys.to(rotated.dtype)
            keys[..., channels] = rotated
        keys = self.modeling.prepare_indexer_keys(keys[:, :, 0], step.counts)
        return keys if cache is None else cache.update_compressed_states(keys, self.module.layer_idx, step.counts, step.length)

    def key(self, hidden_states: Tensor) -> Tensor:
        return self.module.k_norm(self.module.wk(hidden_states))

    def query(self, query_input: Tensor, position_ids: Tensor, chunk: slice) -> Tensor:
        return self.module.wq_b(query_input).unflatten(2, (self.module.n_heads, -1))

    def rope_channels(self) -> slice | None:
        return slice(0, self.module.qk_rope_head_dim)

    def rotate(self, x: Tensor, angles: Angles, chunk: slice) -> Tensor:
        cos, sin = angles
        return rotate(getattr(self.modeling, self.rope_function), x, cos[:, chunk], sin[:, chunk])

    def ranks(self, step: Step, chunk: slice, chosen: Tensor) -> Tensor:
        """The ranks of the tokens that the chosen keys stand for."""
        return chosen


class GlmIndexer(Indexer):
    """GLM-5 and Dots 3 Note: RoPE is interleaved."""

    rope_function = "apply_rotary_pos_emb_interleave"


class HyIndexer(GlmIndexer):
    """HY V4: RoPE is on the last channels, and the key's norm is in float32."""

    def key(self, hidden_states: Tensor) -> Tensor:
        module = self.module
        return module.k_norm(module.wk(hidden_states).to(module.k_norm.weight.dtype)).to(hidden_states.dtype)

    def rope_channels(self) -> slice | None:
        return slice(self.module.head_dim - self.module.qk_rope_head_dim, None)


class MistralIndexer(GlmIndexer):
    """Mistral Large 4: the query comes from the hidden states and is scaled by its position. Some layers have no RoPE."""

    def query(self, query_input: Tensor, position_ids: Tensor, chunk: slice) -> Tensor:
        q = super().query(self.module.q_input_norm(query_input), position_ids, chunk)
        return self.module.softmax_scaling(q, position_ids[:, chunk], head_dim_first=False)

    def rope_channels(self) -> slice | None:
        return super().rope_channels() if self.module.use_rope else None


class Glm5NextIndexer(Indexer):
    """GLM-5 Next: no RoPE, and a key for each group of tokens, pooled by a gate. The unfinished group is selected too."""

    @property
    def group_size(self) -> int:
        return self.module.index_kpool

    def cached_keys(self, step: Step, hidden_states: Tensor, angles: Angles, cache: Any) -> Tensor:
        module = self.module
        keys_and_gates = torch.cat((self.key(hidden_states), F.linear(hidden_states, module.index_kpool_compress_gate)), 2)
        tail = None if cache is None else cache.get_compression_tail(module.layer_idx)
        groups, tail = self.modeling.prepare_compression_groups(keys_and_gates, step.counts, self.group_size, tail=tail)
        members, gates = groups.chunk(2, 3)
        shares = torch.softmax(gates.float() + module.index_kpool_compress_ape, 2)
        return step.store_groups(cache, module.layer_idx, (members * shares.to(members.dtype)).sum(2), self.group_size, groups, tail)

    def rope_channels(self) -> slice | None:
        return None

    def ranks(self, step: Step, chunk: slice, chosen: Tensor) -> Tensor:
        return step.ranks_of_groups(chunk, chosen, self.group_size, with_tail=self.module.index_kpool_always_select_tail)
