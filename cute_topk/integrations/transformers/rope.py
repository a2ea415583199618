"""RoPE by the model's own function, which a long prompt's queries take as one matrix product."""

from collections.abc import Callable

import torch
from torch import Tensor

Rope = Callable[..., tuple[Tensor, Tensor]]  # a model's function of `(q, k, cos, sin, unsqueeze_dim)`

LEAST_HEADS = 32  # a token's matrix is as large as 64 heads, and is written and read once
LEAST_ROWS = 1 << 18  # tokens times heads; with fewer, the product's extra launches cost about what it saves


def rotate(rope: Rope, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate all the channels of `[batch, tokens, heads, channels]`. The angles are `[batch or 1, tokens, channels]`.

    Unless it is compiled, `rope` makes five to seven passes over `x`. Wider angles than `x` would lose precision in a matrix.
    """
    if torch.compiler.is_compiling() or x.shape[2] < LEAST_HEADS or x.shape[:3].numel() < LEAST_ROWS or cos.dtype != x.dtype:
        return _apply(rope, x, cos, sin)
    return x @ _matrices(rope, torch.cat((cos, sin), 2), x.shape[3])


def _apply(rope: Rope, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return rope(x, x[:, :, :0], cos, sin, unsqueeze_dim=2)[0]


def _matrices(rope: Rope, angles: Tensor, channels: int) -> Tensor:
    """Each token's rotation, exactly. It is linear in the token's cos and sin, so it follows from what `rope` makes of unit vectors."""
    unit_angles, unit_heads = (torch.eye(size, dtype=angles.dtype, device=angles.device) for size in (angles.shape[2], channels))
    basis = _apply(rope, unit_heads.expand(1, len(unit_angles), -1, -1), *unit_angles[None].chunk(2, 2))
    return (angles @ basis[0].flatten(1)).unflatten(2, (channels, channels))
