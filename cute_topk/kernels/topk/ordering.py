"""Putting a row's winners in order, in the team's leader.

No two winners have the same sort key, so a winner's slot is the number of smaller keys. Those are counted five bits at a time,
in a trie: each prefix that occurs has one word, with a bit set for each way in which it continues. A running count of the set
bits numbers the longer prefixes in order. Unlike a bucket sort, this takes as long for clustered winners as for scattered ones.
"""

from typing import Any

from cutlass import Int32, Int64, Uint64, const_expr, cute, range_constexpr

from ..primitives.arithmetic import count_bits, divide, larger, pick, top_bit
from ..primitives.memory import load, load_if, load_words_if, set_bits, store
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
_GROUP = 4  # winners that a thread handles side by side


@cute.jit
def put_in_order(block: Block, team: Team, job: Job, share: Share) -> Share:
    """Afterwards the leader has the whole row, and the others nothing."""
    source, count = block.winners, pick(job.length < block.k, job.length, block.k)
    if const_expr(team.possible):
        if team.size > 1:
            source = block.winners + GATHERED_AT
            for i in range(thread(), share.count, block.threads, unroll=1):
                team.give_leader(source + (share.first + i) * 4, WINNERS_BARRIER, load(block.winners + i * 4))
    leads = Int32(team.rank) == team.leader
    if leads & (count > 0):
        trie = _Trie(block, job, count)
        trie.clear()
        if const_expr(team.possible):
            if team.size > 1:
                team.await_gifts(WINNERS_BARRIER, count * 4)
        trie.sort(source)
    return Share(Int32(0), pick(leads, block.k, 0))


class _Trie(Fixed):
    """A thread keeps winners `thread + j * threads` in registers. The words and their running counts lie where the list was."""

    def __init__(self, block: Block, job: Job, count: Int32) -> None:
        self.block, self.job, self.count = block, job, count
        self.items = LARGEST_SAMPLED_K // block.threads
        self.words, self.counts = block.at.list, block.at.list + 4 * LARGEST_SAMPLED_K
        self.position_bits = top_bit(job.length - 1 | 1) + 1
        self.score_bits = 0 if block.config.order == "index" else {"float32": 32, "float16": 19, "bfloat16": 16}[block.config.dtype]
        self.keys = cute.make_rmem_tensor(self.items, Int64 if self.score_bits else Int32)
        self.numbers = cute.make_rmem_tensor(self.items, Int32)

    def clear(self) -> None:
        for first in range(0, LARGEST_SAMPLED_K, 4 * self.block.threads):
            store(self.words + (first + 4 * thread()) * 4, 0, 0, 0, 0)

    @cute.jit
    def sort(self, source: Int32) -> None:
        bits = self.position_bits + self.score_bits
        levels = divide(larger(bits - _ROOT_BITS, 1) + _DIGIT_BITS - 1, _DIGIT_BITS)
        self.keys.fill(0)
        self.numbers.fill(0)
        self._for_each(self._load, source, levels * _DIGIT_BITS)
        prefixes = Int32(1) << larger(bits - levels * _DIGIT_BITS, 0)
        for level in range(levels, unroll=1):
            shift = (levels - 1 - level) * _DIGIT_BITS
            sync_block()
            self._for_each(self._insert, shift)
            sync_block()
            self._count_bits(prefixes)
            sync_block()
            self._for_each(self._descend, shift)
            sync_block()
            self.clear()
            prefixes = self.count
        self._for_each(self._place)
        sync_block()

    @cute.jit
    def _for_each(self, step: Any, *arguments: Any) -> None:
        for first in range_constexpr(0, self.items, _GROUP):
            if (thread() & -32) + first * self.block.threads < self.count:
                step(_group(first), *arguments)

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

    def _insert(self, group: range, shift: Int32) -> None:
        for j in group:
            set_bits(self.words + self.numbers[j] * 4, self._digit(j, shift), when=self._present(j))

    def _count_bits(self, prefixes: Int32) -> None:
        first = thread() * self.items
        vectors = [load_words_if(first + j < prefixes, self.words + (first + j) * 4, 4) for j in range(0, self.items, 4)]
        counts = [count_bits(word) for vector in vectors for word in vector]
        running = [running_total(self.block, sum(counts)) - sum(counts)]
        for count in counts[:-1]:
            running.append(running[-1] + count)
        for j in range(0, self.items, 4):
            store(self.counts + (first + j) * 4, *running[j : j + 4], when=first + j < prefixes)

    def _descend(self, group: range, shift: Int32) -> None:
        places = [pick(self._present(j), self.numbers[j], 0) * 4 for j in group]
        loaded = [(load(self.counts + place), load(self.words + place)) for place in places]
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
