"""This phase sorts a row's winners, in the cluster's leader.

A winner's *order key* is its position, or under `order="value"` its descending score and then its position. No two
winners have the same order key, so a winner's slot is the number of smaller keys. Those are counted in a trie, one
5-bit digit a level. Each prefix that occurs has one word, with a bit set for every digit that follows it. A prefix sum
over the set bits then numbers the longer prefixes in order, and at the last level that number is the slot. Unlike a
bucket sort, this takes no longer for clustered winners than for scattered ones.

Under `order="index"`, each block could instead filter and sort one contiguous stretch of the row by itself. On an H100
that is up to 1 µs faster for one row of scattered winners. But it is up to 10 µs slower on slopes and plateaus, where
one block then finds all the survivors. So the blocks' chunks stay interleaved, and the leader sorts.
"""

from itertools import accumulate
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint64, const_expr, cute

from ..primitives.arithmetic import bfind, divide, maximum, minimum, popc, shift_right, where
from ..primitives.asm import Fixed, pin
from ..primitives.memory import load, red_shared, store, store_narrow
from ..primitives.threads import lane, redux, sync_block, thread, warp, warp_scan
from .block import Block
from .cluster import WINNERS_MBARRIER, RowCluster
from .config import GATHERED_OFFSET, LARGEST_SAMPLED_K, LIST_INDICES_OFFSET
from .rank import OutputSlice
from .schedule import RowWork
from .scores import NAN_KEY, key_of, unpack_scores

_DIGIT_BITS = 5  # a word has a bit for each value of a digit
_ROOT_BITS = LARGEST_SAMPLED_K.bit_length() - 1  # a prefix this short indexes the first level directly
_LEVEL_WORDS = LARGEST_SAMPLED_K + LARGEST_SAMPLED_K // 32  # see `_padded`
_LEVEL_BYTES = 4 * _LEVEL_WORDS
_GROUP = 4  # winners that a thread handles side by side; a warp with at most half as many takes a shorter path


def clear_trie(block: Block, cluster: RowCluster) -> None:
    """Clear the trie's first level. Call it once the list is no longer needed, while the finalists are in flight."""
    _clear_level(block, block.smem.list, where(Boolean(cluster.rank == cluster.leader), LARGEST_SAMPLED_K, 0))


@cute.jit
def order_winners(block: Block, cluster: RowCluster, work: RowWork, out_slice: OutputSlice) -> OutputSlice:
    """Gather the winners in the leader and sort them. Returns the new slice: the whole row in the leader, else nothing."""
    is_leader = Int32(cluster.rank) == cluster.leader
    count = minimum(work.row_len, block.k)
    if is_leader & (count > 0):
        trie = _Trie(block, work, count)
        sync_block()
        if cluster.has_peers:
            cluster.wait_in_leader(WINNERS_MBARRIER, out_slice.first * 4)
        trie.sort(out_slice.first)
    elif cluster.has_peers:
        for i in cutlass.range(thread(), out_slice.count, block.threads, unroll=1):
            target = block.winners + GATHERED_OFFSET + (out_slice.first + i) * 4
            cluster.send_to_leader(target, WINNERS_MBARRIER, load(block.winners + i * 4))
    return OutputSlice(Int32(0), where(is_leader, block.k, 0))


def _padded(number: Int32) -> Int32:
    """Return the index of a prefix's word and count, with one of padding after every 32.

    One block's winners lie at regular distances in the row, and would otherwise fall into a few banks.
    """
    return number + shift_right(number, 5)


def _clear_level(block: Block, level: Int32, prefixes: Int32) -> None:
    """Clear the words of a level's first `prefixes` prefixes, and its `_warp_offsets`."""
    for first in range(0, _LEVEL_WORDS, 4 * block.threads):
        store(level + 4 * first + 16 * thread(), 0, 0, 0, 0, when=first + 4 * thread() < _padded(prefixes))
    store(_warp_offsets(block, level) + 4 * thread(), 0, when=thread() < 32)


def _warp_offsets(block: Block, level: Int32) -> Int32:
    """Return the address of a level's table that holds, for each warp, the set bits before its range of the words."""
    return block.smem.trie_offsets + where(level == block.smem.list, 0, 32 * 4)


class _Trie(Fixed):
    """The trie sorts `count` winners. It keeps two levels at a time in the list's memory; a `level` is the address of one.

    A thread's j-th winner is number `thread + j * threads`, and its key stays in registers. Where a thread has no j-th
    winner, it repeats another. That sets the same bits and gets the same slot, so the steps need no predicates.
    """

    def __init__(self, block: Block, work: RowWork, count: Int32) -> None:
        self.block = block
        self.work = work
        self.count = count
        self.per_thread = -(-LARGEST_SAMPLED_K // (_GROUP * block.threads)) * _GROUP  # the most winners in a thread
        self.thread_words = 8 if block.threads >= LARGEST_SAMPLED_K // 8 else 16  # words whose bits one thread counts
        self.bit_counts = block.winners + LIST_INDICES_OFFSET  # 16-bit prefix sums of one level, within each warp's range
        self.position_bits = bfind(work.row_len - 1 | 1) + 1
        self.score_bits = 0 if block.config.order == "index" else {"float32": 32, "float16": 19, "bfloat16": 16}[block.config.dtype]
        key_bits = self.position_bits + self.score_bits
        shift = divide(maximum(key_bits - _ROOT_BITS, 1) - 1, _DIGIT_BITS) * _DIGIT_BITS  # of the first level's digit
        roots = Int32(1) << maximum(key_bits - shift - _DIGIT_BITS, 0)  # prefixes of the first level
        self.first_shift, self.roots = pin([shift, roots])  # keeps this arithmetic ahead of the wait for the winners
        self.keys = cute.make_rmem_tensor(self.per_thread, Int64 if self.score_bits else Int32)
        self.numbers = cute.make_rmem_tensor(self.per_thread, Int32)  # of each key's prefix in the current level

    @cute.jit
    def sort(self, gathered: Int32) -> None:
        """Sort the `gathered` winners of the other blocks and this block's own into `block.winners`. It ends in a barrier."""
        level = self.block.smem.list
        next_level = self.block.smem.list + _LEVEL_BYTES
        shift = self.first_shift
        prefixes = self.roots
        self.keys.fill(0)
        self.numbers.fill(0)
        self._for_each_group(self._insert_at_root, (gathered, level, shift))
        while shift > 0:
            sync_block()
            self._count_bits(level, prefixes)
            _clear_level(self.block, next_level, self.count)
            sync_block()
            self._for_each_group(self._insert_in_next_level, (level, next_level, shift))
            level, next_level = next_level, level
            shift -= _DIGIT_BITS
            prefixes = self.count
        sync_block()
        self._count_bits(level, prefixes)
        sync_block()
        self._for_each_group(self._store_sorted, (level,))
        sync_block()

    @cute.jit
    def _for_each_group(self, step: Any, arguments: tuple[Any, ...]) -> None:
        """Call `step(group, *arguments)` for each group, a range of j, in which this warp has winners."""
        if self._warp_has(_GROUP // 2):
            self._for_groups_from(0, step, arguments)
        elif self._warp_has(0):
            step(range(_GROUP // 2), *arguments)

    @cute.jit
    def _for_groups_from(self, first: int, step: Any, arguments: tuple[Any, ...]) -> None:
        """Run the groups from j = `first` on. The tests nest, so one branch skips all that a small k leaves empty."""
        step(range(first, first + _GROUP), *arguments)
        if const_expr(first + _GROUP < self.per_thread):  # noqa: SIM102  (one test is the compiler's, the other the GPU's)
            if self._warp_has(first + _GROUP):
                self._for_groups_from(first + _GROUP, step, arguments)

    def _warp_has(self, j: int) -> Any:
        return (thread() & -32) + j * self.block.threads < self.count

    def _thread_has(self, j: int) -> Any:
        return thread() + j * self.block.threads < self.count

    def _insert_at_root(self, group: range, gathered: Int32, level: Int32, shift: Int32) -> None:
        """Load a group's winners, build their order keys, and insert those in the first level."""
        winners = self.block.winners
        repeated = minimum(thread(), self.count - 1)
        indices = [where(self._thread_has(j), thread() + j * self.block.threads, repeated) for j in group]
        positions = [load(where(i < gathered, winners + GATHERED_OFFSET, winners - gathered * 4) + i * 4) for i in indices]
        keys = [self._key_by_value(position) for position in positions] if self.score_bits else positions
        for j, key in zip(group, keys, strict=True):
            self.keys[j] = key
            self._insert(j, level, Int32(_shift_key(key, shift + _DIGIT_BITS)), shift)

    def _insert_in_next_level(self, group: range, level: Int32, next_level: Int32, shift: Int32) -> None:
        for j, number in zip(group, self._descend(group, level, shift), strict=True):
            self._insert(j, next_level, number, shift - _DIGIT_BITS)

    def _store_sorted(self, group: range, level: Int32) -> None:
        """Store each position of a group in its slot, which is its number after the last level."""
        for j, slot in zip(group, self._descend(group, level, Int32(0)), strict=True):
            position = Int32(self.keys[j]) & ((Int32(1) << self.position_bits) - 1) if self.score_bits else self.keys[j]
            store(self.block.winners + slot * 4, position, when=self._thread_has(j))

    def _key_by_value(self, position: Int32) -> Int64:
        """Return a winner's order key under `order="value"`. Its score is loaded from the row again."""
        config = self.block.config
        raw = load(self.work.scores + Int64(position) * config.score_bytes, element=config.element)
        descending = (Int64(NAN_KEY) - Int64(key_of(unpack_scores(config.dtype, [raw])[0]))) >> 32 - self.score_bits
        return descending << Int64(self.position_bits) | Int64(position)

    def _digit_bit(self, j: int, shift: Int32) -> Int32:
        """Return the bit that stands for the j-th key's digit at `shift`."""
        return Int32(1) << (Int32(_shift_key(self.keys[j], shift)) & 31)

    def _insert(self, j: int, level: Int32, number: Int32, shift: Int32) -> None:
        """Set the bit of the j-th key's digit in the word of its prefix, which has this number."""
        self.numbers[j] = number
        red_shared(level + _padded(number) * 4, self._digit_bit(j, shift), "or.b32")

    @cute.jit
    def _count_bits(self, level: Int32, prefixes: Int32) -> None:
        """Compute the prefix sums of a level's set bits.

        Each warp sums within its range of the words, and adds its total to the offsets of the later warps. The words
        past the last prefix need not be clear, since they only affect sums that nobody reads.
        """
        if (thread() & -32) * self.thread_words < prefixes:
            self._count_bits_in_warp(level, _padded(thread() * self.thread_words))

    def _count_bits_in_warp(self, level: Int32, first: Int32) -> None:
        words = [load(level + (first + j) * 4) for j in range(self.thread_words)]
        *in_thread, thread_total = accumulate(map(popc, words), initial=Int32(0))
        warp_total = redux(thread_total, "add.s32")
        before = warp_scan(thread_total) - thread_total
        for j, count in enumerate(in_thread):
            store_narrow(self.bit_counts + (first + j) * 2, before + count, 16)
        red_shared(_warp_offsets(self.block, level) + lane() * 4, where(lane() > warp(), warp_total, 0))

    def _descend(self, group: range, level: Int32, shift: Int32) -> list[Int32]:
        """Return the numbers of a group's prefixes that are one digit longer. Each is the count of set bits before its own."""
        offsets = _warp_offsets(self.block, level)
        loaded = []
        for j in group:
            number = self.numbers[j]
            word = load(level + _padded(number) * 4)
            in_warp = load(self.bit_counts + _padded(number) * 2, element="u16")
            offset = load(offsets + divide(number, 32 * self.thread_words) * 4)
            loaded.append((j, word, in_warp, offset))
        return [offset + in_warp + popc(word & (self._digit_bit(j, shift) - 1)) for j, word, in_warp, offset in loaded]


def _shift_key(key: Any, shift: Int32) -> Any:
    return key >> shift if isinstance(key, Int32) else Uint64(key) >> Uint64(shift)
