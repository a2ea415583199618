"""Guessing a floor that k scores almost surely reach, and not many more.

Every block of a row takes the same sample. Each *draw* covers one section of the row, in which every thread has a stratum and
takes a few adjacent scores from a random place in it. The places come from a seed that is new for each launch, so no input is
unlucky for long. A bad guess costs time and never changes the result.
"""

from typing import NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..primitives.arithmetic import (
    INT_MAX,
    divide,
    fmax,
    fmin,
    join_words,
    multiply_high,
    pick,
    reciprocal,
    shift_right,
    smaller,
    square_root,
    top_bit,
    widen,
)
from ..primitives.asm import rarely
from ..primitives.memory import await_copies, commit_copies, copy_async, copy_sparse_async, load, load_words
from ..primitives.mma import pin
from ..primitives.threads import any_in_block, count_in_block, lane, sync_warp, thread
from .arguments import Event
from .assignment import Job
from .block import Block
from .candidates import Samples
from .config import SCRAMBLE
from .histogram import Scale, accumulate, count, running_total, spread
from .narrowing import Range, narrow
from .scores import greater, greatest_score, greatest_word, key_of, lowest_standing, minus_infinity, unpacked
from .team import Team

# A count with this many deviations and this many more than its mean comes up about once in 100,000 rows.
_DEVIATIONS, _EXTRA = 4.0, 3.5
_BOTH_HALVES = -0x7FFF8000  # the top bit of each


class Jitter(NamedTuple):
    places: list[Int32]  # a random word for each of `_strata`
    single: Int32  # which of the scores that the thread takes is its single one, in bytes


class Draws(NamedTuple):
    count: Int32  # a power of two
    section: Int32  # its length, in what a thread takes at once


class Ranks(NamedTuple):
    """Counts of threads. Two share a word: that of their best scores in the lower half, that of their single scores in the upper."""

    floor: Int32  # added to such a word, sets a half's top bit if its count reaches the rank at which a floor is safe
    ceiling: Int32
    single: Int32  # the upper half's safe rank


class Guess(NamedTuple):
    floor: Int64  # a standing
    scale: Scale  # for the team's histogram of the survivors


def _strata(block: Block) -> list[Int32]:
    """Those that this thread fetches from. Adjacent lanes fetch adjacent vectors, which then cost one request."""
    vectors = block.config.sample_vectors
    return [(thread() & -32) + divide(lane() + 32 * n, vectors) for n in range(vectors)]


def jitter(block: Block) -> Jitter:
    def scrambled(number: Int32) -> Int32:
        word = (block.seed + number) * SCRAMBLE[0]
        return (word ^ shift_right(word, 15)) * SCRAMBLE[1]

    config = block.config
    single = multiply_high(scrambled(~thread()), config.sample_vectors * config.vector_scores) * config.score_bytes
    *places, single = pin([*map(scrambled, _strata(block)), single])
    return Jitter(places, single)


@cute.jit
def draw(block: Block, job: Job, span: Int32, noise: Jitter) -> Draws:
    """Start fetching the sample into the list, as one group of copies. It avoids the row's first and last vector."""
    config = block.config
    halvings = smaller(top_bit((job.length - 1) >> span) + 1, config.most_draws.bit_length() - 1)
    draws = Draws(Int32(1) << halvings, (divide(job.length, config.vector_scores * config.sample_vectors) - 2) >> halvings)
    for n in range(draws.count, unroll=1):
        _fetch(block, job, draws, noise, n)
    commit_copies()
    return draws


def _fetch(block: Block, job: Job, draws: Draws, noise: Jitter, n: Int32) -> None:
    vectors, bits = block.config.sample_vectors, block.threads.bit_length() - 1
    source = (job.scores & -16) + widen(16 * (vectors + (thread() & vectors - 1)))
    for i, (stratum, word) in enumerate(zip(_strata(block), noise.places, strict=True)):
        place = multiply_high(stratum << 32 - bits | shift_right(word * (2 * n + 1), bits), draws.section) + n * draws.section
        target = block.at.list + (n * block.threads + (thread() & -32)) * (16 * vectors) + (32 * i + lane()) * 16
        (copy_sparse_async if block.config.sparse else copy_async)(target, source + widen(place) * (16 * vectors))


def _drawn(block: Block, n: Int32) -> list[Int32]:
    address = block.at.list + (n * block.threads + thread()) * (16 * block.config.sample_vectors)
    return [word for i in range(block.config.sample_vectors) for word in load_words(address + 16 * i, 4)]


def _single(block: Block, noise: Jitter, n: Int32) -> Float32:
    address = block.at.list + (n * block.threads + thread()) * (16 * block.config.sample_vectors) + noise.single
    return unpacked(block.config.dtype, [load(address, element=block.config.element)])[0]


def ranks(block: Block, job: Job, draws: Draws) -> Ranks:
    """If `mean` threads hold one of the top k on average, `safe` hardly ever do. So the score of that rank is a floor."""

    def safe(mean: Float32) -> Int32:
        return Int32(mean + _DEVIATIONS * square_root(mean * fmax(1.0 - mean * (1 / block.threads), 0.0)) + (_EXTRA + 1))

    def either(best: Int32, single: Int32) -> Int32:
        return _BOTH_HALVES - best - (single << 16)

    single_mean = Float32(draws.count * block.threads * block.k) * reciprocal(Float32(job.length))
    best_mean = fmin(single_mean * (block.config.vector_scores * block.config.sample_vectors), 4.0 * block.threads)
    single = smaller(safe(single_mean), block.threads)
    # The ceiling only places the next histogram's bins, and a quarter of the mean is rarely too low for that.
    return Ranks(*pin([either(safe(best_mean), single), either(Int32(best_mean * 0.25) + 1, Int32(single_mean * 0.25) + 1), single]))


@cute.jit
def estimate(block: Block, team: Team, noise: Jitter, draws: Draws, ranks: Ranks, later_groups: int) -> Guess:
    """Two safe floors are counted at once, and the higher is taken.

    Each thread's best score gives a tight one if high scores are scattered. A single score a draw does if neighbours are alike.
    """
    dtype = block.config.dtype
    bests, single = Int32(minus_infinity(dtype)), Float32(float("-inf"))
    await_copies(later_groups)
    sync_warp()
    for n in range(draws.count, unroll=1):
        bests, single = greatest_word(dtype, [*_drawn(block, n), bests]), greater(single, _single(block, noise, n))
    best = greatest_score(dtype, bests)
    block.mark("sampled")

    least, greatest = spread(block, single, best)
    scale = Scale.spanning(least, greatest, block.threads - 1)
    count(block, scale.address(block, best))
    count(block, scale.address(block, single), weight=0x10000)
    through = accumulate(block)
    depth, ceiling = (count_in_block(((through + rank) & _BOTH_HALVES) == 0) for rank in (ranks.floor, ranks.ceiling))
    edge = scale.lower_edge(depth)
    floor = lowest_standing(key_of(edge))
    if rarely(any_in_block((thread() == depth) & (((through >> 16) > 2 * ranks.single) | (thread() == scale.deepest)))):
        closed = depth < scale.deepest
        floor = _within_bin(block, draws, ranks.single, _single(block, noise, Int32(0)), single, pick(closed, edge, least), closed)
    return Guess(floor, scale.zoomed(ceiling, depth, team.bins))


@cute.jit
def _within_bin(block: Block, draws: Draws, rank: Int32, first: Float32, single: Float32, edge: Float32, edge_is_safe: Boolean) -> Int64:
    """A floor for a bin that holds far more than was asked for.

    That is mostly a plateau at the bin's edge. Its early scores stand highest, so the floor is the position by which the first
    draw has seen enough of them.
    """
    block.note(Event.CROWDED_SAMPLE)
    enough_at = count_in_block(running_total(block, pick(first < edge, 0, 1)) < rank)
    cut = enough_at < block.threads
    floor = join_words(pick(cut, ~_stratum_end(block, draws, enough_at), 0), key_of(edge))
    if rarely((count_in_block(~(single <= edge)) > 2 * rank) | ~(cut | edge_is_safe)):
        block.note(Event.NARROWED_SAMPLE)
        position = pick(key_of(first) == key_of(single), _stratum_end(block, draws, thread()), INT_MAX - thread())
        floor = narrow(block, Team(block), Samples(single, position), Range.everything(rank), 2).low
    return floor


def _stratum_end(block: Block, draws: Draws, stratum: Int32) -> Int32:
    """A position past all that the first draw can take from it. No two strata have the same."""
    places = Int32(widen(draws.section) * widen(stratum + 1) >> block.threads.bit_length() - 1)
    return (places + 2) * (block.config.vector_scores * block.config.sample_vectors) + stratum


def glimpse(block: Block, job: Job) -> Float32:
    """One score for each thread, evenly spaced."""
    config = block.config
    position = multiply_high(thread() << 33 - block.threads.bit_length(), job.length)
    return unpacked(config.dtype, [load(job.scores + widen(position) * config.score_bytes, element=config.element)])[0]
