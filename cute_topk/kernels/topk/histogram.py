"""Counting scores into bins, and adding the counts up from the top.

Bins are numbered by *depth*: bin 0 takes the highest scores. Each thread has one, and all are zero between one use and the next.
"""

from typing import Any, NamedTuple

from cutlass import Float32, Int32

from ..primitives.arithmetic import INT_MAX, fmax, multiply_add_down, pick, reciprocal, top_bit
from ..primitives.asm import as_bits, as_float, compute
from ..primitives.memory import load, load_if, load_words, reduce_into, store
from ..primitives.threads import across_warp, lane, running_sum, sync_block, thread, warp
from .block import Block

_INTEGER_ORIGIN = 1.5 * 2**23  # float32 steps by one on either side of it, so its bits count the integers
_INTEGER_ORIGIN_BITS = 0x4B400000
_HUGE, _HUGE_BITS = 2.0**100, 0x71800000  # scores beyond this are masks or accidents, and must not stretch the bins
_FINEST = 2.0**-11  # of a bin's width to its edges; after `zoomed` the edges must still be small multiples of the width
_EXPONENT = 1 << 23


class Scale(NamedTuple):
    """Bins of equal width. That is a power of two and divides every edge, so a score's bin and a bin's edges are both exact.

    Bins 0 and `deepest` are open-ended.
    """

    width: Float32
    inverse: Float32
    origin: Float32  # plus a score's quotient, gives a number whose bits are _INTEGER_ORIGIN_BITS less the score's depth
    deepest: Any

    @staticmethod
    def spanning(low: Float32, high: Float32, deepest: Any) -> "Scale":
        """The narrowest that put `low` in the deepest bin, and `high` below the first."""
        least = fmax(fmax(low, -low) * _FINEST, 1 / _HUGE)
        width = fmax((high - low) * (1 / (deepest - 2) if isinstance(deepest, int) else reciprocal(Float32(deepest - 2))), least)
        return Scale._from(low, (as_bits(width) + (_EXPONENT - 1)) & 0x7F800000, deepest)

    @staticmethod
    def _from(low: Float32, width_bits: Int32, deepest: Any) -> "Scale":
        inverse = as_float(0x7F000000 - width_bits)
        origin = _INTEGER_ORIGIN_BITS - deepest - (as_bits(multiply_add_down(low, inverse, _INTEGER_ORIGIN)) - _INTEGER_ORIGIN_BITS)
        return Scale(as_float(width_bits), inverse, as_float(origin), deepest)

    def zoomed(self, first: Int32, last: Int32, bins: Any) -> "Scale":
        """Spread these bins over at least half of so many new ones, and keep the last of those free."""
        finer = top_bit(Int32(bins)) - 1 - top_bit(last - first + 1)
        return Scale._from(self.lower_edge(last), as_bits(self.width) - finer * _EXPONENT, bins - 2)

    def address(self, block: Block, score: Float32) -> Int32:
        """Of the score's bin. NaN goes to bin 0."""
        bits = as_bits(multiply_add_down(score, self.inverse, self.origin))
        # As PTX, because LLVM would rewrite the clamp and the subtraction into more instructions.
        bits = compute("max.s32 $0, $1, $2; min.s32 $0, $0, $3;", bits, Int32(_INTEGER_ORIGIN_BITS - self.deepest), _INTEGER_ORIGIN_BITS)
        return compute("mad.lo.s32 $0, $1, -4, $2;", bits, block.at.bins + (4 * _INTEGER_ORIGIN_BITS & 0xFFFFFFFF))

    def lower_edge(self, depth: Int32) -> Float32:
        """Takes no account of the open ends."""
        return (as_float(_INTEGER_ORIGIN_BITS - depth) - self.origin) * self.width


def clear_bins(block: Block) -> None:
    store(block.at.bins + thread() * 4, 0)


def count(block: Block, address: Int32, valid: Any = True, weight: int = 1) -> None:
    """What is not valid goes to a spare bin: a predicated atomic would become a branch."""
    reduce_into(address if valid is True else pick(valid, address, block.at.bins + block.threads * 4), Int32(weight))


def spread(block: Block, least: Float32, greatest: Float32) -> list[Float32]:
    """The least and the greatest of the threads' ordinary scores. Includes a barrier."""

    def mirrored(bits: Int32) -> Int32:
        return bits ^ ((bits >> 31) & INT_MAX)

    low, high = (
        pick(compute("abs.f32 $0, $1;", score, kind=Float32) < _HUGE, mirrored(as_bits(score)), missing)
        for score, missing in ((least, _HUGE_BITS), (greatest, ~_HUGE_BITS))
    )
    store(block.at.spreads + warp() * 8, across_warp(low, "min.s32"), across_warp(high, "max.s32"), when=lane() == 0)
    sync_block()
    low, high = load_words(block.at.spreads + (thread() & block.config.warps - 1) * 8, 2)
    return [as_float(mirrored(across_warp(low, "min.s32"))), as_float(mirrored(across_warp(high, "max.s32")))]


def running_total(block: Block, value: Int32) -> Int32:
    """The sum over this thread and those before it. Includes a barrier, and needs another before its next use."""
    through = running_sum(value)
    store(block.at.sums + warp() * 4, through, when=lane() == 31)
    sync_block()
    return through + across_warp(load_if(lane() < warp(), block.at.sums + lane() * 4, 0), "add.s32")


def accumulate(block: Block) -> Int32:
    """Wait for the block's counts, and clear them. Returns the count through this thread's bin.

    The number of threads whose count falls short of a target is then the depth at which it is reached.
    """
    sync_block()
    own = load(block.at.bins + thread() * 4)
    clear_bins(block)
    return running_total(block, own)
