"""What happens before the first layer of an accelerated model: the call is checked, and no mask of tokens x tokens is made."""

from typing import Any

import torch
from torch import Tensor

from .replacement import check_dtype, check_inference
from .step import check_counts

_POSITIONAL = ("input_ids", "attention_mask", "position_ids", "cache", "inputs_embeds")  # the same in every decoder


class Entry:
    """A pre-hook of the stack of decoder layers. It refuses a call before any layer has written to the cache.

    With `counts_only` it also gives every kind of layer the counts of real tokens (see `Step`) in place of a dense mask.
    """

    def __init__(self, counts_only: bool) -> None:
        self.counts_only = counts_only

    def install(self, model: Any, decoder: Any) -> None:
        if not any(isinstance(hook, Entry) for hook in decoder._forward_pre_hooks.values()):
            decoder.register_forward_pre_hook(self, with_kwargs=True)
        if self.counts_only:
            for module in model.modules():
                if hasattr(module, "generate") and any(inner is decoder for inner in module.modules()):
                    module.create_masks_for_generate = counts_by_layer_type  # with a static cache, `generate` makes the masks itself

    def __call__(self, decoder: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        given = {**dict(zip(_POSITIONAL, args, strict=False)), **kwargs}
        config, mask, embeddings = decoder.config, given.get("attention_mask"), given.get("inputs_embeds")
        check_inference(decoder, embeddings, {"output_attentions": config.output_attentions, **kwargs})
        check_dtype(decoder.get_input_embeddings().weight.dtype if embeddings is None else embeddings.dtype)
        if given.get("is_causal", getattr(config, "is_causal", None)) is False:
            raise ValueError("is_causal must be True in an accelerated model, got False")
        tokens = given.get("input_ids") if embeddings is None else embeddings
        if tokens is None:  # the decoder says so itself
            return args, kwargs

        if isinstance(mask, dict):
            for layer_type, own in mask.items():
                if layer_type != "linear_attention":
                    check_counts(own, tokens)
            return args, kwargs
        if mask is not None and len(mask.shape) != 2:
            raise ValueError(f"attention_mask must be a padding mask [batch, tokens] in an accelerated model, got shape {list(mask.shape)}")
        if not self.counts_only:
            return args, kwargs

        cache = given.get("cache", given.get("past_key_values"))
        if mask is None and cache is None:
            _check_not_packed(given.get("position_ids"))
        masks = counts_by_layer_type(config, tokens, mask, cache)
        return ((args[0], masks, *args[2:]), kwargs) if len(args) > 1 else (args, {**kwargs, "attention_mask": masks})


def counts_by_layer_type(config: Any, inputs_embeds: Tensor, attention_mask: Tensor | None, cache: Any, **_: Any) -> dict[str, Tensor]:
    """The counts of real tokens, under each name by which a decoder looks up a mask. DeepSeek V4's own name for them is "compression"."""
    from transformers.masking_utils import create_compression_mask  # type: ignore[import-not-found]

    counts = create_compression_mask(config, inputs_embeds, attention_mask, cache)
    return {name: counts for name in ("compression", *config.get_text_config().layer_types)}


def _check_not_packed(position_ids: Tensor | None) -> None:
    """With neither a mask nor a cache, transformers' dense masks take a jump in the positions for the start of another sequence.

    This reads the device, as the stock model does here. A step of `generate` has a mask, and does not come this way.
    """
    from transformers.masking_utils import find_packed_sequence_indices

    if position_ids is not None and not torch.compiler.is_compiling() and find_packed_sequence_indices(position_ids) is not None:
        raise ValueError("position_ids must rise by one in an accelerated model, unless it has an attention_mask: got packed sequences")
