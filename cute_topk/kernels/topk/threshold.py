"""Finding where the best candidates end: a range of standings that holds the last winner and few others.

The first round counts into bins of equal width, which usually leaves a few dozen. Later rounds split the range of what is left
by its bits, and so end for any input.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, Uint64, cute

from ..primitives.arithmetic import larger, pick, smaller, top_bit, top_bit_wide
from .block import Block
from .histogram import Scale, count
from .scores import NAN_KEY, highest_standing, is_one_value, key_in, key_of, lowest_standing, standing_of
from .team import Tally, Team

_HIGHEST = (1 << 63) - 1


class Threshold(NamedTuple):
    """Every candidate above the range wins, and so do the best `wanted` of its members."""

    low: Int64
    high: Int64
    wanted: Int32
    members: Int32  # in the whole team; fewer than `wanted` if there were too few candidates
    earlier_winners: Int32  # above the range, in the blocks of lower rank
    earlier_members: Int32
    own_winners: Int32
    own_members: Int32

    @staticmethod
    def everything(wanted: Int32) -> "Threshold":
        return Threshold(Int64(-_HIGHEST), highest_standing(NAN_KEY), wanted, Int32(1 << 30), *[Int32(0)] * 4)

    def after(self, tally: Tally, low: Int64, high: Int64) -> "Threshold":
        earlier, own = self.earlier_winners + tally.earlier_above, self.own_winners + tally.own_above
        return Threshold(low, high, self.wanted - tally.above, tally.inside, earlier, tally.earlier_inside, own, tally.own_inside)

    def holds(self, standing: Int64) -> Boolean:
        return (standing >= self.low) & (standing <= self.high)

    def is_tied(self, dtype: str) -> Boolean:
        """Whether all members are known to have one score."""
        return is_one_value(dtype, key_in(self.low), key_in(self.high))


def first_round(block: Block, team: Team, candidates: Any, scale: Scale, floor: Float32 | None = None) -> Threshold:
    """No candidate is below the `floor`. Those that equal it, of which a plateau has many, get the bin past the deepest to themselves."""

    def visit(state: Int32, score: Float32, position: Int32, valid: Boolean) -> Int32:
        depth = scale.depth(score)
        count(block, depth if floor is None else pick(score <= floor, scale.deepest + 1, depth), valid)
        return state

    candidates.fold(visit, Int32(0))
    tally = team.tally(block.k)
    low, high = scale.keys(tally.depth)
    if floor is not None:
        key, at_floor = key_of(floor), tally.depth > scale.deepest
        low, high = pick(at_floor, key, larger(low, smaller(key + 1, NAN_KEY))), pick(at_floor, key, high)
    return Threshold.everything(block.k).after(tally, lowest_standing(low), highest_standing(high))


@cute.jit
def narrow(block: Block, team: Team, candidates: Any, threshold: Threshold, few: int, any_tie: bool = False) -> Threshold:
    """Shrink the range until it has `few` members or they all win; with `any_tie`, also until they all have one score."""
    going = Boolean(True)
    while going:
        low, high = survey(team, candidates, threshold)
        threshold = threshold._replace(low=low, high=high)
        going = Boolean(not any_tie) | (key_in(low) != key_in(high))
        if going:
            threshold = _split(block, team, candidates, threshold)
            going = threshold.members > larger(threshold.wanted, few)
    return threshold


def survey(team: Team, candidates: Any, threshold: Threshold) -> tuple[Int64, Int64]:
    """The least and the greatest standing that the range really holds."""

    def visit(state: tuple[Int64, Int64], score: Float32, position: Int32, valid: Boolean) -> tuple[Int64, Int64]:
        standing = standing_of(score, position)
        member = valid & threshold.holds(standing)
        return pick(member & (standing < state[0]), standing, state[0]), pick(member & (standing > state[1]), standing, state[1])

    return team.extremes(*candidates.fold(visit, (Int64(_HIGHEST), Int64(-_HIGHEST))))


def _split(block: Block, team: Team, candidates: Any, threshold: Threshold) -> Threshold:
    """Count the members into bins of 2**shift standings from the top of the range, and keep the bin of the last winner."""
    shift = Int64(larger(top_bit_wide(threshold.high - threshold.low) + 1 - top_bit(Int32(team.bins)), 0))

    def visit(state: Int32, score: Float32, position: Int32, valid: Boolean) -> Int32:
        standing = standing_of(score, position)
        count(block, Int32(Uint64(threshold.high - standing) >> Uint64(shift)), valid & threshold.holds(standing))
        return state

    candidates.fold(visit, Int32(0))
    tally = team.tally(threshold.wanted)
    high, extent = threshold.high - (Int64(tally.depth) << shift), (Int64(1) << shift) - 1
    return threshold.after(tally, pick(Uint64(high - threshold.low) > Uint64(extent), high - extent, threshold.low), high)
