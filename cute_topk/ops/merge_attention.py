"""`merge_attention`: check the arguments, choose a kernel, launch it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..kernels.contract import Device, HeadTensor
from ..kernels.merge_attention.config import VECTOR_BYTES, Arguments, Parts
from ..reference import attention as reference
from ..signatures import MergeAttention
from . import checks, library
from .attention import float32_sink
from .plans import pitch
from .prepared import KernelCall, heads_of, is_aligned, nothing, prepare

LARGEST_COUNT = 1 << 30  # of parts, and of a token's channels: the kernel steps through both in 32 bits


def merge_attention(
    outs: Tensor, lses: Tensor, *, sink: Tensor | None = None, out: Tensor | None = None, out_lse: Tensor | None = None
) -> Tensor:
    """Join parts of one attention, each computed without a sink. A part whose lse is infinite is empty, whatever its output holds.

    Args:
        outs: `[parts, tokens, heads, value_dim]` in float32, bfloat16 or float16.
        lses: float32 `[parts, tokens, heads]` at any strides: each part's `out_lse`.
        sink: `[heads]`; adds `exp(sink[h])` to the denominator. Any dtype but float32 costs a conversion.
        out: `[tokens, heads, value_dim]` in the dtype of `outs`. By default a new tensor.
        out_lse: float32 `[tokens, heads]` at any strides, for the natural log of the denominator without the sink.

    Returns:
        `out`.
    """
    if out is None and isinstance(outs, Tensor):
        out = outs.new_empty(outs.shape[1:])
    tensors = (outs, lses, float32_sink(sink), out, out_lse)
    if is_compiling():
        _operator(*tensors)
    else:
        prepare(_plan, tensors, ())()
    assert out is not None
    return out


def _parts_of(tensor: Tensor) -> Parts:
    return Parts(HeadTensor(tensor, pitch(tensor, 1), pitch(tensor, 2)), pitch(tensor, 0))


def _plan(device: Device | None, tensors: Sequence[Any], _: Sequence[Any]) -> KernelCall | Callable[[], Any]:
    outs, lses, sink, out, out_lse = tensors
    checks.tensor("outs", outs, checks.SCORES, ("parts", "tokens", "heads", "value_dim"))
    checks.sizes_fit("outs", outs)
    parts, tokens, heads, value_dim = outs.shape
    if value_dim == 0 or max(parts, heads * value_dim) > LARGEST_COUNT:
        raise ValueError(f"outs must have a positive value_dim, and at most 2^30 parts and channels per token, got {list(outs.shape)}")
    checks.tensor("lses", lses, (torch.float32,), (parts, tokens, heads), outs.device, any_strides=True)
    if sink is not None:
        checks.tensor("sink", sink, checks.SCORES, (heads,), outs.device)
    checks.output("out", out, (outs.dtype,), (tokens, heads, value_dim), outs.device)
    if out_lse is not None:
        checks.output("out_lse", out_lse, (torch.float32,), (tokens, heads), outs.device, any_strides=True)

    if out.numel() == 0:
        return nothing
    if device is None:
        return partial(reference.merge_attention, outs, lses, sink=sink, out=out, out_lse=out_lse)
    signature = MergeAttention(dtype=outs.dtype)
    by_vector, by_element = signature._variants(device.limits)
    whole_vectors = value_dim * outs.element_size() % VECTOR_BYTES == 0 and is_aligned(outs) and is_aligned(out)
    config = by_vector if whole_vectors else by_element
    arguments = Arguments(_parts_of(outs), _parts_of(lses), parts, heads, value_dim, sink, heads_of(out), heads_of(out_lse))
    return KernelCall(signature, config, tokens, config.blocks_per_token(heads, value_dim), 1, arguments)


_operator = library.define(
    "merge_attention",
    "Tensor outs, Tensor lses, Tensor? sink, Tensor(a!) out, Tensor(b!)? out_lse",
    library.by_position(merge_attention),
)
