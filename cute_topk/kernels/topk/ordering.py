"""Putting a row's winners in order, in the team's leader.

No two winners have the same sort key, so a winner's slot is the number of smaller keys. Those are counted five bits at a time,
in a trie: each prefix that occurs has one word, with a bit set for each way in which it continues. A running count of the set
bits numbers the longer prefixes in order. Unlike a bucket sort, this takes as long for clustered winners as for scattered ones.
"""

from itertools import accumulate
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint64, const_expr, cute

from ..primitives.arithmetic import bfind, divide, maximum, minimum, popc, shift_right, where
from ..primitives.asm import Fixed, pin
from ..primitives.memory import load, red_shared, store, store_narrow
from ..primitives.threads import lane, redux, sync_block, thread, warp, warp_scan
from .assignment import Job
from .block import Block
from .config import GATHERED_AT, LARGEST_SAMPLED_K, PLACES_AT
from .placement import Share
from .scores import NAN_KEY, key_of, unpacked
from .team import WINNERS_BARRIER, Team

_DIGIT_BITS = 5
_ROOT_BITS = LARGEST_SAMPLED_K.bit_length() - 1  # prefixes this short are their own numbers
_LEVEL_WORDS = LARGEST_SAMPLED_K + LARGEST_SAMPLED_K // 32
_LEVEL_BYTES = 4 * _LEVEL_WORDS
_GROUP = 4  # winners that a thread handles side by side; one that has at most half as many takes a shorter way


def prepare_order(block: Block, team: Team) -> None:
    """Once the list is free, and while the finalists are on their way."""
    _clear(block, block.at.list, where(Boolean(team.rank == team.leader), LARGEST_SAMPLED_K, 0))


@cute.jit
def put_in_order(block: Block, team: Team, job: Job, share: Share) -> Share:
    """Afterwards the leader has the whole row, and the others nothing."""
    leads, count = Int32(team.rank) == team.leader, minimum(job.length, block.k)
    if leads & (count > 0):
        trie = _Trie(block, job, count)
        sync_block()
        if team.together:
            team.await_gifts(WINNERS_BARRIER, share.first * 4)
        trie.sort(share.first)
    elif team.together:
        for i in cutlass.range(thread(), share.count, block.threads, unroll=1):
            team.give_leader(block.winners + GATHERED_AT + (share.first + i) * 4, WINNERS_BARRIER, load(block.winners + i * 4))
    return Share(Int32(0), where(leads, block.k, 0))


def _padded(number: Int32) -> Int32:
    """Where a prefix has its word and its count. One block's winners lie at regular distances, and would crowd a few banks."""
    return number + shift_right(number, 5)


def _clear(block: Block, level: Int32, prefixes: Int32) -> None:
    for first in range(0, _LEVEL_WORDS, 4 * block.threads):
        store(level + 4 * first + 16 * thread(), 0, 0, 0, 0, when=first + 4 * thread() < _padded(prefixes))
    store(_offsets(block, level) + 4 * thread(), 0, when=thread() < 32)


def _offsets(block: Block, level: Int32) -> Int32:
    """A level's table of the set bits that come before each warp's share of its words."""
    return block.at.windows + where(level == block.at.list, 0, 32 * 4)


class _Trie(Fixed):
    """A thread keeps winners `thread + j * threads` in registers. Two levels lie where the list was.

    Where it has fewer, it repeats another winner. That sets the same bits and gets the same slot, so no step has to ask.
    """

    def __init__(self, block: Block, job: Job, count: Int32) -> None:
        self.block, self.job, self.count = block, job, count
        self.items = -(-LARGEST_SAMPLED_K // (_GROUP * block.threads)) * _GROUP
        self.own_words = 8 if block.threads >= LARGEST_SAMPLED_K // 8 else 16  # that a thread counts the bits of
        self.counts = block.winners + PLACES_AT  # of one level, in halves of words
        self.position_bits = bfind(job.length - 1 | 1) + 1
        self.score_bits = 0 if block.config.order == "index" else {"float32": 32, "float16": 19, "bfloat16": 16}[block.config.dtype]
        bits = self.position_bits + self.score_bits
        shift = divide(maximum(bits - _ROOT_BITS, 1) - 1, _DIGIT_BITS) * _DIGIT_BITS  # of the first level's digit
        self.first_shift, self.roots = pin([shift, Int32(1) << maximum(bits - shift - _DIGIT_BITS, 0)])  # ahead of the wait for the winners
        self.keys = cute.make_rmem_tensor(self.items, Int64 if self.score_bits else Int32)
        self.numbers = cute.make_rmem_tensor(self.items, Int32)

    @cute.jit
    def sort(self, gathered: Int32) -> None:
        """So many winners came from other blocks, and the rest are the block's own."""
        level, other, shift, prefixes = self.block.at.list, self.block.at.list + _LEVEL_BYTES, self.first_shift, self.roots
        self.keys.fill(0)
        self.numbers.fill(0)
        self._for_each(self._begin, (gathered, level, shift))
        while shift > 0:
            sync_block()
            self._count_bits(level, prefixes)
            _clear(self.block, other, self.count)
            sync_block()
            self._for_each(self._go_on, (level, other, shift))
            level, other, shift, prefixes = other, level, shift - _DIGIT_BITS, self.count
        sync_block()
        self._count_bits(level, prefixes)
        sync_block()
        self._for_each(self._end, (level,))
        sync_block()

    @cute.jit
    def _for_each(self, step: Any, arguments: tuple[Any, ...]) -> None:
        if self._warp_has(_GROUP // 2):
            self._from_group(0, step, arguments)
        elif self._warp_has(0):
            step(_group(0, _GROUP // 2), *arguments)

    @cute.jit
    def _from_group(self, first: int, step: Any, arguments: tuple[Any, ...]) -> None:
        """The tests nest, so that one branch skips all the groups that a small k leaves empty."""
        step(_group(first, _GROUP), *arguments)
        if const_expr(first + _GROUP < self.items):  # noqa: SIM102  (one test is the compiler's, the other the GPU's)
            if self._warp_has(first + _GROUP):
                self._from_group(first + _GROUP, step, arguments)

    def _warp_has(self, j: int) -> Any:
        return (thread() & -32) + j * self.block.threads < self.count

    def _present(self, j: int) -> Any:
        return thread() + j * self.block.threads < self.count

    def _begin(self, group: range, gathered: Int32, level: Int32, shift: Int32) -> None:
        winners, repeated = self.block.winners, minimum(thread(), self.count - 1)
        indices = [where(self._present(j), thread() + j * self.block.threads, repeated) for j in group]
        positions = [load(where(i < gathered, winners + GATHERED_AT, winners - gathered * 4) + i * 4) for i in indices]
        keys = [self._by_score(position) for position in positions] if self.score_bits else positions
        for j, key in zip(group, keys, strict=True):
            self.keys[j] = key
            self._insert(j, level, Int32(_shifted(key, shift + _DIGIT_BITS)), shift)

    def _go_on(self, group: range, level: Int32, following: Int32, shift: Int32) -> None:
        for j, number in zip(group, self._descend(group, level, shift), strict=True):
            self._insert(j, following, number, shift - _DIGIT_BITS)

    def _end(self, group: range, level: Int32) -> None:
        for j, slot in zip(group, self._descend(group, level, Int32(0)), strict=True):
            position = Int32(self.keys[j]) & ((Int32(1) << self.position_bits) - 1) if self.score_bits else self.keys[j]
            store(self.block.winners + slot * 4, position, when=self._present(j))

    def _by_score(self, position: Int32) -> Int64:
        config = self.block.config
        stored = load(self.job.scores + Int64(position) * config.score_bytes, element=config.element)
        descending = (Int64(NAN_KEY) - Int64(key_of(unpacked(config.dtype, [stored])[0]))) >> 32 - self.score_bits
        return descending << Int64(self.position_bits) | Int64(position)

    def _digit(self, j: int, shift: Int32) -> Int32:
        return Int32(1) << (Int32(_shifted(self.keys[j], shift)) & 31)

    def _insert(self, j: int, level: Int32, number: Int32, shift: Int32) -> None:
        self.numbers[j] = number
        red_shared(level + _padded(number) * 4, self._digit(j, shift), "or.b32")

    @cute.jit
    def _count_bits(self, level: Int32, prefixes: Int32) -> None:
        """Each warp counts within its share of the words, and adds its total to the offsets of those after it.

        What lies past the last prefix need not be clear: it can only spoil counts that nobody reads.
        """
        if (thread() & -32) * self.own_words < prefixes:
            self._count_share(level, _padded(thread() * self.own_words))

    def _count_share(self, level: Int32, first: Int32) -> None:
        words = [load(level + (first + j) * 4) for j in range(self.own_words)]
        *running, own = accumulate(map(popc, words), initial=Int32(0))
        total, before = redux(own, "add.s32"), warp_scan(own) - own
        for j, count in enumerate(running):
            store_narrow(self.counts + (first + j) * 2, before + count, 16)
        red_shared(_offsets(self.block, level) + lane() * 4, where(lane() > warp(), total, 0))

    def _descend(self, group: range, level: Int32, shift: Int32) -> list[Int32]:
        """The numbers of the winners' prefixes that are one digit longer."""
        offsets, share = _offsets(self.block, level), 32 * self.own_words
        loaded = [
            (load(level + _padded(n) * 4), load(self.counts + _padded(n) * 2, element="u16"), load(offsets + divide(n, share) * 4))
            for n in (self.numbers[j] for j in group)
        ]
        return [offset + before + popc(word & (self._digit(j, shift) - 1)) for j, (word, before, offset) in zip(group, loaded, strict=True)]


def _group(first: int, size: int) -> range:
    return range(first, first + size)


def _shifted(key: Any, shift: Int32) -> Any:
    return key >> shift if isinstance(key, Int32) else Uint64(key) >> Uint64(shift)
