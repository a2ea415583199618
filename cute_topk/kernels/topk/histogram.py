"""Counting scores into bins, and adding the counts up from the top.

Bins are numbered by *depth*: bin 0 takes the highest scores. They are all zero between one use and the next.
"""

from typing import Any, NamedTuple

from cutlass import Float32, Int32

from ..primitives.arithmetic import INT_MAX, bfind, clamp_plainly, fabs, fma_rm, fmax, mad_lo, minimum, where
from ..primitives.asm import as_bits, as_float
from ..primitives.memory import load, load_if, load_words, red_shared, store
from ..primitives.threads import lane, redux, sync_block, thread, warp, warp_scan
from .block import Block
from .config import TEAM_BINS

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
    deepest: int

    @staticmethod
    def spanning(low: Float32, high: Float32, deepest: int) -> "Scale":
        """The narrowest that put `low` in the deepest bin, and `high` below the first."""
        least = fmax(fabs(low) * _FINEST, 1 / _HUGE)
        width = fmax((high - low) * (1 / (deepest - 2)), least)
        return Scale._from(low, (as_bits(width) + (_EXPONENT - 1)) & 0x7F800000, deepest)

    @staticmethod
    def _from(low: Float32, width_bits: Int32, deepest: int) -> "Scale":
        inverse = as_float(0x7F000000 - width_bits)
        origin = _INTEGER_ORIGIN_BITS - deepest - (as_bits(fma_rm(low, inverse, _INTEGER_ORIGIN)) - _INTEGER_ORIGIN_BITS)
        return Scale(as_float(width_bits), inverse, as_float(origin), deepest)

    @staticmethod
    def zoomed(low: Float32, width: Float32, bins: Int32) -> "Scale":
        """Spread so many bins of another scale over at least half of TEAM_BINS, and keep the last of those free."""
        finer = TEAM_BINS.bit_length() - 2 - bfind(bins)
        return Scale._from(low, as_bits(width) - finer * _EXPONENT, TEAM_BINS - 2)

    def address(self, table: Int32, score: Float32) -> Int32:
        """Of the score's bin in a table of words. NaN goes to bin 0."""
        bits = as_bits(fma_rm(score, self.inverse, self.origin))
        bits = clamp_plainly(bits, _INTEGER_ORIGIN_BITS - self.deepest, _INTEGER_ORIGIN_BITS)
        return mad_lo(bits, -4, table + (4 * _INTEGER_ORIGIN_BITS & 0xFFFFFFFF))

    def lower_edge(self, depth: Int32) -> Float32:
        """Takes no account of the open ends."""
        return (as_float(_INTEGER_ORIGIN_BITS - depth) - self.origin) * self.width


def clear_bins(block: Block) -> None:
    store(block.at.bins + thread() * 4, 0)


def count(block: Block, address: Int32, valid: Any = True, weight: int = 1) -> None:
    """What is not valid goes to a spare bin: a predicated atomic would become a branch."""
    red_shared(address if valid is True else where(valid, address, block.at.bins + block.threads * 4), Int32(weight))


def spread(block: Block, least: Float32, greatest: Float32, warps: int) -> tuple[Float32, Float32]:
    """The least and the greatest ordinary score of the first warps' threads. Includes a barrier."""

    def mirrored(bits: Int32) -> Int32:
        return bits ^ ((bits >> 31) & INT_MAX)

    low, high = (
        where(fabs(score) < _HUGE, mirrored(as_bits(score)), missing) for score, missing in ((least, _HUGE_BITS), (greatest, ~_HUGE_BITS))
    )
    store(block.at.spreads + warp() * 8, redux(low, "min.s32"), redux(high, "max.s32"), when=lane() == 0)
    sync_block()
    low, high = load_words(block.at.spreads + minimum(lane(), warps - 1) * 8, 2)
    return as_float(mirrored(redux(low, "min.s32"))), as_float(mirrored(redux(high, "max.s32")))


def running_total(block: Block, value: Int32) -> Int32:
    """The sum over this thread and those before it. Includes a barrier, and needs another before its next use."""
    through = warp_scan(value)
    store(block.at.sums + warp() * 4, through, when=lane() == 31)
    sync_block()
    return through + redux(load_if(lane() < warp(), block.at.sums + lane() * 4, 0), "add.s32")


def accumulate(block: Block) -> tuple[Int32, Int32]:
    """Wait for the block's counts, and clear them. Returns the counts before and through this thread's bin. Includes two barriers."""
    sync_block()
    own = load(block.at.bins + thread() * 4)
    clear_bins(block)
    through = running_total(block, own)
    return through - own, through
