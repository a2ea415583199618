"""From a threshold to the winners' positions, in shared memory and in no order.

A block's winners come first. Members of the last range follow them if any will do. Otherwise they are *finalists*, and go to the
team's leader, which ranks them and puts those that win after its own.
"""

from collections.abc import Callable
from functools import partial
from operator import add
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ..primitives.arithmetic import INT_MIN, clamp, join_words, minimum, popc, where
from ..primitives.memory import append_if, atomic_add, load, load_words, store
from ..primitives.threads import lane, reduce_lanes, shfl, sync_block, thread, warp_scan
from .block import Block
from .candidates import Survivors
from .config import FINALISTS, PLACES_AT
from .narrowing import Range
from .scores import standing_of
from .team import FINALISTS_BARRIER, Split, Team
from .threshold import Bin

_JUDGES = 8  # threads that count the rivals of one finalist, four each a turn


class Share(NamedTuple):
    """The slots of the row's output that this block has the positions for."""

    first: Int32
    count: Int32


def clear_finalists(block: Block) -> None:
    """To the lowest standing, so that ranking may read past the last."""
    store(block.at.finalists + thread() * 8, 0, INT_MIN, when=thread() < FINALISTS)


def place_by_bin(block: Block, team: Team, candidates: Any, found: Bin, unranked: Boolean) -> None:
    candidates.each_batch(partial(_place_batch, block, team, found, unranked))


@cute.jit
def _place_batch(block: Block, team: Team, found: Bin, unranked: Boolean, batch: Any) -> None:
    winners = where(found.upper == found.upper, batch.reaching(found.upper), 0)
    members = batch.reaching(found.lower) ^ winners
    # One scan numbers both. The address differs by lane so that ptxas does not wrap the atomic in a second one.
    own = popc(winners) + (popc(members) << 16)
    through = warp_scan(own)
    first = shfl(atomic_add(block.placed + (lane() - 31) * 4, through, when=lane() == 31), 31) + through - own
    index = (first >> 16) & 0xFFFF
    while members != 0:  # first, because a finalist has far to go
        members, score, position = batch.take(members)
        _place_member(block, team, found.split, unranked, index, standing_of(score, position))
        index += 1
    _append_winners(block.winners + (first & 0xFFFF) * 4, batch, winners)


def _append_winners(slot: Int32, batch: Any, winners: Int32) -> None:
    for position, bit in zip(batch.positions, batch.bits, strict=True):
        slot = append_if(winners, bit, slot, position)


@cute.jit
def enter_sorted_finalists(block: Block, team: Team, survivors: Survivors, split: Split, unranked: Boolean) -> None:
    """All that is left to do for survivors that are sorted by bin."""
    if ~unranked & (thread() < split.own_members):
        index = load(block.winners + PLACES_AT + (split.own_winners + thread()) * 2, element="u16")
        _place_member(block, team, split, Boolean(False), thread(), standing_of(*survivors.entry(index)))


def place_by_range(block: Block, team: Team, candidates: Any, span: Range, unranked: Boolean) -> None:
    candidates.fold(partial(_place_one, block, team, span, unranked), Int32(0))


@cute.jit
def _place_one(block: Block, team: Team, span: Range, unranked: Boolean, state: Int32, score: Float32, position: Int32) -> Int32:
    standing = standing_of(score, position)
    if standing > span.high:
        store(block.winners + atomic_add(block.placed, 1) * 4, position)
    elif standing >= span.low:
        _place_member(block, team, span.split, unranked, atomic_add(block.members_placed, 1), standing)
    return state


@cute.jit
def _place_member(block: Block, team: Team, split: Split, unranked: Boolean, index: Int32, standing: Int64) -> None:
    place, words = split.earlier_members + index, (Int32(standing), Int32(standing >> 32))
    store(block.winners + (split.own_winners + index) * 4, ~words[0], when=unranked & (place < split.wanted))
    store(block.at.finalists + place * 8, *words, when=~unranked & ~team.together)
    if const_expr(team.possible):
        team.give_leader(block.at.finalists + place * 8, FINALISTS_BARRIER, *words, when=~unranked & team.together)


@cute.jit
def settle(block: Block, team: Team, split: Split, unranked: Boolean, meanwhile: Callable[[], None]) -> Share:
    """Rank the finalists, if there are any. It must follow a barrier. A leader calls `meanwhile` before it waits for them."""
    first, kept = split.earlier_winners, Int32(0)
    if unranked:
        first += minimum(split.earlier_members, split.wanted)
        kept = clamp(split.wanted - split.earlier_members, 0, split.own_members)
    elif Boolean(team.rank == team.leader):
        kept = split.wanted
        _rank_finalists(block, team, split, meanwhile)
    block.mark("ranked")
    return Share(first, split.own_winners + kept)


@cute.jit
def _rank_finalists(block: Block, team: Team, split: Split, meanwhile: Callable[[], None]) -> None:
    if team.together:
        meanwhile()
        team.await_gifts(FINALISTS_BARRIER, split.members * 8)
    judge = thread() & _JUDGES - 1
    for first in cutlass.range((thread() & -32) // _JUDGES, split.members, block.threads // _JUDGES, unroll=1):
        low, high = load_words(block.at.finalists + (first + lane() // _JUDGES) * 8, 2)
        rank = Int32(0)
        for rivals in cutlass.range(block.at.finalists, block.at.finalists + split.members * 8, 32 * _JUDGES, unroll=1):
            rank += _standing_above(join_words(low, high), rivals + judge * 16)
        rank = reduce_lanes(rank, add, _JUDGES)
        store(block.winners + (split.own_winners + rank) * 4, ~low, when=(rank < split.wanted) & (judge == 0))
    sync_block()


def _standing_above(mine: Int64, rivals: Int32) -> Int32:
    words = load_words(rivals, 4) + load_words(rivals + 16 * _JUDGES, 4)
    return sum(where(join_words(low, high) > mine, 1, 0) for low, high in zip(words[::2], words[1::2], strict=True))
