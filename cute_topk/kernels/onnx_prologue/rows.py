"""The norm and RoPE of one head, by one warp. A lane holds 8 channels at a time, and fetches their RoPE partners itself."""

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
    """One head of a token's Q, K or V."""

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
    total = Float32(0.0)
    for channel in range(lane() * CHANNELS, where(wanted, channels, 0), WARP_CHANNELS):
        total += _squares(dtype, address + to_u64(channel) * 2)
    return rcp(sqrt(reduce_lanes(total, add, 32) * rcp(Float32(channels)) + transform.epsilon))


def _normalise(dtype: str, head: Head, values: list[Float32], weights: list[Float32]) -> list[Int32]:
    return to_words(dtype, [value * head.factor * weight for value, weight in zip(values, weights, strict=True)])


def _rotate(dtype: str, transform: Transform, head: Head, position: Int64, first: Int32, words: Any) -> list[Int32]:
    """A position outside the tables takes their nearest row."""
    row = clamp(position, Int64(0), Int64(transform.positions - 1))
    cos, sin = transform.cos + row * transform.cos_stride, transform.sin + row * transform.sin_stride
    interleaved, normed = transform.interleaved != 0, head.weight != 0
    turns, partners, weights = [], [], []
    for i in range(CHANNELS):
        place = first + i - transform.offset
        turned = in_range(place, 2 * transform.half)
        second = where(interleaved, place & 1, where(place >= transform.half, 1, 0))  # of its pair
        angle = where(interleaved, place >> 1, place - second * transform.half)
        partner = first + i + (1 - 2 * second) * where(interleaved, 1, transform.half)
        turns.append((turned, second, _load_channel(dtype, cos, angle, turned), _load_channel(dtype, sin, angle, turned)))
        partners.append(_load_channel(dtype, head.address, partner, turned))
        weights.append(_load_channel(dtype, head.weight, partner, turned & normed))
    normalised = to_floats(dtype, _normalise(dtype, head, partners, weights))
    partners = [where(normed, new, old) for new, old in zip(normalised, partners, strict=True)]
    values = [
        where(turned, value * cosine + partner * where(second != 0, sine, -sine), value)
        for value, partner, (turned, second, cosine, sine) in zip(to_floats(dtype, words), partners, turns, strict=True)
    ]
    return to_words(dtype, values)


@cute.jit
def transformed_vector(dtype: str, transform: Transform, head: Head, position: Int64, channel: Int32) -> list[Int32]:
    """Each of the two steps rounds to `dtype`. With neither, the bits are untouched."""
    words = load_vector(head.address + to_u64(channel) * 2)
    if head.weight != 0:
        words = _normalise(dtype, head, to_floats(dtype, words), to_floats(dtype, load_vector(head.weight + to_u64(channel) * 2)))
    if head.rotated & in_range(channel - transform.offset, 2 * transform.half):
        words = _rotate(dtype, transform, head, position, channel, words)
    return words
