"""The blocks that select one row together: a whole cluster, or one block alone.

Survivors stay with the block that found them, since the cluster's network is slow. What travels is each block's histogram,
to every block, so that all find the same threshold and know where in the output their own winners go.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, const_expr, cute

from ..primitives.arithmetic import join_words, pick, smaller
from ..primitives.cluster import (
    arrive_in_cluster,
    await_barrier,
    expect_bytes,
    in_block,
    make_barrier,
    publish_barriers,
    send,
)
from ..primitives.memory import load, load_if, load_words, store
from ..primitives.threads import (
    across_warp,
    any_in_block,
    any_in_warp,
    count_in_block,
    from_lane,
    from_partner,
    lane,
    running_sum,
    sync_block,
    thread,
    warp,
)
from ..primitives.tracing import Fixed
from .assignment import Job
from .block import Block
from .config import INBOX_PITCH, LARGEST_CLUSTER, TEAM_BINS, TEAM_MESSAGE_BYTES
from .histogram import accumulate, clear_bins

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
    """A block must `await_cluster` before it first sends. Only the barriers need publishing: peers touch nothing else that is set here."""
    for barrier in range(4):
        make_barrier(block.at.barriers + 8 * barrier, 1, when=thread() == 0)
    publish_barriers()
    arrive_in_cluster()


class Team(Fixed):
    """Without a job, or for a dealt one, it is this block alone."""

    def __init__(self, block: Block, job: Job | None = None, exchanges: Any = None) -> None:
        self.block, self.exchanges = block, exchanges
        self.possible = job is not None and block.config.teams
        self.size: Any = pick(job.dealt, 1, job.parts) if job is not None and self.possible else 1
        self.rank: Any = pick(job.dealt, 0, job.part) if job is not None and self.possible else 0
        self.leader = self.size - 1  # the last, so that what it alone places can follow its own winners
        self.bins = pick(self.size > 1, TEAM_BINS, block.threads) if self.possible else block.threads

    @cute.jit
    def tally(self, split: Split) -> tuple[Int32, Split]:
        """Once the members of a range are in the bins: the depth of the bin that holds the last winner, and the split by that bin."""
        if const_expr(self.possible):
            depth, counts = Int32(0), [Int32(0)] * 6
            if self.size > 1:
                depth, counts = self._tally_together(split.wanted)
            else:
                depth, counts = self._tally_alone(split.wanted)
        else:
            depth, counts = self._tally_alone(split.wanted)
        above, inside, earlier_above, earlier_inside, own_above, own_inside = counts
        earlier, own = split.earlier_winners + earlier_above, split.own_winners + own_above
        return depth, Split(split.wanted - above, inside, earlier, earlier_inside, own, own_inside)

    def _tally_alone(self, wanted: Int32) -> tuple[Int32, list[Int32]]:
        through, running = accumulate(self.block), self.block.at.running
        store(running + 4 + thread() * 4, through)
        depth = smaller(count_in_block(through < wanted), self.block.threads - 1)
        above = load(running + depth * 4)
        inside = load(running + 4 + depth * 4) - above
        return depth, [above, inside, Int32(0), Int32(0), above, inside]

    def _tally_together(self, wanted: Int32) -> tuple[Int32, list[Int32]]:
        """Running counts travel as 16 bits. One that saturates is beyond any k and any number of finalists all the same."""
        sync_block()
        counts = load_words(self.block.at.bins + lane() * 16, 4)
        running = [running_sum(sum(counts))]
        for later in counts[:0:-1]:
            running.insert(0, running[0] - later)
        if not self.block.config.capacity:
            running = [smaller(total, 0xFFFF) for total in running]
        inbox = self._exchange(running[0] + (running[1] << 16), running[2] + (running[3] << 16))

        # Four threads add up each bin.
        sender, cell = thread() & 3, inbox + (thread() & 3) * INBOX_PITCH + (thread() >> 2) * 2
        total = sum(load_if(sender + n < self.size, cell + n * INBOX_PITCH, 0, element="u16") for n in range(0, LARGEST_CLUSTER, 4))
        total += from_partner(total, 1)
        total += from_partner(total, 2)
        depth = smaller(count_in_block(total < wanted) >> 2, TEAM_BINS - 1)
        clear_bins(self.block)

        cell = inbox + lane() * INBOX_PITCH + depth * 2
        above = load_if((lane() < self.size) & (depth > 0), cell - 2, 0, element="u16")
        inside = load_if(lane() < self.size, cell, 0, element="u16") - above
        earlier = [across_warp(pick(lane() < self.rank, n, 0), "add.s32") for n in (above, inside)]
        return depth, [
            across_warp(above, "add.s32"),
            across_warp(inside, "add.s32"),
            *earlier,
            *(from_lane(n, self.rank) for n in (above, inside)),
        ]

    def _exchange(self, *words: Int32) -> Int32:
        """Give every block two words from each lane; warp w sends to block w. Returns the inbox, a row for each sender.

        It must follow a block barrier. Then two inboxes are enough: no block can be two exchanges ahead of another's reading.
        """
        turn = self.exchanges[0]
        self.exchanges[0] = turn + 1
        inbox, barrier = self.block.at.inboxes + (turn & 1) * (LARGEST_CLUSTER * INBOX_PITCH), self.block.at.barriers + (turn & 1) * 8
        receiver = smaller(warp(), self.leader)
        send(in_block(inbox + self.rank * INBOX_PITCH + lane() * 8, receiver), in_block(barrier, receiver), *words, when=warp() < self.size)
        expect_bytes(barrier, self.size * TEAM_MESSAGE_BYTES, when=thread() == 0)
        await_barrier(barrier, (turn >> 1) & 1, "cluster")
        return inbox

    @cute.jit
    def extremes(self, least: Int64, greatest: Int64) -> tuple[Int64, Int64]:
        """Over all the team's threads. Includes a barrier, and needs another before its next use."""
        at, warps = self.block.at, self.block.config.warps
        store(at.extremes + warp() * 16, *_least_in_warp(least), *_least_in_warp(~greatest), when=lane() == 0)
        sync_block()
        low, high = _least_pair(at.extremes + (thread() & warps - 1) * 16)
        if const_expr(self.possible):
            if self.size > 1:
                mine = pick((lane() & 1) == 0, low, high)
                inbox = self._exchange(Int32(mine), Int32(mine >> 32))
                low, high = _least_pair(inbox + smaller(lane(), self.leader) * INBOX_PITCH)
        return low, ~high

    @cute.jit
    def any(self, condition: Boolean) -> Boolean:
        """Over all the team's threads. Includes a barrier."""
        found = any_in_block(condition)
        if const_expr(self.possible):
            if self.size > 1:
                inbox = self._exchange(Int32(found), Int32(0))
                found = any_in_warp(load(inbox + smaller(lane(), self.leader) * INBOX_PITCH) != 0)
        return found

    def give_leader(self, target: Int32, barrier: int, *words: Int32, when: Any = None) -> None:
        """Store into the leader, which counts the bytes in `await_gifts`."""
        send(in_block(target, self.leader), in_block(self.block.at.barriers + barrier, self.leader), *words, when=when)

    def await_gifts(self, barrier: int, size: Int32) -> None:
        expect_bytes(self.block.at.barriers + barrier, size, when=thread() == 0)
        await_barrier(self.block.at.barriers + barrier, 0, "cluster")


def _least_in_warp(value: Int64) -> tuple[Int32, Int32]:
    high = across_warp(Int32(value >> 32), "min.s32")
    return across_warp(pick(Int32(value >> 32) == high, Int32(value), -1), "min.u32"), high


def _least_pair(address: Int32) -> tuple[Int64, Int64]:
    """Each lane reads two 64-bit numbers; returns the warp's least of each."""
    words = load_words(address, 4)
    return join_words(*_least_in_warp(join_words(*words[:2]))), join_words(*_least_in_warp(join_words(*words[2:])))
