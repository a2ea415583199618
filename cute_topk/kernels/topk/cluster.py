"""The blocks of a cluster select one row together, by exchanging messages through distributed shared memory.

Survivors stay in the block that found them, because the cluster's network is slow. Each block sends its histogram to
every block instead. So all find the same threshold bin, and each knows where in the output its own winners go.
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
from ..primitives.threads import any_in_block, lane, redux, shfl, sync_block, sync_warp, thread, vote_any, warp, warp_scan
from .block import Block, clear_bins
from .config import CLUSTER_BINS, LARGEST_CLUSTER, MESSAGE_BYTES, RECV_PITCH
from .schedule import RowWork

UNCOUNTED = 1 << 30  # stands for the number of members before any histogram has counted them
FINALISTS_MBARRIER, WINNERS_MBARRIER = 16, 24  # byte offsets in `smem.mbarriers`, after those of the two receive buffers


class BinCounts(NamedTuple):
    """`BinCounts` say how a bin divides the candidates: all above it win, and so do the best `wanted` of its members."""

    wanted: Int32
    members: Int32  # in the whole cluster; fewer than `wanted` if there were too few candidates
    earlier_winners: Int32  # above the bin, in the blocks of lower rank
    earlier_members: Int32  # in the bin, in the blocks of lower rank
    own_winners: Int32  # above the bin, in this block
    own_members: Int32  # in the bin, in this block

    @staticmethod
    def uncounted(wanted: Int32) -> "BinCounts":
        """Return the counts of a bin that covers all scores."""
        return BinCounts(wanted, Int32(UNCOUNTED), *[Int32(0)] * 4)


def init_mbarriers(block: Block) -> None:
    """Initialise the block's mbarriers and arrive at the cluster barrier. A block must `cluster_wait` before it sends.

    The arrival is relaxed and only the mbarriers are fenced, because peers touch nothing else that is set up by then.
    """
    for offset in (0, 8, FINALISTS_MBARRIER, WINNERS_MBARRIER):
        mbarrier_init(block.smem.mbarriers + offset, 1, when=thread() == 0)
    fence_mbarrier_init()
    cluster_arrive()


def _no_overlap(top_count: Int32) -> None:
    pass


class RowCluster(Fixed):
    """A `RowCluster` is the blocks that hold one row's candidates: a whole cluster, or this block alone.

    It is this block alone if no `work` is given, or if the row is split. `exchange_count` is a one-element register
    tensor that counts the block's broadcasts, and so picks the receive buffer and the mbarrier's parity.
    """

    def __init__(self, block: Block, work: RowWork | None = None, exchange_count: Any = None) -> None:
        self.block = block
        self.exchange_count = exchange_count
        self.may_have_peers = work is not None and block.config.use_clusters  # known at compile time
        self.size: Any = 1
        self.rank: Any = 0
        if work is not None and self.may_have_peers:
            self.size = where(work.is_split, 1, work.parts)
            self.rank = where(work.is_split, 0, work.part)
        self.has_peers = Boolean(self.size > 1)
        self.leader = self.size - 1  # the last block, so that the finalists that win can follow its own winners

    @cute.jit
    def find_threshold_bin(self, counts: BinCounts, overlap: Callable[[Int32], None] = _no_overlap) -> tuple[Int32, BinCounts]:
        """Sum the blocks' histograms, and return the index and the counts of the bin that holds the last winner.

        Each block must have counted the members of the bin that `counts` describes into its first CLUSTER_BINS bins.
        Those are cleared again. It includes barriers, of which the first waits for the block's counts.

        Warp 0 is the *scan warp*. While it waits for the peers, the other warps call `overlap` with this block's count
        in bin 0, and find the exclusive prefix sums of this block's histogram in `smem.bin_offsets`.
        """
        sync_block()
        sums = _prefix_sums(load_words(self.block.smem.bins + lane() * 16, 4))
        # The sums are sent in 16 bits. The limit is beyond any k plus MAX_FINALISTS, so saturating changes no decision.
        limit = 0xFFFF // self._packed_senders
        sent = [where(in_range(total, limit), total, limit) for total in sums[1:]]  # unsigned: the longest rows count to 2**31
        recv_buffer, mbarrier, parity = self._broadcast(sent[0] + (sent[1] << 16), sent[2] + (sent[3] << 16))
        if const_expr(overlap is not _no_overlap):
            store(self.block.smem.bin_offsets + lane() * 16, *sums[:4], when=warp() == 0)
            sync_block()
        if warp() == 0:
            self._run_scan_warp(recv_buffer, mbarrier, parity, counts.wanted)
        else:
            overlap(shfl(sums[1], 0))
        sync_block()
        clear_bins(self.block)
        bin_index, above, members, _ = load_words(self.block.smem.result, 4)
        earlier_above, earlier_members, own_above, own_members = load_words(self.block.smem.result + 16, 4)
        earlier_winners = counts.earlier_winners + earlier_above
        own_winners = counts.own_winners + own_above
        return bin_index, BinCounts(counts.wanted - above, members, earlier_winners, earlier_members, own_winners, own_members)

    @property
    def _packed_senders(self) -> int:
        """Return how many blocks' sums can be added two to a word, without a carry from one half to the other."""
        return 6 if self.block.config.capacity else 1

    @cute.jit
    def _run_scan_warp(self, recv_buffer: Int32, mbarrier: Int32, parity: Int32, wanted: Int32) -> None:
        """Wait for every block's prefix sums, find the first bin where they add up to `wanted`, and write `smem.result`."""
        self._wait_for_broadcast(mbarrier, parity)
        totals = self._sum_messages(recv_buffer, range(4 if self.may_have_peers else 1))
        if self.has_peers & (self.size > 4):
            totals = _add_lists(totals, self._sum_messages(recv_buffer, range(4, LARGEST_CLUSTER)))
        bins_short = sum(shift_right(total - wanted, 31) for total in totals)  # of this lane's four, those below `wanted`
        bin_index = minimum(redux(bins_short, "add.s32"), CLUSTER_BINS - 1)

        # From here on lane r stands for the block of rank r.
        cell = recv_buffer + lane() * RECV_PITCH + bin_index * 2
        above = load_if((lane() < self.size) & (bin_index > 0), cell - 2, 0, element="u16")
        members = load_if(lane() < self.size, cell, 0, element="u16") - above
        in_cluster = [above, members]
        in_earlier = [Int32(0), Int32(0)]
        if const_expr(self.may_have_peers):
            in_cluster = _warp_sums(Boolean(True), above, members)
            in_earlier = _warp_sums(lane() < self.rank, above, members)
        store(self.block.smem.result, bin_index, *in_cluster, 0, when=lane() == self.rank)
        store(self.block.smem.result + 16, *in_earlier, above, members, when=lane() == self.rank)

    def _sum_messages(self, recv_buffer: Int32, senders: range) -> list[Int32]:
        """Add up some senders' inclusive prefix sums at this lane's four bins."""
        totals = [Int32(0)] * 4
        for first in range(0, len(senders), self._packed_senders):
            group = senders[first : first + self._packed_senders]
            messages = [load_words_if(sender < self.size, recv_buffer + sender * RECV_PITCH + lane() * 8, 2) for sender in group]
            words = [sum(column) for column in zip(*messages, strict=True)]
            totals = _add_lists(totals, [half for word in words for half in (word & 0xFFFF, shift_right(word, 16))])
        return totals

    def _broadcast(self, *words: Int32) -> tuple[Int32, Int32, Int32]:
        """Send two words from each lane to every block. Warp w sends to block w, so all warps must hold the same words.

        Returns the receive buffer, which has a row for each sender, and the mbarrier and parity to wait for. A block
        barrier must come first. Then two buffers are enough: no block can be two messages ahead of another's reading.
        """
        smem = self.block.smem
        store(smem.local_message + lane() * 8, *words, when=(warp() == 0) & (self.size == 1))
        if not self.may_have_peers:
            return smem.local_message, Int32(0), Int32(0)
        number = self.exchange_count[0]
        self.exchange_count[0] = number + 1
        recv_buffer = smem.recv_buffers + (number & 1) * (LARGEST_CLUSTER * RECV_PITCH)
        mbarrier = smem.mbarriers + (number & 1) * 8
        for first in range(0, LARGEST_CLUSTER, self.block.config.warps):
            receiver = minimum(first + warp(), self.leader)
            target = mapa(recv_buffer + self.rank * RECV_PITCH + lane() * 8, receiver)
            st_async(target, mapa(mbarrier, receiver), *words, when=self.has_peers & (first + warp() < self.size))
        mbarrier_arrive_expect_tx(mbarrier, self.size * MESSAGE_BYTES, when=self.has_peers & (thread() == 0))
        return where(self.has_peers, recv_buffer, smem.local_message), mbarrier, (number >> 1) & 1

    @cute.jit
    def _wait_for_broadcast(self, mbarrier: Int32, parity: Int32) -> None:
        if self.has_peers:
            mbarrier_wait(mbarrier, parity, "cluster")
        sync_warp()

    def _all_gather(self, *words: Int32) -> Int32:
        """Broadcast, wait for every block's words, and return the receive buffer. The block must have peers."""
        recv_buffer, mbarrier, parity = self._broadcast(*words)
        mbarrier_wait(mbarrier, parity, "cluster")
        return recv_buffer

    @cute.jit
    def min_max(self, least: Int64, greatest: Int64) -> tuple[Int64, Int64]:
        """Return the minimum of `least` and the maximum of `greatest` over all threads of the cluster.

        The maximum is found as the minimum of the complements. It includes a barrier, and needs another before its next use.
        """
        slots = self.block.smem.warp_sort_keys
        store(slots + warp() * 16, *_warp_min(least), *_warp_min(~greatest), when=lane() == 0)
        sync_block()
        low, not_high = _warp_min_of_pairs(slots + minimum(lane(), self.block.config.warps - 1) * 16)
        if self.has_peers:
            own = where((lane() & 1) == 0, low, not_high)
            recv_buffer = self._all_gather(Int32(own), Int32(own >> 32))
            low, not_high = _warp_min_of_pairs(recv_buffer + minimum(lane(), self.leader) * RECV_PITCH)
        return low, ~not_high

    @cute.jit
    def any(self, condition: Boolean) -> Boolean:
        """Return whether the condition holds in any thread of the cluster. It includes a barrier."""
        found = any_in_block(condition)
        if self.has_peers:
            recv_buffer = self._all_gather(Int32(found), Int32(0))
            found = vote_any(load(recv_buffer + minimum(lane(), self.leader) * RECV_PITCH) != 0)
        return found

    def send_to_leader(self, target: Int32, mbarrier_offset: int, *words: Int32, when: Any = None) -> None:
        """Write words to the leader's shared memory with st.async. The leader waits for them on an mbarrier."""
        st_async(mapa(target, self.leader), mapa(self.block.smem.mbarriers + mbarrier_offset, self.leader), *words, when=when)

    def wait_in_leader(self, mbarrier_offset: int, size: Int32) -> None:
        """Wait until `send_to_leader` has delivered `size` bytes. Each mbarrier serves one such wait in a launch."""
        mbarrier = self.block.smem.mbarriers + mbarrier_offset
        mbarrier_arrive_expect_tx(mbarrier, size, when=thread() == 0)
        mbarrier_wait(mbarrier, 0, "cluster")


def _prefix_sums(bins: list[Int32]) -> list[Int32]:
    """Return the warp's exclusive prefix sum at each of this lane's bins, and then the inclusive sum at its last."""
    sums = [warp_scan(sum(bins))]
    for count in reversed(bins):
        sums.insert(0, sums[0] - count)
    return sums


def _add_lists(a: list[Int32], b: list[Int32]) -> list[Int32]:
    return [x + y for x, y in zip(a, b, strict=True)]


def _warp_sums(included: Boolean, *values: Int32) -> list[Int32]:
    """Sum each of the values over the lanes that are included."""
    return [redux(where(included, value, 0), "add.s32") for value in values]


def _warp_min(value: Int64) -> tuple[Int32, Int32]:
    """Return the low and the high word of the warp's least value."""
    high = redux(Int32(value >> 32), "min.s32")
    return redux(where(Int32(value >> 32) == high, Int32(value), -1), "min.u32"), high


def _warp_min_of_pairs(address: Int32) -> tuple[Int64, Int64]:
    """Load two 64-bit numbers in each lane, and return the warp's minimum of each."""
    words = load_words(address, 4)
    return join_words(*_warp_min(join_words(*words[:2]))), join_words(*_warp_min(join_words(*words[2:])))
