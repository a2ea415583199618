"""Exact row-wise top-k in one launch.

Each block is assigned a row (`assignment`), finds the winners' positions in one of four ways, orders them if asked to (`ordering`)
and writes them (`output`):

- A row of at most k scores is taken whole.
- A short row is copied to shared memory, and selected from there (`threshold`, `placement`).
- A long row is read once. A sample gives a floor (`sample`), the scores that reach it are listed (`survivors`), and the
  selection runs over the lists: across a cluster (`team`), or in the last of the row's dealt blocks (`merge`).
- For large k the selection runs over the row itself.
"""

from typing import Any

from cutlass import Boolean, Int32, const_expr, cute

from ..primitives.arithmetic import pick
from ..primitives.cluster import await_cluster
from ..primitives.memory import prefetch, store
from ..primitives.threads import admit_next_kernel, await_previous_kernel, sync_block, sync_warp, thread, trap
from .arguments import Arguments, Event, OnNan
from .assignment import Job, assign
from .block import Block
from .candidates import ResidentRow, StreamedRow, Survivors
from .config import TopKConfig
from .histogram import Scale, clear_bins, spread
from .merge import header_of, merge
from .ordering import put_in_order
from .output import prefetch_table, write
from .placement import Share, place
from .sample import draw, estimate, glimpse
from .scores import INFINITY_KEY, NAN_KEY, key_in, lowest_standing, score_of
from .stream import Ring
from .survivors import collect
from .team import Team, prepare_cluster
from .threshold import Threshold, first_round, survey

_SAMPLED_ATTEMPTS = 2  # after so many floors that were too high, the last resort is to start with none


@cute.jit
def top_k(config: TopKConfig, arguments: Arguments) -> None:
    block = Block(config, arguments)
    exchanges = cute.make_rmem_tensor(1, Int32)
    exchanges[0] = 0
    clear_bins(block)
    store(block.at.listed, 0, 0, 0, 0, when=thread() == 0)
    if const_expr(config.teams):
        prepare_cluster(block)
    if const_expr(config.modern):
        await_previous_kernel()
        admit_next_kernel()
    block.mark("started")

    job = assign(block)
    block.mark("assigned")
    if job.part < job.parts:
        share, spoiled, working = Share(Int32(0), block.k), Boolean(False), Boolean(True)
        if job.length <= block.k:
            _take_all(block, job)
        elif const_expr(not config.capacity):
            share, spoiled = _select_streaming(block, job, exchanges)
        elif job.length <= block.division.unsampled:
            share, spoiled = _select_resident(block, job)
        else:
            job, working, share, spoiled = _select_sampled(block, job, exchanges)
        if working:
            if const_expr(config.order is not None):
                share = put_in_order(block, Team(block, job), job, share)
            write(block, job, share, spoiled)
            block.mark("written")


@cute.jit
def _take_all(block: Block, job: Job) -> None:
    """A thread reads back only what it stores here."""
    for i in range(thread(), block.k, block.threads, unroll=1):
        store(block.winners + i * 4, pick(i < job.length, i, -1))


def _select_resident(block: Block, job: Job) -> tuple[Share, Boolean]:
    row, team = ResidentRow(block, job), Team(block)
    row.copy()
    prefetch_table(block, job)
    score, present = row.glimpse()
    block.mark("sampled")
    scale = Scale.spanning(*spread(block, score, score, present), team.bins - 1)
    block.mark("floor")
    return _finish(block, team, row, first_round(block, team, row, scale))


def _select_streaming(block: Block, job: Job, exchanges: Any) -> tuple[Share, Boolean]:
    row, team, score = StreamedRow(block, job), Team(block, job, exchanges), glimpse(block, job)
    _meet_cluster(block, team, Boolean(True))
    scale = Scale.spanning(*spread(block, score, score), team.bins - 1)
    return _finish(block, team, row, first_round(block, team, row, scale))


@cute.jit
def _select_sampled(block: Block, job: Job, exchanges: Any) -> tuple[Job, Boolean, Share, Boolean]:
    """Returns the job as it ended, whether this block has a part in the result, and that part."""
    attempt, count, threshold = Int32(0), Int32(0), Threshold.everything(block.k)
    working, short = Boolean(True), Boolean(True)
    while working & short:
        team, ring = Team(block, job, exchanges), Ring(block, job)
        span = pick(Int32(team.size) > 1, block.division.team_sample_span, block.division.sample_span)
        draws = draw(block, job, span, attempt)
        ring.fill()
        prefetch_table(block, job)
        prefetch(header_of(block, job), when=job.dealt & (thread() == 0))
        _meet_cluster(block, team, attempt == 0)

        guess = estimate(block, job, draws, ring.stages)
        floor = pick(attempt < _SAMPLED_ATTEMPTS, guess.floor, lowest_standing(-INFINITY_KEY))
        block.mark("floor")
        count = collect(block, ring, floor, pick(job.dealt, block.division.quota, block.config.capacity))
        block.mark("filtered")
        if job.dealt:
            working, count = merge(block, job, count)
            job = job._replace(part=Int32(0), parts=Int32(1), dealt=Boolean(False))
        block.mark("merged")

        if working:
            scale = Scale.spanning(guess.low, guess.high, team.bins - 2)
            threshold = first_round(block, team, Survivors(block, count), scale, score_of(key_in(floor)))
            short = threshold.members < threshold.wanted
            if short:
                attempt += 1
                block.note(Event.TOO_FEW)
                block.note(Event.LAST_RESORT, attempt == _SAMPLED_ATTEMPTS)
                store(block.listed, 0, when=thread() == 0)

    share, spoiled = Share(Int32(0), Int32(0)), Boolean(False)
    if working:
        share, spoiled = _finish(block, Team(block, job, exchanges), Survivors(block, count), threshold)
    return job, working, share, spoiled


@cute.jit
def _meet_cluster(block: Block, team: Team, first_time: Boolean) -> None:
    if const_expr(team.possible):
        if (team.size > 1) & first_time:
            sync_warp()
            await_cluster()


@cute.jit
def _finish(block: Block, team: Team, candidates: Any, threshold: Threshold) -> tuple[Share, Boolean]:
    """Also applies `on_nan`: a NaN is the greatest score, so the candidates include one if the row does."""
    spoiled = Boolean(False)
    if block.problem.on_nan != OnNan.LARGEST.value:
        spoiled = key_in(survey(team, candidates, Threshold.everything(block.k))[1]) == NAN_KEY
        if spoiled & (block.problem.on_nan == OnNan.ABORT.value):
            trap()
        sync_block()
    return place(block, team, candidates, threshold), spoiled
