"""The sure way to find where the winners end, for any input: split the range of standings that holds the last one by its bits."""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint64, cute

from ..primitives.arithmetic import bfind_wide, maximum, where
from .block import Block
from .config import TEAM_BINS
from .histogram import count
from .scores import INFINITY_KEY, NAN_KEY, highest_standing, key_in, key_of, lowest_standing, standing_of
from .team import UNCOUNTED, Split, Team
from .threshold import Bin

_HIGHEST = (1 << 63) - 1


class Range(NamedTuple):
    """Of standings, both ends included."""

    low: Int64
    high: Int64
    split: Split

    @staticmethod
    def everything(wanted: Int32) -> "Range":
        return Range(lowest_standing(-INFINITY_KEY), highest_standing(NAN_KEY), Split.uncounted(wanted))

    @staticmethod
    def of(found: Bin) -> "Range":
        top = where(found.upper == found.upper, key_of(found.upper) - 1, NAN_KEY)
        return Range(lowest_standing(key_of(found.lower)), highest_standing(top), found.split)

    def holds(self, standing: Int64) -> Boolean:
        return (standing >= self.low) & (standing <= self.high)

    def is_tied(self) -> Boolean:
        return (key_in(self.low) == key_in(self.high)) & (self.split.members != UNCOUNTED)


@cute.jit
def narrow(block: Block, team: Team, candidates: Any, span: Range, few: Any, any_tie: bool = False) -> Range:
    """Shrink the range until it has `few` members or they all win; with `any_tie`, also until they all have one score."""
    going = Boolean(True)
    while going:
        span = _tightened(team, candidates, span)
        going = ~(Boolean(any_tie) & span.is_tied())
        if going:
            span = _divided(block, team, candidates, span)
            going = span.split.members > maximum(span.split.wanted, few)
    return span


def _tightened(team: Team, candidates: Any, span: Range) -> Range:
    """To the least and the greatest standing that it really holds."""

    def visit(ends: tuple[Int64, Int64], score: Float32, position: Int32) -> tuple[Int64, Int64]:
        standing = standing_of(score, position)
        member = span.holds(standing)
        return where(member & (standing < ends[0]), standing, ends[0]), where(member & (standing > ends[1]), standing, ends[1])

    low, high = team.extremes(*candidates.fold(visit, (Int64(_HIGHEST), Int64(-_HIGHEST))))
    return Range(low, high, span.split)


def _divided(block: Block, team: Team, candidates: Any, span: Range) -> Range:
    """Count the members into bins of 2**shift standings from the top of the range, and keep the bin of the last winner."""
    shift = Int64(maximum(bfind_wide(span.high - span.low) + 1 - (TEAM_BINS.bit_length() - 1), 0))

    def visit(state: Int32, score: Float32, position: Int32) -> Int32:
        standing = standing_of(score, position)
        count(block, block.at.bins + 4 * Int32(Uint64(span.high - standing) >> Uint64(shift)), span.holds(standing))
        return state

    candidates.fold(visit, Int32(0))
    depth, split = team.tally(span.split)
    high, extent = span.high - (Int64(depth) << shift), (Int64(1) << shift) - 1
    return Range(where(Uint64(high - span.low) > Uint64(extent), high - extent, span.low), high, split)
