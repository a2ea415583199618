"""From a threshold to the winners' positions, in shared memory and in no order."""

from functools import partial
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, const_expr, cute

from ..primitives.arithmetic import clamp, count_bits, join_words, pick, smaller
from ..primitives.memory import fetch_add, load_words, store
from ..primitives.threads import from_lane, from_partner, lane, running_sum, sync_block, thread
from .arguments import Event
from .block import Block
from .config import FINALISTS
from .scores import NAN_KEY, key_in, position_in, standing_of
from .team import FINALISTS_BARRIER, Team
from .threshold import Threshold, narrow


class Share(NamedTuple):
    """The slots of the row's output that this block has the positions for."""

    first: Int32
    count: Int32


@cute.jit
def place(block: Block, team: Team, candidates: Any, threshold: Threshold) -> Share:
    if (threshold.members > FINALISTS) & ~_any_will_do(block, threshold):
        block.note(Event.NARROWED)
        threshold = narrow(block, team, candidates, threshold, FINALISTS, block.config.order is None)
    block.mark("threshold")

    unranked = _any_will_do(block, threshold)
    members_kept = clamp(threshold.wanted - threshold.earlier_members, 0, threshold.own_members)
    candidates.each_batch(partial(_sort_out, block, team, threshold, unranked, members_kept))
    sync_block()
    block.mark("placed")

    first = threshold.earlier_winners + pick(unranked, smaller(threshold.earlier_members, threshold.wanted), 0)
    if ~unranked:
        members_kept = Int32(0)
        if Boolean(team.rank == team.leader):
            members_kept = threshold.wanted
            _rank_finalists(block, team, threshold)
    block.mark("ranked")
    return Share(first, threshold.own_winners + members_kept)


def _any_will_do(block: Block, threshold: Threshold) -> Boolean:
    """Whether it makes no difference which members are taken."""
    all_win = threshold.members == threshold.wanted
    return all_win if block.config.order else all_win | threshold.is_tied(block.config.dtype)


@cute.jit
def _sort_out(block: Block, team: Team, threshold: Threshold, unranked: Boolean, members_kept: Int32, batch: Any) -> None:
    """Scores above the range's keys are placed in bulk. The few within them are looked at one by one."""
    top_key = key_in(threshold.high)
    winners, reaching = batch.above(top_key, key_in(threshold.low) - 1)
    winners = pick(top_key >= NAN_KEY, 0, winners)
    close = reaching ^ winners

    own = count_bits(winners)
    through = running_sum(own)
    # The address differs by lane so that ptxas does not wrap the atomic in a second scan.
    warp_first = fetch_add(block.winners_placed + (lane() - 31) * 4, through, when=lane() == 31)

    while close != 0:  # first, because a finalist has far to go
        close, handle = batch.take(close)
        position = batch.position(handle)
        standing = standing_of(batch.score(handle), position)
        if standing >= threshold.low:
            won = standing > threshold.high
            index = fetch_add(pick(won, block.winners_placed, block.members_placed), 1)
            if won | unranked:
                store(block.winners + pick(won, index, threshold.own_winners + index) * 4, position, when=won | (index < members_kept))
            else:
                _enter_finalist(block, team, threshold.earlier_members + index, standing)

    slot = block.winners + (from_lane(warp_first, 31) + through - own) * 4
    while winners != 0:
        winners, handle = batch.take(winners)
        store(slot, batch.position(handle))
        slot += 4


@cute.jit
def _enter_finalist(block: Block, team: Team, index: Int32, standing: Int64) -> None:
    target, low, high = block.at.finalists + index * 8, Int32(standing), Int32(standing >> 32)
    if const_expr(team.possible):
        if team.size > 1:
            team.give_leader(target, FINALISTS_BARRIER, low, high)
        else:
            store(target, low, high)
    else:
        store(target, low, high)


@cute.jit
def _rank_finalists(block: Block, team: Team, threshold: Threshold) -> None:
    """Four threads count the finalists that stand above one. Ends with a barrier."""
    if const_expr(team.possible):
        if team.size > 1:
            team.await_gifts(FINALISTS_BARRIER, threshold.members * 8)
    for first in range((thread() & -32) >> 2, threshold.members, block.threads // 4, unroll=1):
        index = first + (lane() >> 2)
        mine, rank = _finalist(block, smaller(index, threshold.members - 1)), Int32(0)
        for rivals in range(thread() & 3, threshold.members + (thread() & 3), 16, unroll=1):
            rank += _standing_above(block, mine, rivals, threshold.members)
        rank += from_partner(rank, 1)
        rank += from_partner(rank, 2)
        wins = (index < threshold.members) & (rank < threshold.wanted) & ((thread() & 3) == 0)
        store(block.winners + (threshold.own_winners + rank) * 4, position_in(mine), when=wins)
    sync_block()


def _finalist(block: Block, index: Int32) -> Int64:
    return join_words(*load_words(block.at.finalists + index * 8, 2))


def _standing_above(block: Block, mine: Int64, first: Int32, count: Int32) -> Int32:
    rivals = [first + step for step in range(0, 16, 4)]
    return sum(pick((rival < count) & (_finalist(block, rival) > mine), 1, 0) for rival in rivals)
