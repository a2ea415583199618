"""Guessing a floor that k scores almost surely reach, and not many more.

Every block of a row draws the same sample: one vector from a random place in each of many equal strata. The places come from a
seed that is new for each launch, so no input is unlucky for long. A bad guess costs time and never changes the result.
"""

from typing import NamedTuple

from cutlass import Float32, Int32, Int64, cute

from ..primitives.arithmetic import divide, fmax, larger, multiply_high, pick, reciprocal, shift_right, smaller, square_root, top_bit, widen
from ..primitives.memory import await_copies, commit_copies, copy_async, load, load_words
from ..primitives.threads import thread
from .arguments import Event
from .assignment import Job
from .block import Block
from .candidates import Samples
from .histogram import Scale, count, cross, spread
from .scores import lowest_standing, unpacked
from .team import Team
from .threshold import Threshold, narrow

# A count with this many deviations and this many more than its mean comes up about once in 100,000 rows.
_DEVIATIONS, _EXTRA = 4.0, 3.5
_BOTH_HALVES = -0x7FFF8000  # the top bit of each


class Draws(NamedTuple):
    count: Int32  # a power of two; each covers one section of the row
    section: Int32  # its length in vectors


class Guess(NamedTuple):
    floor: Int64  # a standing
    low: Float32  # the k-th score should lie between these two
    high: Float32


def _scrambled(word: Int32) -> Int32:
    word = (word ^ shift_right(word, 16)) * 0x21F0AAAD
    return (word ^ shift_right(word, 15)) * 0x735A2D97


@cute.jit
def draw(block: Block, job: Job, span: Int32, attempt: Int32) -> Draws:
    """Start fetching the sample into the list, as one group of copies. It comes from the whole vectors after the row's first."""
    config = block.config
    halvings = smaller(top_bit((job.length - 1) >> span) + 1, config.most_draws.bit_length() - 1)
    section = (divide(job.length, config.vector_scores) - 1) >> halvings
    bits = block.threads.bit_length() - 1
    noise = block.seed + (job.row * 3 + attempt << 16) + (thread() << 4)
    for n in range(Int32(1) << halvings, unroll=1):
        point = thread() << 32 - bits | shift_right(_scrambled(noise + n), bits)
        vector = 1 + n * section + multiply_high(point, section)
        copy_async(block.at.list + (n * block.threads + thread()) * 16, (job.scores & -16) + widen(vector) * 16)
    commit_copies()
    return Draws(Int32(1) << halvings, section)


@cute.jit
def _read(block: Block, draws: Draws) -> tuple[Float32, Float32, Int32]:
    """The best of all the thread's sampled scores, the best of its vectors' first scores, and the draw that had that one."""
    best, single, single_draw = Float32(float("-inf")), Float32(float("-inf")), Int32(0)
    for n in range(draws.count, unroll=1):
        first, top = _first_and_best(block.config.dtype, load_words(block.at.list + (n * block.threads + thread()) * 16, 4))
        better = ~(first <= single) & (single == single)
        best, single, single_draw = fmax(best, top), pick(better, first, single), pick(better, n, single_draw)
    return best, single, single_draw


def _first_and_best(dtype: str, words: list[Int32]) -> tuple[Float32, Float32]:
    scores = unpacked(dtype, words)
    first = scores[0]
    while len(scores) > 1:
        scores = [fmax(a, b) for a, b in zip(scores[::2], scores[1::2], strict=True)]
    return first, scores[0]


def _safe_rank(block: Block, mean: Float32) -> Int32:
    """So many threads hardly ever hold one of the top k, if `mean` do on average. So the score of that rank is a floor."""
    variance = mean * fmax(1.0 - mean * (1 / block.threads), 0.0)
    return Int32(mean + _DEVIATIONS * square_root(variance) + (_EXTRA + 1))


def _either(best_rank: Int32, single_rank: Int32) -> object:
    """A test of two counts that share a word: has one of them reached its rank?"""
    bias = 0x8000 - best_rank + ((0x8000 - single_rank) << 16)
    return lambda counts: ((counts + bias) & _BOTH_HALVES) != 0


@cute.jit
def estimate(block: Block, job: Job, draws: Draws, later_groups: int) -> Guess:
    """Two safe floors are counted at once, and the higher is taken.

    Each thread's best score gives a tight one if high scores are scattered. One score a vector does if neighbours are alike.
    """
    config = block.config
    mean = Float32(draws.count * block.threads * block.k) * reciprocal(Float32(job.length))
    best_mean = smaller(mean * config.vector_scores, Float32(4.0 * block.threads))
    best_rank, single_rank = _safe_rank(block, best_mean), smaller(_safe_rank(block, mean), block.threads)
    await_copies(later_groups)
    best, single, single_draw = _read(block, draws)
    block.mark("sampled")

    least, greatest = spread(block, single, best)
    scale = Scale.spanning(least, greatest, config.bins - 1)
    count(block, scale.depth(best))
    count(block, scale.depth(single), weight=0x10000)
    # The ceiling only places the selection's bins. A quarter of the mean is rarely too low.
    floor, ceiling = cross(block, _either(best_rank, single_rank), _either(Int32(best_mean * 0.25) + 1, Int32(mean * 0.25) + 1))
    lowest = lowest_standing(scale.keys(floor.depth)[0])

    # Where the bin holds far more than was asked for, as on a plateau, the floor moves up within it, and even within one score.
    if _either(2 * best_rank + 8, 2 * single_rank + 4)(floor.above + floor.inside) | (floor.depth == scale.deepest):
        block.note(Event.CROWDED_SAMPLE)
        stratum_end = single_draw * draws.section + divide(draws.section, block.threads) * (thread() + 1) + thread() + 2
        samples = Samples(single, stratum_end * config.vector_scores)
        lowest = larger(lowest, narrow(block, Team(block), samples, Threshold.everything(single_rank), 2).low)
    return Guess(lowest, scale.lower_edge(floor.depth), scale.lower_edge(ceiling.depth - 1))


def glimpse(block: Block, job: Job) -> Float32:
    """One score for each thread, evenly spaced."""
    config = block.config
    position = multiply_high(thread() << 33 - block.threads.bit_length(), job.length)
    return unpacked(config.dtype, [load(job.scores + widen(position) * config.score_bytes, element=config.element)])[0]
