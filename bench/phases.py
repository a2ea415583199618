"""Where top-k's time goes. A build of the kernel that reads the clock after each phase, which itself costs some 50 cycles a time."""

import itertools
from dataclasses import replace

import torch

from cute_topk.kernels.topk.config import PHASES, Choice
from cute_topk.ops.topk import overriding

from .eviction import Evictor
from .forced import build, call_with, choice_for, described
from .suites.suite import Table
from .timing import REPEATS, capture
from .topk import K, M, TopkCell, TopkProblem

CELLS = [
    TopkCell("", "float32", 2048, 1, 8 * K, M),
    TopkCell("", "float32", 2048, 1, 128 * K, M),
    TopkCell("", "float32", 2048, 32, 128 * K, M),
    TopkCell("", "float32", 2048, 32, M, M, "mixed"),
]


def durations(clocks: torch.Tensor) -> dict[str, int]:
    """From `[launches, blocks, phases]` readings, where 0 is none: each phase's median in the block that took longest."""
    elapsed = torch.where(clocks != 0, (clocks.long() - clocks[..., :1]) % (1 << 32), 0)
    slowest = elapsed[torch.arange(len(elapsed)), elapsed[..., -1].argmax(1)].median(0).values.tolist()
    reached = [(phase, time) for phase, time in zip(PHASES, slowest, strict=True) if time or phase == PHASES[0]]
    return {phase: end - start for (_, start), (phase, end) in itertools.pairwise(reached)}


def _clocks(cell: TopkCell, choice: Choice, place: torch.device, evictor: Evictor) -> torch.Tensor:
    problem = TopkProblem(cell, place)
    call, traces = call_with(problem, choice), torch.zeros(REPEATS, 1 + choice.blocks * len(PHASES), dtype=torch.int32, device=place)

    def enqueue() -> None:
        for trace in traces:
            evictor.evict(False)
            with overriding(trace=trace.data_ptr()):
                call()

    graph, _ = capture(enqueue)
    graph.replay()
    traces.zero_()  # another block may end last this time
    graph.replay()
    return traces[:, 1:].view(REPEATS, choice.blocks, -1).cpu()


def phase_table(place: torch.device) -> Table:
    device, evictor = described(place), Evictor()
    evictor.evict(False)
    choices = [choice._replace(config=replace(choice.config, timed=True)) for choice in (choice_for(cell, device) for cell in CELLS)]
    build(choices, device)
    columns = {str(cell): durations(_clocks(cell, choice, place, evictor)) for cell, choice in zip(CELLS, choices, strict=True)}
    return [{"until": phase} | {name: str(times.get(phase, "")) for name, times in columns.items()} for phase in PHASES[1:]]
