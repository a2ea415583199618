"""The blocks that select one row together: a whole cluster, or one block alone.

Survivors stay with the block that found them, since the cluster's network is slow. What travels is each block's histogram,
to every block, so that all find the same threshold and know where in the output their own winners go.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, const_expr, cute

from ..primitives.arithmetic import in_range, join_words, minimum, shift_right, where
from ..primitives.asm import Fixed
from ..primitives.cluster import (
    cluster_arrive,
    fence_mbarrier_init,
    mapa,
    mbarrier_arrive_expect_tx,
    mbarrier_init,
    mbarrier_wait,
    st_async,
)
from ..primitives.memory import load, load_if, load_words, load_words_if, store
from ..primitives.threads import (
    any_in_block,
    lane,
    redux,
    shfl,
    sync_block,
    sync_warp,
    thread,
    vote_any,
    warp,
    warp_scan,
)
from .assignment import Job
from .block import Block
from .config import INBOX_PITCH, LARGEST_CLUSTER, TEAM_BINS, TEAM_MESSAGE_BYTES
from .histogram import clear_bins

UNCOUNTED = 1 << 30
FINALISTS_BARRIER, WINNERS_BARRIER = 16, 24  # offsets, after those of the two inboxes


class Split(NamedTuple):
    """How a range of scores divides the candidates: all above it win, and so do the best `wanted` of its members."""

    wanted: Int32
    members: Int32  # in the whole team; fewer than `wanted` if there were too few candidates
    earlier_winners: Int32  # above the range, in the blocks of lower rank
    earlier_members: Int32
    own_winners: Int32
    own_members: Int32

    @staticmethod
    def uncounted(wanted: Int32) -> "Split":
        """By the range of all scores."""
        return Split(wanted, Int32(UNCOUNTED), *[Int32(0)] * 4)


def prepare_cluster(block: Block) -> None:
    """A block must `cluster_wait` before it first sends. Only the barriers need publishing: peers touch nothing else that is set here."""
    for barrier in range(4):
        mbarrier_init(block.at.barriers + 8 * barrier, 1, when=thread() == 0)
    fence_mbarrier_init()
    cluster_arrive()


def _nothing(top_count: Int32) -> None:
    pass


class Team(Fixed):
    """Without a job, or for a dealt one, it is this block alone."""

    def __init__(self, block: Block, job: Job | None = None, exchanges: Any = None) -> None:
        self.block, self.exchanges = block, exchanges
        self.possible = job is not None and block.config.teams
        self.size: Any = where(job.dealt, 1, job.parts) if job is not None and self.possible else 1
        self.rank: Any = where(job.dealt, 0, job.part) if job is not None and self.possible else 0
        self.together = Boolean(self.size > 1)
        self.leader = self.size - 1  # the last, so that what it alone places can follow its own winners

    @cute.jit
    def tally(self, split: Split, meanwhile: Callable[[Int32], None] = _nothing) -> tuple[Int32, Split]:
        """Once the members of a range are in TEAM_BINS bins: the depth of the bin that holds the last winner, and the split by that bin.

        Warp 0 is the judge. While it waits for the other blocks, the rest call `meanwhile` with this block's count in bin 0, and
        find its counts before each bin in `at.windows`.
        """
        sync_block()
        counts = load_words(self.block.at.bins + lane() * 16, 4)
        running = _running(counts)
        limit = 0xFFFF // self._packed  # beyond any k plus FINALISTS, so that saturating changes no decision
        sent = [where(in_range(total, limit), total, limit) for total in running[1:]]  # unsigned: the longest rows count to 2**31
        low, high = sent[0] + (sent[1] << 16), sent[2] + (sent[3] << 16)
        inbox, barrier, parity = self._post(low, high)
        if const_expr(meanwhile is not _nothing):
            store(self.block.at.windows + lane() * 16, *running[:4], when=warp() == 0)
            sync_block()
        if warp() == 0:
            self._judge(inbox, barrier, parity, split.wanted)
        else:
            meanwhile(shfl(running[1], 0))
        sync_block()
        clear_bins(self.block)
        depth, above, inside, _ = load_words(self.block.at.verdict, 4)
        earlier_above, earlier_inside, own_above, own_inside = load_words(self.block.at.verdict + 16, 4)
        earlier, own = split.earlier_winners + earlier_above, split.own_winners + own_above
        return depth, Split(split.wanted - above, inside, earlier, earlier_inside, own, own_inside)

    @property
    def _packed(self) -> int:
        """How many blocks' running counts can be added up in halves of words."""
        return 6 if self.block.config.capacity else 1

    @cute.jit
    def _judge(self, inbox: Int32, barrier: Int32, parity: Int32, wanted: Int32) -> None:
        self._await_post(barrier, parity)
        totals = self._add_up(inbox, range(4 if self.possible else 1))
        if self.together & (self.size > 4):
            totals = _added(totals, self._add_up(inbox, range(4, LARGEST_CLUSTER)))
        depth = minimum(redux(_how_many_below(totals, wanted), "add.s32"), TEAM_BINS - 1)

        cell = inbox + lane() * INBOX_PITCH + depth * 2
        above = load_if((lane() < self.size) & (depth > 0), cell - 2, 0, element="u16")
        inside = load_if(lane() < self.size, cell, 0, element="u16") - above
        team, earlier = [above, inside], [Int32(0), Int32(0)]
        if const_expr(self.possible):
            team, earlier = _sums(Boolean(True), above, inside), _sums(lane() < self.rank, above, inside)
        store(self.block.at.verdict, depth, *team, 0, when=lane() == self.rank)
        store(self.block.at.verdict + 16, *earlier, above, inside, when=lane() == self.rank)

    def _add_up(self, inbox: Int32, senders: range) -> list[Int32]:
        """Their running counts through this lane's four bins."""
        totals = [Int32(0)] * 4
        for first in range(0, len(senders), self._packed):
            messages = [
                load_words_if(s < self.size, inbox + s * INBOX_PITCH + lane() * 8, 2) for s in senders[first : first + self._packed]
            ]
            words = [sum(column) for column in zip(*messages, strict=True)]
            totals = _added(totals, [half for word in words for half in (word & 0xFFFF, shift_right(word, 16))])
        return totals

    def _post(self, *words: Int32) -> tuple[Int32, Int32, Int32]:
        """Give every block two words from each lane; warp w sends to block w. Returns the inbox, which has a row for each sender,
        and what `_await_post` needs.

        It must follow a block barrier. Then two inboxes are enough: no block can be two messages ahead of another's reading.
        """
        at = self.block.at
        store(at.message + lane() * 8, *words, when=(warp() == 0) & (self.size == 1))
        if not self.possible:
            return at.message, Int32(0), Int32(0)
        turn, together = self.exchanges[0], self.together
        self.exchanges[0] = turn + 1
        inbox, barrier = at.inboxes + (turn & 1) * (LARGEST_CLUSTER * INBOX_PITCH), at.barriers + (turn & 1) * 8
        for first in range(0, LARGEST_CLUSTER, self.block.config.warps):
            receiver = minimum(first + warp(), self.leader)
            target = mapa(inbox + self.rank * INBOX_PITCH + lane() * 8, receiver)
            st_async(target, mapa(barrier, receiver), *words, when=together & (first + warp() < self.size))
        mbarrier_arrive_expect_tx(barrier, self.size * TEAM_MESSAGE_BYTES, when=together & (thread() == 0))
        return where(together, inbox, at.message), barrier, (turn >> 1) & 1

    @cute.jit
    def _await_post(self, barrier: Int32, parity: Int32) -> None:
        if self.together:
            mbarrier_wait(barrier, parity, "cluster")
        sync_warp()

    def _exchange(self, *words: Int32) -> Int32:
        inbox, barrier, parity = self._post(*words)
        mbarrier_wait(barrier, parity, "cluster")
        return inbox

    @cute.jit
    def extremes(self, least: Int64, greatest: Int64) -> tuple[Int64, Int64]:
        """Over all the team's threads. Includes a barrier, and needs another before its next use."""
        at, warps = self.block.at, self.block.config.warps
        store(at.extremes + warp() * 16, *_least_in_warp(least), *_least_in_warp(~greatest), when=lane() == 0)
        sync_block()
        low, high = _least_pair(at.extremes + minimum(lane(), warps - 1) * 16)
        if self.together:
            mine = where((lane() & 1) == 0, low, high)
            inbox = self._exchange(Int32(mine), Int32(mine >> 32))
            low, high = _least_pair(inbox + minimum(lane(), self.leader) * INBOX_PITCH)
        return low, ~high

    @cute.jit
    def any(self, condition: Boolean) -> Boolean:
        """Over all the team's threads. Includes a barrier."""
        found = any_in_block(condition)
        if self.together:
            inbox = self._exchange(Int32(found), Int32(0))
            found = vote_any(load(inbox + minimum(lane(), self.leader) * INBOX_PITCH) != 0)
        return found

    def give_leader(self, target: Int32, barrier: int, *words: Int32, when: Any = None) -> None:
        """Store into the leader, which counts the bytes in `await_gifts`."""
        st_async(mapa(target, self.leader), mapa(self.block.at.barriers + barrier, self.leader), *words, when=when)

    def await_gifts(self, barrier: int, size: Int32) -> None:
        mbarrier_arrive_expect_tx(self.block.at.barriers + barrier, size, when=thread() == 0)
        mbarrier_wait(self.block.at.barriers + barrier, 0, "cluster")


def _running(counts: list[Int32]) -> list[Int32]:
    """The warp's count before each of this lane's bins, and through the last."""
    running = [warp_scan(sum(counts))]
    for count in reversed(counts):
        running.insert(0, running[0] - count)
    return running


def _added(a: list[Int32], b: list[Int32]) -> list[Int32]:
    return [x + y for x, y in zip(a, b, strict=True)]


def _how_many_below(values: list[Int32], limit: Int32) -> Int32:
    return sum(shift_right(value - limit, 31) for value in values)


def _sums(included: Boolean, *values: Int32) -> list[Int32]:
    return [redux(where(included, value, 0), "add.s32") for value in values]


def _least_in_warp(value: Int64) -> tuple[Int32, Int32]:
    high = redux(Int32(value >> 32), "min.s32")
    return redux(where(Int32(value >> 32) == high, Int32(value), -1), "min.u32"), high


def _least_pair(address: Int32) -> tuple[Int64, Int64]:
    """Each lane reads two 64-bit numbers; returns the warp's least of each."""
    words = load_words(address, 4)
    return join_words(*_least_in_warp(join_words(*words[:2]))), join_words(*_least_in_warp(join_words(*words[2:])))
