"""The usual way to find where the winners end: one histogram, whose last winning bin holds a few dozen candidates."""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, const_expr, cute

from ..primitives.arithmetic import pick
from ..primitives.asm import rarely
from .block import Block
from .config import FINALISTS
from .histogram import Scale, count
from .scores import INFINITY_KEY, is_one_value, key_of, score_of
from .team import Split, Team

_NAN = float("nan")
_MOST_MEMBERS = 0x7FFF  # `placement` numbers them in half a word


class Bin(NamedTuple):
    """The scores from `lower` up to, but not including, `upper`. An `upper` of NaN is no limit at all."""

    lower: Float32
    upper: Float32
    split: Split
    tied: Boolean  # its members are known to have one score
    counted: Boolean  # false if the edges or the counts say nothing but whether there were enough candidates

    @staticmethod
    def unknown() -> "Bin":
        return Bin(Float32(0), Float32(0), Split.uncounted(Int32(0)), Boolean(False), Boolean(False))

    def settles(self, block: Block) -> Boolean:
        """Whether the winners can be placed without another histogram."""
        few = self.split.members <= pick(any_will_do(block, self.split, self.tied), _MOST_MEMBERS, FINALISTS)
        return self.counted & (self.split.members >= self.split.wanted) & few


def any_will_do(block: Block, split: Split, tied: Boolean) -> Boolean:
    """Whether it makes no difference which members are taken."""
    all_win = split.members == split.wanted
    return all_win if block.config.order else all_win | tied


@cute.jit
def last_winning_bin(block: Block, team: Team, candidates: Any, scale: Scale, floor: Float32 | None = None) -> Bin:
    """No candidate is below the `floor`. Those that equal it, of which a plateau has many, get the bin past the deepest to themselves."""
    _count(block, candidates, scale, floor)
    depth, split = team.tally(Split.uncounted(block.k))
    lower = scale.lower_edge(depth)
    upper = pick(depth > 0, lower + scale.width, _NAN)
    tied, counted = is_one_value(block.config.dtype, lower, scale.width) & (depth > 0), Boolean(True)
    if const_expr(floor is None):
        counted = depth < scale.deepest  # that bin also counts what lies outside a row
    elif rarely(~(lower > floor) | (depth >= scale.deepest)):
        at_floor, past_floor = depth > scale.deepest, score_of(key_of(floor) + 1)
        lower, upper = pick(at_floor, floor, past_floor), pick(at_floor, past_floor, upper)
        tied, counted = at_floor | tied & (depth < scale.deepest), key_of(floor) < INFINITY_KEY
    return Bin(lower, upper, split, tied, counted)


def _count(block: Block, candidates: Any, scale: Scale, floor: Float32 | None) -> None:
    def visit(batch: Any) -> None:
        for score, valid in zip(batch.scores, batch.valid, strict=True):
            address = scale.address(block, score)
            count(block, address if floor is None else pick(score <= floor, block.at.bins + (scale.deepest + 1) * 4, address), valid)

    candidates.each_batch(visit)
