"""Operators for `torch.compile`, which cannot trace a launch. Eager calls do not come this way."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

_LIBRARY = torch.library.Library("cute_topk", "FRAGMENT")


def define(name: str, parameters: str, function: Callable[..., Any]) -> Callable[..., None]:
    """Register `torch.ops.cute_topk.<name>`, which writes into outputs that its caller allocated and returns nothing.

    `parameters` is in PyTorch's schema language, with each output marked as in `Tensor(a!)`. `function` takes the same arguments,
    and checks them when the compiled code runs, so that a mistake raises what it would in an eager call.
    """

    def run(*arguments: Any, **options: Any) -> None:
        function(*arguments, **options)

    _LIBRARY.define(f"{name}({parameters}) -> ()", tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # nothing here has a gradient
    torch.library.register_fake(f"cute_topk::{name}", lambda *arguments, **options: None, lib=_LIBRARY)
    operator = getattr(torch.ops.cute_topk, name).default
    written = [place for place, parameter in enumerate(operator._schema.arguments) if parameter.is_write]

    def call(*arguments: Any) -> None:
        copies = {place: arguments[place].clone() for place in written if _loses_its_offset(arguments[place])}
        operator(*[copies.get(place, argument) for place, argument in enumerate(arguments)])
        for place, copy in copies.items():
            arguments[place].copy_(copy)

    return call


def _loses_its_offset(output: Any) -> bool:
    """Inductor (seen in 2.13) has an operator write to `buffer[0]` in place of `buffer[i]` where the buffer's shape is symbolic."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # brings in SymPy, which eager callers are spared

    base = output._base if isinstance(output, torch.Tensor) else None
    return base is not None and not has_static_value(base.numel()) and output.numel() != base.numel()


def by_position(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function with all its parameters positional, as an operator's tensors have to be."""
    names = list(inspect.signature(function).parameters)
    return lambda *arguments: function(**dict(zip(names, arguments, strict=True)))
