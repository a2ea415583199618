"""Finding a row's winners.

- A row of at most k scores is taken whole.
- A short row is copied to shared memory, and is its own candidates.
- A long row is read once. A sample gives a floor (`sample`), and the candidates are the scores that reach it (`survivors`). They
  stay spread over a cluster (`team`), or go to the last of the row's dealt blocks (`merge`).
- For large k the candidates are the row itself, read again for each pass.

One histogram of the candidates (`threshold`) nearly always lets the winners be placed (`placement`). If not, `narrowing` does.
They are then put in order, if the caller asked for one (`ordering`), and written (`output`).
"""

from functools import partial
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, cute

from ..primitives.arithmetic import where
from ..primitives.cluster import cluster_wait
from ..primitives.memory import prefetch, store
from ..primitives.threads import sync_block, sync_warp, thread, trap
from .arguments import Event, OnNan
from .assignment import Job
from .block import Block
from .candidates import ListOrRow, ResidentRow, RowFrom, StreamedRow, Survivors
from .config import FINALISTS, TEAM_BINS
from .histogram import Scale, spread
from .merge import header_of, merge, merge_rest
from .narrowing import Range, narrow
from .ordering import prepare_order, put_in_order
from .output import EarlyEntries, prefetch_table, with_table, write
from .placement import enter_sorted_finalists, place_by_bin, place_by_range, settle
from .sample import Jitter, draw, estimate, glimpse, survivors_scale
from .scores import INFINITY_KEY, lowest_standing
from .stream import Ring
from .survivors import Sieve, collect
from .team import Split, Team
from .threshold import Bin, any_will_do, in_resident_row, in_streamed_row, in_survivors, with_floor
from .trimming import make_room

_CROWD = 8192  # survivors in one bin, beyond which narrowing is quicker after each block has trimmed its list


@cute.jit
def select(block: Block, job: Job, noise: Jitter, exchanges: Any) -> None:
    """The rare paths end in a copy of `_finish` of their own.

    That puts them behind all the usual code, and a launch brings only a kernel's first 64 KiB into the instruction caches.
    """
    assigned, found, count, resident = job, Bin.unknown(), job.length, job.length <= block.division.unsampled
    if job.length <= block.k:
        found = _take_all(block, job)
    elif resident:
        job, found = _from_resident_row(block, job)
    else:
        job, count, found = _from_survivors(block, job, noise, exchanges)

    if job.part < job.parts:
        team, settled = Team(block, job, exchanges), found.settles(block)
        if settled:
            _finish(block, team, job, ListOrRow(block, job, count, resident), found.split, any_will_do(block, found.split, found.tied))
        else:
            enough, crowded = found.split.members >= found.split.wanted, ~resident & (found.split.members > _CROWD)
            if ~enough:
                count = _start_again(block, job)
            elif ~resident & (count > block.config.capacity):
                count = merge_rest(block, assigned, count)
            if (crowded | ~enough) & (count > block.k + _CROWD // 2):
                _, count = make_room(block, count)
            candidates = ListOrRow(block, job, count, resident)
            _finish(block, team, job, candidates, *_narrow_and_place(block, team, candidates, found, enough & ~crowded))


@cute.jit
def select_many(block: Block, job: Job, exchanges: Any) -> None:
    """`select` for large k."""
    row, team, found = StreamedRow(block, job), Team(block, job, exchanges), Bin.unknown()
    if job.length <= block.k:
        found = _take_all(block, job)
    else:
        score = glimpse(block, job)
        _meet_cluster(team)
        found = in_streamed_row(block, team, row, Scale.spanning(*spread(block, score, score, block.config.warps), TEAM_BINS - 1))
        _place_if_settled(block, team, row, found)
    split, unranked = found.split, any_will_do(block, found.split, found.tied)
    candidates = RowFrom(row, where(found.counted, found.lower, float("-inf")))
    if ~found.settles(block):
        split, unranked = _narrow_and_place(block, team, candidates, found, Boolean(True))
    _finish(block, team, job, candidates, split, unranked)


@cute.jit
def _take_all(block: Block, job: Job) -> Bin:
    """Places the row's positions and then empty slots, as k winners above an empty bin."""
    for i in cutlass.range(thread(), block.k, block.threads, unroll=1):
        store(block.winners + i * 4, where(i < job.length, i, -1))
    return Bin.unknown()._replace(split=Split.uncounted(Int32(0))._replace(members=Int32(0), own_winners=block.k), counted=Boolean(True))


def _finish(block: Block, team: Team, job: Job, candidates: Any, split: Split, unranked: Boolean) -> None:
    spoiled = _apply_nan_rule(block, team, job, candidates)
    sync_block()
    block.mark("placed")
    if block.config.order:
        prepare_order(block, team)
    early = EarlyEntries(block, job)
    share = settle(block, team, split, unranked, partial(early.fetch, split.own_winners))
    if block.config.order:
        share = put_in_order(block, team, job, share)
    write(block, job, share, spoiled, early)
    block.mark("written")


def _from_resident_row(block: Block, job: Job) -> tuple[Job, Bin]:
    row = ResidentRow(block, job)
    row.copy()
    job = with_table(block, job)
    prefetch_table(job)
    low, high = row.glimpse()
    block.mark("sampled")
    scale = Scale.spanning(*spread(block, low, high, block.config.warps), block.threads - 1)
    block.mark("floor")
    found = in_resident_row(block, row, scale)
    _place_if_settled(block, Team(block), row, found)
    return job, found


@cute.jit
def _place_if_settled(block: Block, team: Team, row: Any, found: Bin) -> None:
    block.mark("threshold")
    if found.settles(block):
        place_by_bin(block, team, row, found, any_will_do(block, found.split, found.tied))


@cute.jit
def _from_survivors(block: Block, job: Job, noise: Jitter, exchanges: Any) -> tuple[Job, Int32, Bin]:
    team, division = Team(block, job, exchanges), block.division
    draws = draw(block, job, where(team.together, division.team_sample_span, division.sample_span), noise)
    ring = Ring(block, job)
    start = ring.fill()
    job = with_table(block, job)
    prefetch(header_of(block, job), when=job.dealt & (thread() == 0))
    _meet_cluster(team)

    sieve, floor = estimate(block, job, noise, draws, ring)
    block.mark("floor")
    count = collect(block, ring, start, sieve, where(job.dealt, division.quota, block.config.capacity))
    block.mark("filtered")
    prefetch_table(job)  # any sooner, and a long row would push it out again
    if job.dealt:
        last, count = merge(block, job, count)
        job = job._replace(part=Int32(0), parts=Int32(last), dealt=Boolean(False))
    block.mark("merged")

    found = Bin.unknown()
    if (job.part < job.parts) & (count <= block.config.capacity):
        survivors, scale = Survivors(block, count), survivors_scale(block)
        depth, found = in_survivors(block, team, survivors, scale, floor)
        block.mark("threshold")
        if found.settles(block):
            enter_sorted_finalists(block, team, survivors, found.split, any_will_do(block, found.split, found.tied))
        else:
            found = with_floor(found, depth, scale, floor)
    return job, count, found


@cute.jit
def _meet_cluster(team: Team) -> None:
    if team.together:
        sync_warp()
        cluster_wait()


def _start_again(block: Block, job: Job) -> Int32:
    """The last resort, after a floor that fewer than k scores reached: read the row with none. Returns the list's new length."""
    block.note(Event.TOO_FEW)
    store(block.listed, 0, when=thread() == 0)
    sync_block()
    ring = Ring(block, job)
    return collect(block, ring, ring.fill(), Sieve.at(lowest_standing(-INFINITY_KEY), ring.chunks), Int32(block.config.capacity))


@cute.jit
def _narrow_and_place(block: Block, team: Team, candidates: Any, found: Bin, same_candidates: Boolean) -> tuple[Split, Boolean]:
    block.note(Event.NARROWED)
    span = Range.everything(block.k)
    if found.counted & same_candidates:
        span = Range.of(found)
    span = narrow(block, team, candidates, span, FINALISTS, block.config.order is None)
    unranked = any_will_do(block, span.split, span.is_tied())
    place_by_range(block, team, candidates, span, unranked)
    return span.split, unranked


@cute.jit
def _apply_nan_rule(block: Block, team: Team, job: Job, candidates: Any) -> Boolean:
    """A NaN is the greatest score, so the candidates include one if the row does."""
    spoiled = Boolean(False)
    if (block.problem.on_nan != OnNan.LARGEST.value) & (job.length > block.k):
        spoiled = team.any(candidates.fold(_or_nan, Boolean(False)))
        if spoiled & (block.problem.on_nan == OnNan.ABORT.value):
            trap()
    return spoiled


def _or_nan(seen: Boolean, score: Float32, position: Int32) -> Boolean:
    return seen | ~(score == score)
