"""The layers without an indexer in a model that also has sparse ones. They keep their own code, and get a long prompt in chunks."""

from typing import Any

from torch import Tensor

from .replacement import Replacement

MASK_TOKENS = 1024  # the rows of one mask, over the whole batch: 128 Mi elements in a context of 128K


class DenseAttention(Replacement):
    """Calls the stock `forward` for each chunk, with a mask that is made for that chunk alone."""

    def check(self) -> None:
        super().check()
        if (implementation := self.module.config._attn_implementation) not in ("sdpa", "eager"):
            raise ValueError(f"attn_implementation must be 'sdpa' or 'eager' for this model's dense layers, got {implementation!r}")

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], attention_mask: Tensor, cache: Any = None, **options: Any
    ) -> tuple[Tensor, None]:
        # Dynamo cannot import from the top of transformers, which is a lazy module.
        from transformers.cache_utils import DynamicCache  # type: ignore[import-not-found]
        from transformers.masking_utils import create_causal_mask, create_sliding_window_causal_mask  # type: ignore[import-not-found]

        module, step = self.module, self.begin(hidden_states, attention_mask, options)
        config, layer = module.config, module.layer_idx
        cache = DynamicCache(config=config) if cache is None else cache  # for the earlier chunks
        is_sliding = config.layer_types[layer] == "sliding_attention"
        create_mask = create_sliding_window_causal_mask if is_sliding else create_causal_mask
        real_rows, (cos, sin) = step.real_rows(), position_embeddings

        def attend(chunk: slice) -> Tensor:
            tokens = hidden_states[:, chunk]
            mask = create_mask(config, tokens, real_rows, cache, layer_idx=layer, allow_is_causal_skip=False)  # a skip reads the device
            return type(module).forward(module, tokens, (cos[:, chunk], sin[:, chunk]), mask, cache)[0]

        return step.in_chunks(attend, MASK_TOKENS), None
