"""`merge_attention`: check the arguments, and choose a kernel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import jit, reference
from ..kernels.contract import HeadTensor, Limits
from ..kernels.merge_attention import config
from . import checks, records
from .op import op
from .plans import KernelCall, Work

LARGEST_COUNT = 1 << 30  # of parts, and of a token's channels: the kernel steps through both in 32 bits


@dataclass(frozen=True, kw_only=True)
class MergeAttention:
    """`merge_attention` of parts of this dtype."""

    dtype: torch.dtype

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.SCORES)

    def _variants(self, limits: Limits) -> tuple[config.MergeConfig, ...]:
        return config.variants(checks.dtype_name(self.dtype), limits)


def _new_out(outs: Tensor) -> Tensor:
    return outs.new_empty(outs.shape[1:])


@op(
    writes=("out", "out_lse"),
    reference=reference.merge_attention,
    new_out=lambda arguments: _new_out(arguments["outs"]),
    reads_alignment=True,
)
def merge_attention(
    outs: Tensor, lses: Tensor, *, sink: Tensor | None = None, out: Tensor | None = None, out_lse: Tensor | None = None
) -> Work[Tensor]:
    """Join parts of one attention, each computed without a sink. A part whose lse is infinite is empty, whatever its output holds.

    Args:
        outs: `[parts, tokens, heads, value_dim]` in float32, bfloat16 or float16.
        lses: float32 `[parts, tokens, heads]` at any strides: each part's `out_lse`.
        sink: `[heads]`; adds `exp(sink[h])` to the denominator.
        out: `[tokens, heads, value_dim]` in the dtype of `outs`. By default a new tensor.
        out_lse: float32 `[tokens, heads]` at any strides, for the natural log of the denominator without the sink.

    Returns:
        `out`.
    """
    checks.tensor("outs", outs, checks.SCORES, ("parts", "tokens", "heads", "value_dim"))
    checks.sizes_fit("outs", outs)
    parts, tokens, heads, value_dim = outs.shape
    if value_dim == 0 or max(parts, heads * value_dim) > LARGEST_COUNT:
        raise ValueError(f"outs must have a positive value_dim, and at most 2^30 parts and channels per token, got {list(outs.shape)}")
    checks.tensor("lses", lses, (torch.float32,), (parts, tokens, heads), outs.device, any_strides=True)
    if sink is not None:
        checks.tensor("sink", sink, checks.SCORES, (heads,), outs.device)
    out = _new_out(outs) if out is None else out
    checks.output("out", out, (outs.dtype,), (tokens, heads, value_dim), outs.device)
    if out_lse is not None:
        checks.output("out_lse", out_lse, (torch.float32,), (tokens, heads), outs.device, any_strides=True)

    if out.numel() == 0:
        return Work(out, [])
    if (device := jit.device_of(outs)) is None:
        return Work(out, None)
    signature = MergeAttention(dtype=outs.dtype)
    by_vector, by_element = signature._variants(device.limits)
    whole_vectors = value_dim * outs.element_size() % config.VECTOR_BYTES == 0 and records.is_aligned(outs) and records.is_aligned(out)
    kernel, results = by_vector if whole_vectors else by_element, map(records.head_tensor, (out, out_lse))
    arguments = config.Arguments(_parts(outs), _parts(lses), parts, heads, value_dim, records.floats(sink), *results)
    return Work(out, [KernelCall(signature, kernel, (tokens, kernel.blocks_per_token(heads, value_dim)), arguments)])


def _parts(tensor: Tensor) -> config.Parts:
    return config.Parts(HeadTensor(tensor, records.pitch(tensor, 1), records.pitch(tensor, 2)), records.pitch(tensor, 0))
