"""These functions apply the RMS norm and RoPE to one head, with one warp.

A lane holds 8 channels at a time. It loads the other channel of each RoPE pair itself, and needs no shuffle for it.
"""

from operator import add
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..common.vectors import CHANNELS, load_vector, to_floats, to_words
from ..primitives.arithmetic import clamp, in_range, rcp, sqrt, to_u64, where
from ..primitives.memory import load_if
from ..primitives.threads import lane, reduce_lanes
from .config import Transform

WARP_CHANNELS = 32 * CHANNELS


class Head(NamedTuple):
    """A `Head` is one head of a token's Q, K or V, with what is to be done to it."""

    address: Int64
    weight: Int64  # 0: no norm
    factor: Float32  # 1 / rms
    rotated: Boolean


def _load_channel(dtype: str, row: Int64, channel: Int32, when: Boolean) -> Float32:
    return to_floats(dtype, [load_if(when, row + to_u64(channel) * 2, 0, element="u16")])[0]


def _squares(dtype: str, address: Int64) -> Float32:
    return sum((value * value for value in to_floats(dtype, load_vector(address))), Float32(0.0))


@cute.jit
def norm_factor(dtype: str, transform: Transform, address: Int64, channels: Int32, wanted: Boolean) -> Float32:
    """Return 1 / rms of a head. The whole warp must call it. Unless `wanted`, it reads nothing and the result means nothing."""
    total = Float32(0.0)
    for channel in range(lane() * CHANNELS, where(wanted, channels, 0), WARP_CHANNELS):
        total += _squares(dtype, address + to_u64(channel) * 2)
    return rcp(sqrt(reduce_lanes(total, add, 32) * rcp(Float32(channels)) + transform.epsilon))


def _normalise(dtype: str, head: Head, values: list[Float32], weights: list[Float32]) -> list[Int32]:
    return to_words(dtype, [value * head.factor * weight for value, weight in zip(values, weights, strict=True)])


def _rotate(dtype: str, transform: Transform, head: Head, position: Int64, first: Int32, words: Any) -> list[Int32]:
    """Apply RoPE to 8 channels from `first` on. A position outside the cos and sin tables takes their nearest row."""
    row = clamp(position, Int64(0), Int64(transform.positions - 1))
    cos, sin = transform.cos + row * transform.cos_stride, transform.sin + row * transform.sin_stride
    interleaved, normed = transform.interleaved != 0, head.weight != 0
    rotations, partners, weights = [], [], []
    for i in range(CHANNELS):
        place = first + i - transform.offset
        in_rope = in_range(place, 2 * transform.half)
        second = where(interleaved, place & 1, where(place >= transform.half, 1, 0))  # 1 for the second channel of a pair
        angle = where(interleaved, place >> 1, place - second * transform.half)
        partner = first + i + (1 - 2 * second) * where(interleaved, 1, transform.half)
        rotations.append((in_rope, second, _load_channel(dtype, cos, angle, in_rope), _load_channel(dtype, sin, angle, in_rope)))
        partners.append(_load_channel(dtype, head.address, partner, in_rope))
        weights.append(_load_channel(dtype, head.weight, partner, in_rope & normed))
    normalised = to_floats(dtype, _normalise(dtype, head, partners, weights))
    partners = [where(normed, new, old) for new, old in zip(normalised, partners, strict=True)]
    values = [
        where(in_rope, value * cosine + partner * where(second != 0, sine, -sine), value)
        for value, partner, (in_rope, second, cosine, sine) in zip(to_floats(dtype, words), partners, rotations, strict=True)
    ]
    return to_words(dtype, values)


@cute.jit
def transformed_vector(dtype: str, transform: Transform, head: Head, position: Int64, channel: Int32) -> list[Int32]:
    """Load 8 channels, and apply the norm and RoPE. Each step rounds to `dtype`; with neither, the bits are unchanged."""
    words = load_vector(head.address + to_u64(channel) * 2)
    if head.weight != 0:
        words = _normalise(dtype, head, to_floats(dtype, words), to_floats(dtype, load_vector(head.weight + to_u64(channel) * 2)))
    if head.rotated & in_range(channel - transform.offset, 2 * transform.half):
        words = _rotate(dtype, transform, head, position, channel, words)
    return words
