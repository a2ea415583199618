"""Putting a row's winners in order, in the team's leader.

No two winners have the same sort key, so a winner's slot is the number of smaller keys. Those are counted five bits at a time,
in a trie: each prefix that occurs has one word, with a bit set for each way in which it continues. A running count of the set
bits numbers the longer prefixes in order. Unlike a bucket sort, this takes as long for clustered winners as for scattered ones.
"""

from itertools import accumulate
from typing import Any

import cutlass
from cutlass import Int32, Int64, Uint64, const_expr, cute

from ..primitives.arithmetic import count_bits, divide, larger, pick, top_bit
from ..primitives.memory import load, load_if, load_words, reduce_into, store
from ..primitives.threads import sync_block, thread
from ..primitives.tracing import Fixed
from .assignment import Job
from .block import Block
from .config import GATHERED_AT, LARGEST_SAMPLED_K
from .histogram import running_total
from .placement import Share
from .scores import NAN_KEY, key_of, unpacked
from .team import WINNERS_BARRIER, Team

_DIGIT_BITS = 5
_ROOT_BITS = LARGEST_SAMPLED_K.bit_length() - 1  # prefixes this short are their own numbers
_LEVEL_BYTES = 4 * LARGEST_SAMPLED_K
_GROUP = 2  # winners that a thread handles side by side


@cute.jit
def put_in_order(block: Block, team: Team, job: Job, share: Share) -> Share:
    """Afterwards the leader has the whole row, and the others nothing."""
    source, count = block.winners, pick(job.length < block.k, job.length, block.k)
    if team.together:
        source = block.winners + GATHERED_AT
        for i in cutlass.range(thread(), share.count, block.threads, unroll=1):
            team.give_leader(source + (share.first + i) * 4, WINNERS_BARRIER, load(block.winners + i * 4))
    leads = Int32(team.rank) == team.leader
    if leads & (count > 0):
        trie = _Trie(block, job, count)
        trie.clear(0)
        sync_block()
        if team.together:
            team.await_gifts(WINNERS_BARRIER, count * 4)
        trie.sort(source)
    return Share(Int32(0), pick(leads, block.k, 0))


class _Trie(Fixed):
    """A thread keeps winners `thread + j * threads` in registers. Two levels' words and one's running counts lie where the list was."""

    def __init__(self, block: Block, job: Job, count: Int32) -> None:
        self.block, self.job, self.count = block, job, count
        self.items = -(-LARGEST_SAMPLED_K // (_GROUP * block.threads)) * _GROUP
        self.own_words = 8 if block.threads >= LARGEST_SAMPLED_K // 8 else 16  # that a thread counts the bits of
        self.counts = block.at.list + 2 * _LEVEL_BYTES
        self.position_bits = top_bit(job.length - 1 | 1) + 1
        self.score_bits = 0 if block.config.order == "index" else {"float32": 32, "float16": 19, "bfloat16": 16}[block.config.dtype]
        self.keys = cute.make_rmem_tensor(self.items, Int64 if self.score_bits else Int32)
        self.numbers = cute.make_rmem_tensor(self.items, Int32)

    def words(self, level: Any) -> Int32:
        return self.block.at.list + (level & 1) * _LEVEL_BYTES

    def clear(self, level: Any) -> None:
        for first in range(0, _LEVEL_BYTES, 16 * self.block.threads):
            store(self.words(level) + first + 16 * thread(), 0, 0, 0, 0, when=first + 16 * thread() < _LEVEL_BYTES)

    @cute.jit
    def sort(self, source: Int32) -> None:
        """The first level's words must be clear."""
        bits = self.position_bits + self.score_bits
        levels = divide(larger(bits - _ROOT_BITS, 1) + _DIGIT_BITS - 1, _DIGIT_BITS)
        self.keys.fill(0)
        self.numbers.fill(0)
        self._for_each(self._load, source, levels * _DIGIT_BITS)
        prefixes = Int32(1) << larger(bits - levels * _DIGIT_BITS, 0)
        for level in cutlass.range(levels, unroll=1):
            shift = (levels - 1 - level) * _DIGIT_BITS
            self._for_each(self._insert, self.words(level), shift)
            sync_block()
            self._count_bits(self.words(level), prefixes)
            if shift > 0:
                self.clear(level + 1)
            sync_block()
            self._for_each(self._descend, self.words(level), shift)
            prefixes = self.count
        self._for_each(self._place)
        sync_block()

    def _for_each(self, step: Any, *arguments: Any) -> None:
        self._from_group(0, step, arguments)

    @cute.jit
    def _from_group(self, first: int, step: Any, arguments: tuple[Any, ...]) -> None:
        """The tests nest, so that one branch skips all the groups that a small k leaves empty."""
        if (thread() & -32) + first * self.block.threads < self.count:
            step(_group(first), *arguments)
            if const_expr(first + _GROUP < self.items):
                self._from_group(first + _GROUP, step, arguments)

    def _present(self, j: int) -> Any:
        return thread() + j * self.block.threads < self.count

    def _load(self, group: range, source: Int32, shift: Int32) -> None:
        positions = [load_if(self._present(j), source + (thread() + j * self.block.threads) * 4, 0) for j in group]
        keys = [self._by_score(position) for position in positions] if self.score_bits else positions
        for j, key in zip(group, keys, strict=True):
            self.keys[j], self.numbers[j] = key, Int32(_shifted(key, shift))

    def _by_score(self, position: Int32) -> Int64:
        config = self.block.config
        stored = load(self.job.scores + Int64(position) * config.score_bytes, element=config.element)
        descending = (Int64(NAN_KEY) - Int64(key_of(unpacked(config.dtype, [stored])[0]))) >> 32 - self.score_bits
        return descending << Int64(self.position_bits) | Int64(position)

    def _digit(self, j: int, shift: Int32) -> Int32:
        return Int32(1) << (Int32(_shifted(self.keys[j], shift)) & 31)

    def _insert(self, group: range, words: Int32, shift: Int32) -> None:
        """An absent winner sets no bit, in a word of its own."""
        for j in group:
            present = self._present(j)
            reduce_into(words + pick(present, self.numbers[j], thread()) * 4, pick(present, self._digit(j, shift), 0), "or.b32")

    @cute.jit
    def _count_bits(self, words: Int32, prefixes: Int32) -> None:
        first, running = thread() * self.own_words, [Int32(0)] * (self.own_words + 1)
        if first < prefixes:
            running = self._running_bits(words + first * 4)
        before = running_total(self.block, running[-1]) - running[-1]
        if first < prefixes:
            self._store_counts(self.counts + first * 2, before, running)

    def _running_bits(self, address: Int32) -> list[Int32]:
        words = [word for offset in range(0, 4 * self.own_words, 16) for word in load_words(address + offset, 4)]
        return list(accumulate(map(count_bits, words), initial=Int32(0)))

    def _store_counts(self, address: Int32, before: Int32, running: list[Int32]) -> None:
        pairs = [before * 0x10001 + running[j] + (running[j + 1] << 16) for j in range(0, self.own_words, 2)]
        for j in range(0, len(pairs), 4):
            store(address + 4 * j, *pairs[j : j + 4])

    def _descend(self, group: range, words: Int32, shift: Int32) -> None:
        numbers = [pick(self._present(j), self.numbers[j], 0) for j in group]
        loaded = [(load(self.counts + number * 2, element="u16"), load(words + number * 4)) for number in numbers]
        for j, (before, word) in zip(group, loaded, strict=True):
            self.numbers[j] = before + count_bits(word & (self._digit(j, shift) - 1))

    def _place(self, group: range) -> None:
        for j in group:
            position = Int32(self.keys[j]) & ((Int32(1) << self.position_bits) - 1)
            store(self.block.winners + self.numbers[j] * 4, position, when=self._present(j))


def _group(first: int) -> range:
    return range(first, first + _GROUP)


def _shifted(key: Any, shift: Int32) -> Any:
    return key >> shift if isinstance(key, Int32) else Uint64(key) >> Uint64(shift)
