"""Guessing a floor that k scores almost surely reach, and not many more.

Every block of a row takes the same sample. Each *draw* covers one section of the row, in which every sampler thread has a stratum
and takes a few adjacent scores from a random place in it. The places come from a seed that is new for each launch, so no input is
unlucky for long. A bad guess costs time and never changes the result.
"""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from ..primitives.arithmetic import (
    INT_MAX,
    bfind,
    divide,
    fmax,
    fmin,
    join_words,
    minimum,
    mul_hi,
    rcp,
    shift_right,
    sqrt,
    to_u64,
    where,
)
from ..primitives.asm import as_float, pin
from ..primitives.memory import cp_async_64b, cp_async_commit, cp_async_wait, load, load_words, store
from ..primitives.threads import count_in_block, lane, sync_block, sync_warp, thread, warp
from .arguments import Event
from .assignment import Job
from .block import Block
from .candidates import Samples
from .config import SAMPLE_VECTORS, SAMPLERS, SCRAMBLE, TEAM_BINS
from .histogram import Scale, accumulate, count, running_total, spread
from .narrowing import Range, narrow
from .scores import bound_above, greater, greatest_score, greatest_word, key_in, key_of, score_of, unpacked
from .stream import Ring
from .survivors import Sieve
from .team import Team

# A count with this many deviations and this many more than its mean comes up about once in 100,000 rows.
_DEVIATIONS, _EXTRA = 4.0, 3.5
_BOTH_HALVES = -0x7FFF8000  # the top bit of each
_STRATUM_BITS, _WARPS, _TAKEN_BYTES = SAMPLERS.bit_length() - 1, SAMPLERS // 32, 16 * SAMPLE_VECTORS
_FLOOR, _BINS, _SCALE = 0, 16, 32  # offsets in `at.guess`


class Jitter(NamedTuple):
    places: list[Int32]  # a random word for each of `_strata`
    single: Int32  # which of the scores that the thread takes is its single one, in bytes


class Draws(NamedTuple):
    count: Int32  # a power of two
    section: Int32  # its length, in what a thread takes at once


def _strata() -> list[Int32]:
    """Those that this thread fetches from. Adjacent lanes fetch adjacent vectors, which then cost one request."""
    return [(thread() & -32) + divide(lane() + 32 * n, SAMPLE_VECTORS) for n in range(SAMPLE_VECTORS)]


def jitter(block: Block) -> Jitter:
    def scrambled(number: Int32) -> Int32:
        word = (block.seed + number) * SCRAMBLE[0]
        return (word ^ shift_right(word, 15)) * SCRAMBLE[1]

    single = mul_hi(scrambled(~thread()), _TAKEN_BYTES) & -block.config.score_bytes
    *places, single = pin([*map(scrambled, _strata()), single])
    return Jitter(places, single)


@cute.jit
def draw(block: Block, job: Job, span: Int32, noise: Jitter) -> Draws:
    """Start fetching the sample into the list, as one group of copies. It avoids the row's first and last vectors."""
    config, draws = block.config, Draws(Int32(0), Int32(0))
    if thread() < SAMPLERS:
        halvings = minimum(bfind((job.length - 1) >> span) + 1, config.most_draws.bit_length() - 1)
        draws = Draws(Int32(1) << halvings, (divide(job.length, _TAKEN_BYTES // config.score_bytes) - 2) >> halvings)
        for n in cutlass.range(draws.count, unroll=1):
            _fetch(block, job, draws, noise, n)
    cp_async_commit()
    sync_block()  # or some samples would queue behind the other warps' far larger loads
    return draws


def _fetch(block: Block, job: Job, draws: Draws, noise: Jitter, n: Int32) -> None:
    source = (job.scores & -16) + to_u64(_TAKEN_BYTES + 16 * (thread() & SAMPLE_VECTORS - 1))
    for i, (stratum, word) in enumerate(zip(_strata(), noise.places, strict=True)):
        point = stratum << 32 - _STRATUM_BITS | shift_right(word * (2 * n + 1), _STRATUM_BITS)
        place = mul_hi(point, draws.section) + n * draws.section
        target = block.at.list + (n * SAMPLERS + (thread() & -32)) * _TAKEN_BYTES + (32 * i + lane()) * 16
        cp_async_64b(target, source + to_u64(place) * _TAKEN_BYTES)


def _taken_at(block: Block, n: Int32) -> Int32:
    return block.at.list + (n * SAMPLERS + thread()) * _TAKEN_BYTES


def _single(block: Block, noise: Jitter, n: Int32) -> Float32:
    return unpacked(block.config.dtype, [load(_taken_at(block, n) + noise.single, element=block.config.element)])[0]


def _taken(block: Block, n: Int32) -> list[Int32]:
    return [word for offset in range(0, _TAKEN_BYTES, 16) for word in load_words(_taken_at(block, n) + offset, 4)]


@cute.jit
def estimate(block: Block, job: Job, noise: Jitter, draws: Draws, ring: Ring) -> tuple[Sieve, Float32]:
    """Returns the floor as a sieve and as a score. `survivors_scale` is ready after the next barrier."""
    first = single = Float32(float("-inf"))
    if thread() < SAMPLERS:
        first, single = _count_samples(block, job, noise, draws, ring.stages)
    else:
        _keep_step()
    sync_block()
    bound, edge, crowded_rank, depth = load_words(block.at.guess + _FLOOR, 4)
    floor, sieve = as_float(edge), Sieve.above(bound, ring.chunks)
    if warp() == block.config.warps - 1:  # of a short share, this warp has the least to filter
        width, ceiling = load_words(block.at.guess + _BINS, 2)
        store(block.at.guess + _SCALE, *Scale.zoomed(floor, as_float(width), depth - ceiling + 1)[:3], 0, when=lane() == 0)
    if crowded_rank != 0:
        standing = _within_bin(block, crowded_rank, first, single, floor, depth < SAMPLERS - 1)
        floor, sieve = score_of(key_in(standing)), Sieve.at(standing, ring.chunks)
    return sieve, floor


def _keep_step() -> None:
    """The barriers of `spread` and `accumulate`, for the other warps. With named barriers, racecheck reports hazards across these."""
    for _ in range(3):
        sync_block()


def survivors_scale(block: Block) -> Scale:
    """From the floor to a score that the k-th is rarely above."""
    width, inverse, origin, _ = load_words(block.at.guess + _SCALE, 4, Float32)
    return Scale(width, inverse, origin, TEAM_BINS - 2)


def _safe_rank(mean: Float32) -> Int32:
    """If `mean` threads hold one of the top k on average, this many hardly ever do. So the score of this rank is a floor."""
    return Int32(mean + _DEVIATIONS * sqrt(mean * fmax(1.0 - mean * (1 / SAMPLERS), 0.0)) + (_EXTRA + 1))


def _either(best_rank: Int32, single_rank: Int32) -> Int32:
    """Two counts share a word, that of the best scores in the lower half. Adding this sets a half's top bit if it reaches its rank."""
    return _BOTH_HALVES - best_rank - (single_rank << 16)


def _crosses(before: Int32, through: Int32, ranks: Int32) -> Boolean:
    return (((before + ranks) & _BOTH_HALVES) == 0) & (((through + ranks) & _BOTH_HALVES) != 0)


@cute.jit
def _count_samples(block: Block, job: Job, noise: Jitter, draws: Draws, later_groups: int) -> tuple[Float32, Float32]:
    """Two safe floors are counted at once, and the higher is published. Returns the thread's first single score, and its best.

    Each thread's best score gives a tight floor if high scores are scattered. A single score a draw does if neighbours are alike.
    """
    dtype = block.config.dtype
    single_mean = Float32(draws.count * SAMPLERS * block.k) * rcp(Float32(job.length))
    best_mean = fmin(single_mean * (_TAKEN_BYTES // block.config.score_bytes), 4.0 * SAMPLERS)
    single_rank = minimum(_safe_rank(single_mean), SAMPLERS)
    floor_ranks = _either(_safe_rank(best_mean), single_rank)
    # The ceiling only places the next histogram's bins, and a quarter of the mean is rarely too low for that.
    floor_ranks, ceiling_ranks = pin([floor_ranks, _either(Int32(best_mean * 0.25) + 1, Int32(single_mean * 0.25) + 1)])
    sync_warp()  # keeps that arithmetic ahead of the wait

    cp_async_wait(later_groups)
    sync_warp()
    bests, first = greatest_word(dtype, _taken(block, Int32(0))), _single(block, noise, Int32(0))
    single = first
    for n in cutlass.range(1, draws.count, unroll=1):
        bests, single = greatest_word(dtype, [*_taken(block, n), bests]), greater(single, _single(block, noise, n))
    best = greatest_score(dtype, bests)
    block.mark("sampled")

    least, greatest = spread(block, single, best, _WARPS)
    scale = Scale.spanning(least, greatest, SAMPLERS - 1)
    count(block, scale.address(block.at.bins, best))
    count(block, scale.address(block.at.bins, single), weight=0x10000)
    edge = where(thread() < scale.deepest, scale.lower_edge(thread()), least)
    bound = bound_above(dtype, key_of(edge) - 1)
    before, through = accumulate(block)
    crowded = ((through >> 16) > 2 * single_rank) | (thread() == scale.deepest)
    store(block.at.guess + _FLOOR, bound, edge, where(crowded, single_rank, 0), thread(), when=_crosses(before, through, floor_ranks))
    store(block.at.guess + _BINS, scale.width, thread(), draws.section, 0, when=_crosses(before, through, ceiling_ranks))
    return first, single


@cute.jit
def _within_bin(block: Block, rank: Int32, first: Float32, single: Float32, edge: Float32, edge_is_safe: Boolean) -> Int64:
    """A floor for a bin that holds far more than was asked for.

    That is mostly a plateau at the bin's edge. Its early scores stand highest, so the floor is the position by which the first
    draw has seen enough of them.
    """
    block.note(Event.CROWDED_SAMPLE)
    section = load(block.at.guess + _BINS + 8)
    enough_at = count_in_block(running_total(block, where(first < edge, 0, 1)) < rank)
    cut = enough_at < SAMPLERS
    floor = join_words(where(cut, ~_stratum_end(block, section, enough_at), 0), key_of(edge))
    if (count_in_block(~(single <= edge)) > 2 * rank) | ~(cut | edge_is_safe):
        block.note(Event.NARROWED_SAMPLE)
        placed = (thread() < SAMPLERS) & (key_of(first) == key_of(single))
        samples = Samples(single, where(placed, _stratum_end(block, section, thread()), INT_MAX - thread()))
        floor = narrow(block, Team(block), samples, Range.everything(rank), 2).low
    return floor


def _stratum_end(block: Block, section: Int32, stratum: Int32) -> Int32:
    """A position past all that the first draw can take from it. No two strata have the same."""
    places = Int32(to_u64(section) * to_u64(stratum + 1) >> _STRATUM_BITS)
    return (places + 2) * (_TAKEN_BYTES // block.config.score_bytes) + stratum


def glimpse(block: Block, job: Job) -> Float32:
    """One score for each thread, evenly spaced."""
    config = block.config
    position = mul_hi(thread() * ((1 << 32) // block.threads), job.length)
    return unpacked(config.dtype, [load(job.scores + to_u64(position) * config.score_bytes, element=config.element)])[0]
