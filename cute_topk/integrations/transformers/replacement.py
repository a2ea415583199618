"""The base of everything that takes the place of a module's `forward`, and the refusals that all of them share."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...jit import Signature
from .step import Step


class Replacement:
    """Takes the place of one module's `forward`. It holds no tensor: weights stay in the module, and state in the model's cache."""

    forward: Callable[..., Any]
    selects = False  # whether the module chooses which keys are attended to; a model must have one that does

    def __init__(self, module: Any) -> None:
        self.module = module

    @property
    def modeling(self) -> Any:
        """The Python module that defines the model, for its helper functions."""
        return sys.modules[type(self.module).__module__]

    @property
    def _attribute(self) -> str:
        """Under a `device_map`, `forward` is a wrapper that moves the inputs to their device and then calls `_old_forward`."""
        return "_old_forward" if hasattr(self.module, "_hf_hook") else "forward"

    def check(self) -> None:
        """Refuse a module that cannot be served, before any is changed."""
        current = getattr(self.module, self._attribute)
        is_stock = getattr(current, "__func__", None) is type(self.module).forward
        if not is_stock and not isinstance(getattr(current, "__self__", None), Replacement):
            raise ValueError(f"{type(self.module).__name__} must have its class's own forward, got one that was replaced by {current!r}")

    def signatures(self, dtype: torch.dtype) -> list[Signature]:
        """Those of the calls that `forward` makes. Building them refuses sizes for which there is no kernel."""
        return []

    def install(self) -> None:
        if not isinstance(getattr(getattr(self.module, self._attribute), "__self__", None), Replacement):
            setattr(self.module, self._attribute, self.forward)

    def begin(self, hidden_states: Tensor, mask: Any, options: dict[str, Any]) -> Step:
        """Check a call, whose other keywords are the `options`, and read its mask."""
        check_inference(self.module, hidden_states, options)
        check_dtype(hidden_states.dtype)
        if "past_key_values" in options:
            raise TypeError(f"an accelerated {type(self.module).__name__} takes its cache as cache=, got past_key_values=")
        return Step(hidden_states, mask)


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.float16, torch.bfloat16):
        raise TypeError(f"an accelerated model must be in torch.float16 or torch.bfloat16, got {dtype}: load it with dtype=torch.bfloat16")


def check_inference(module: nn.Module, inputs: Tensor | None, options: dict[str, Any]) -> None:
    """Refuse what the kernels have no result for. They have no gradient, and would cut the graph silently."""
    if module.training:
        raise RuntimeError("an accelerated model cannot be in training mode: call model.eval()")
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in (inputs, *module.parameters())):
        raise RuntimeError("an accelerated model has no gradients: call it under torch.no_grad() or torch.inference_mode()")
    if options.get("output_attentions"):
        raise ValueError("output_attentions must be False in an accelerated model, which never forms the attention weights")
    if options.get("cu_seq_lens_q") is not None:
        raise ValueError("cu_seq_lens_q must be None in an accelerated model, which takes padded batches and no packed sequences")
