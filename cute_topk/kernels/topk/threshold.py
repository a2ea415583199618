"""The usual way to find where the winners end: one histogram, whose last winning bin holds a few dozen candidates."""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32

from ..primitives.arithmetic import in_range, where
from ..primitives.memory import atomic_add, load_words, store, store_narrow
from ..primitives.threads import lane, sync_block, thread
from .block import Block
from .candidates import ResidentRow, StreamedRow, Survivors
from .config import FINALISTS, PLACES_AT, TEAM_BINS
from .histogram import Scale, accumulate, count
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
        few = self.split.members <= where(any_will_do(block, self.split, self.tied), _MOST_MEMBERS, FINALISTS)
        return self.counted & (self.split.members >= self.split.wanted) & few


def any_will_do(block: Block, split: Split, tied: Boolean) -> Boolean:
    """Whether it makes no difference which members are taken."""
    all_win = split.members == split.wanted
    return all_win if block.config.order else all_win | tied


def bin_at(block: Block, scale: Scale, depth: Int32, split: Split) -> Bin:
    """The deepest bin is open-ended, and of a row it also counts what lies outside."""
    lower = scale.lower_edge(depth)
    tied = is_one_value(block.config.dtype, lower, scale.width) & in_range(depth - 1, scale.deepest - 1)
    return Bin(lower, where(depth > 0, lower + scale.width, _NAN), split, tied, depth < scale.deepest)


def in_resident_row(block: Block, row: ResidentRow, scale: Scale) -> Bin:
    """With a bin for each thread, since nothing has been filtered out."""
    _count_row(block, row, scale)
    before, through = accumulate(block)
    store(block.at.verdict, thread(), before, through - before, 0, when=(before < block.k) & (through >= block.k))
    sync_block()
    depth, above, inside, _ = load_words(block.at.verdict, 4)
    return bin_at(block, scale, depth, Split(block.k - above, inside, Int32(0), Int32(0), above, inside))


def in_streamed_row(block: Block, team: Team, row: StreamedRow, scale: Scale) -> Bin:
    _count_row(block, row, scale)
    return bin_at(block, scale, *team.tally(Split.uncounted(block.k)))


def _count_row(block: Block, row: Any, scale: Scale) -> None:
    def visit(batch: Any) -> None:
        for score in batch.scores:
            count(block, scale.address(block.at.bins, score))

    row.each_batch(visit)


def in_survivors(block: Block, team: Team, survivors: Survivors, scale: Scale, floor: Float32) -> tuple[Int32, Bin]:
    """Returns the bin's depth too; its edges are not exact until `with_floor`.

    While the team's counts travel, the block sorts its survivors by bin. Its winners are then the first, wherever the threshold
    falls. Scores equal to the floor, of which a plateau has many, have the bin past the deepest to themselves.
    """

    def cells(table: Int32, batch: Any) -> list[Int32]:
        at_floor = table + (scale.deepest + 1) * 4
        own = [where(score <= floor, at_floor, scale.address(table, score)) for score in batch.scores]
        return [where(valid, cell, table + (TEAM_BINS + lane()) * 4) for cell, valid in zip(own, batch.valid, strict=True)]

    def count_batch(batch: Any) -> None:
        for cell in cells(block.at.bins, batch):
            count(block, cell)

    def sort_batch(batch: Any) -> None:
        slots = [atomic_add(cell, 1) for cell in cells(block.at.windows, batch)]
        for slot, index, position, valid in zip(slots, batch.indices, batch.positions, batch.valid, strict=True):
            store(block.winners + slot * 4, position, when=valid & (slot < block.k))
            store_narrow(block.winners + PLACES_AT + slot * 2, index, 16, when=valid & (slot < block.k + FINALISTS))

    def sort(top_count: Int32) -> None:
        hopeless = top_count > block.k + FINALISTS  # the top bin alone is more than can settle the matter
        Survivors(block, where(hopeless, 0, survivors.count)).each_batch(sort_batch, idle_warps=1)

    survivors.each_batch(count_batch)
    depth, split = team.tally(Split.uncounted(block.k), sort)
    found = bin_at(block, scale, depth, split)
    return depth, found._replace(tied=found.tied | (depth > scale.deepest), counted=Boolean(True))


def with_floor(found: Bin, depth: Int32, scale: Scale, floor: Float32) -> Bin:
    """The exact edges of a bin of survivors."""
    at_floor, past_floor = depth > scale.deepest, score_of(key_of(floor) + 1)
    lower = where(at_floor, floor, where((found.lower > floor) & (depth < scale.deepest), found.lower, past_floor))
    return found._replace(lower=lower, upper=where(at_floor, past_floor, found.upper), counted=key_of(floor) < INFINITY_KEY)
