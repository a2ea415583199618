"""Counting scores into bins, and finding the bin where the count from the top reaches a target.

Bins are numbered by *depth*: bin 0 takes the highest scores. They are all zero between one use and the next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32

from ..primitives.arithmetic import INT_MAX, INT_MIN, clamp, fmax, fmin, multiply_add_down, pick, reciprocal
from ..primitives.asm import as_bits, as_float
from ..primitives.memory import load_if, load_words, reduce_into, store
from ..primitives.threads import across_warp, lane, running_sum, sync_block, thread, warp
from .block import Block
from .scores import INFINITY_KEY, NAN_KEY, key_of

_INTEGER_ORIGIN = 1.5 * 2**23  # float32 steps by one on either side of it, so its bits count the integers
_INTEGER_ORIGIN_BITS = 0x4B400000
_HUGE = 2.0**100  # scores beyond this are masks or accidents, and must not stretch the bins
_FINEST = 2.0**-21  # of a bin's width to its edges: any finer, and bin numbers would leave the integers that float32 holds


class Scale(NamedTuple):
    """Bins of equal width. That is a power of two and divides every edge, so a score's bin and a bin's edges are both exact.

    Bins 0 and `deepest` are open-ended.
    """

    width: Float32
    inverse: Float32
    origin: Float32  # plus a score's quotient, gives a number whose bits are _INTEGER_ORIGIN_BITS less the score's depth
    deepest: Int32

    @staticmethod
    def spanning(low: Float32, high: Float32, deepest: Any) -> "Scale":
        """The narrowest bins that put `low` in the deepest and `high` below the first."""
        low, high = (fmin(fmax(edge, -_HUGE), _HUGE) for edge in (low, high))
        least = fmax(fmax(low, -low) * _FINEST, 1 / _HUGE)
        exponent = (as_bits(fmax((high - low) * reciprocal(Float32(deepest - 2)), least)) + 0x7FFFFF) & 0x7F800000
        inverse = as_float(0x7F000000 - exponent)
        quotient = multiply_add_down(low, inverse, _INTEGER_ORIGIN) - _INTEGER_ORIGIN
        return Scale(as_float(exponent), inverse, _INTEGER_ORIGIN - quotient - Float32(deepest), Int32(deepest))

    def depth(self, score: Float32) -> Int32:
        """NaN goes to bin 0."""
        bits = as_bits(multiply_add_down(score, self.inverse, self.origin))
        return _INTEGER_ORIGIN_BITS - clamp(bits, _INTEGER_ORIGIN_BITS - self.deepest, _INTEGER_ORIGIN_BITS)

    def lower_edge(self, depth: Int32) -> Float32:
        """Takes no account of the open ends."""
        return (_INTEGER_ORIGIN - self.origin - Float32(depth)) * self.width

    def keys(self, depth: Int32) -> tuple[Int32, Int32]:
        """The least and the greatest key of a bin."""
        edge = self.lower_edge(depth)
        return pick(depth >= self.deepest, -INFINITY_KEY, key_of(edge)), pick(depth == 0, NAN_KEY, key_of(edge + self.width) - 1)


class Crossing(NamedTuple):
    """The bin in which a count reaches its target; the last bin if it never does."""

    depth: Int32
    above: Int32  # counted in the bins before it
    inside: Int32


def clear_bins(block: Block) -> None:
    store(block.at.bins + thread() * 8, 0, 0)


def count(block: Block, depth: Int32, valid: Any = True, weight: int = 1) -> None:
    """What is not valid goes to a spare bin: a predicated atomic would become a branch."""
    address = block.at.bins + depth * 4
    reduce_into(address if valid is True else pick(valid, address, block.at.bins + block.config.bins * 4), Int32(weight))


def spread(block: Block, least: Float32, greatest: Float32, valid: Any = True) -> list[Float32]:
    """The least and the greatest of the threads' ordinary scores. Includes a barrier."""

    def mirrored(bits: Int32) -> Int32:
        return bits ^ ((bits >> 31) & INT_MAX)

    low, high = (
        pick(valid & (fmax(score, -score) < _HUGE), mirrored(as_bits(score)), missing)
        for score, missing in ((least, INT_MAX), (greatest, INT_MIN))
    )
    store(block.at.spreads + warp() * 8, across_warp(low, "min.s32"), across_warp(high, "max.s32"), when=lane() == 0)
    sync_block()
    low, high = load_words(block.at.spreads + (thread() & block.config.warps - 1) * 8, 2)
    return [as_float(mirrored(across_warp(low, "min.s32"))), as_float(mirrored(across_warp(high, "max.s32")))]


def sum_before(block: Block, value: Int32) -> Int32:
    """The sum over the block's earlier threads. Includes a barrier, and needs another before its next use."""
    through = running_sum(value)
    store(block.at.sums + warp() * 4, through, when=lane() == 31)
    sync_block()
    return through - value + across_warp(load_if(lane() < warp(), block.at.sums + lane() * 4, 0), "add.s32")


def cross(block: Block, *targets: Callable[[Int32], Boolean]) -> list[Crossing]:
    """Wait for the block's counts, add them up from the top until each test holds, and clear the bins."""
    sync_block()
    first, second = load_words(block.at.bins + thread() * 8, 2)
    clear_bins(block)
    before = sum_before(block, first + second)
    for i, reached in enumerate(targets):
        here = ~reached(before) & (reached(before + first + second) | (thread() == block.threads - 1))
        early = reached(before + first)
        found = 2 * thread() + pick(early, 0, 1), pick(early, before, before + first), pick(early, first, second)
        store(block.at.found + 16 * i, *found, 0, when=here)
    sync_block()
    return [Crossing(*load_words(block.at.found + 16 * i, 4)[:3]) for i in range(len(targets))]
