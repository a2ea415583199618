"""Checks and times the contenders of a list of cells. A cell is one problem that every contender solves."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar, NamedTuple

import torch

from .floor import Rates, Work
from .peers import Peers
from .timing import Call, Turns, capture

OURS, TORCH = "ours", "torch"
SEEDS = (0, 1)  # two inputs take turns, so that no call finds what the one before left behind
CELLS_PER_BATCH = 12  # whose inputs are alive at once, to share a profiler session
MEMORY_SHARE = 0.15  # a batch also ends once it holds this much of the GPU's memory


@dataclass(frozen=True)
class Bench:
    """Where and how cells are measured."""

    device: torch.device
    timer: Callable[[Sequence[Turns]], list[float]]
    rates: Rates
    peers: Peers | None = None


@dataclass
class Record:
    """What one cell showed."""

    group: str
    cell: str
    shape: dict[str, Any]  # the cell's fields
    us: dict[str, float] = field(default_factory=dict)  # by contender
    floor_us: float | None = None
    wrong: list[str] = field(default_factory=list)  # contenders
    error: str | None = None
    figures: dict[str, float] = field(default_factory=dict)  # whatever else a suite measures

    @property
    def right(self) -> bool:
        return self.error is None and not self.wrong


class Contender(NamedTuple):
    call: Call
    is_right: Callable[[torch.Tensor], bool]


class Problem:
    """One seed's inputs and expected result. Every tensor that a call reads or a check needs is an attribute."""

    def contenders(self, peers: Peers | None) -> Mapping[str, Contender]:
        raise NotImplementedError

    def work(self) -> Work | None:
        return None

    def spoil_output(self) -> None:
        """So that a call which writes nothing cannot pass on the result of the one before."""
        raise NotImplementedError

    def solved_by(self, contender: Contender) -> bool:
        self.spoil_output()
        return contender.is_right(contender.call())


@dataclass(frozen=True)
class Cell:
    group: str
    timings: ClassVar[int] = 1  # of each contender, in turns; their median counts

    def signatures(self) -> list[Any]:
        """What `cute_topk.warmup` must build for it."""
        raise NotImplementedError

    def problem(self, seed: int, device: torch.device) -> Problem:
        raise NotImplementedError

    def contenders(self, problem: Problem, peers: Peers | None) -> Mapping[str, Contender]:
        return problem.contenders(peers)

    def record(self, **findings: Any) -> Record:
        shape = {name: value for name, value in asdict(self).items() if name != "group"}
        return Record(self.group, str(self), shape, **findings)


class Trial:
    """A cell whose inputs are built and whose contenders have each run, and been checked, on every input."""

    def __init__(self, cell: Cell, bench: Bench) -> None:
        self.cell, self.bench = cell, bench
        self.problems, self.contenders, self.wrong = [], [], set()
        for seed in SEEDS:
            torch.manual_seed(seed)
            problem = cell.problem(seed, bench.device)
            contenders = cell.contenders(problem, bench.peers)
            self.wrong |= {name for name, contender in contenders.items() if not problem.solved_by(contender)}
            self.problems.append(problem)
            self.contenders.append(contenders)
        self.turns = {name: [own[name].call for own in self.contenders] for name in self.contenders[0]}
        self.to_time = list(self.turns.values()) * cell.timings

    def finish(self, times: Sequence[float]) -> Record:
        work = self.problems[0].work()
        if OURS in self.turns and not self._right_on_new_data():
            self.wrong.add(OURS)
        us = {name: round(statistics.median(times[first :: len(self.turns)]), 3) for first, name in enumerate(self.turns)}
        if work is None:
            return self.cell.record(us=us, wrong=sorted(self.wrong))
        figures = {"least_us_for_bytes": round(work.bytes / self.bench.rates.bytes_per_us, 3), "flops": work.flops + work.fp8_flops}
        return self.cell.record(us=us, wrong=sorted(self.wrong), floor_us=round(self.bench.rates.floor_us(work), 3), figures=figures)

    def _right_on_new_data(self) -> bool:
        """Capture our call on one input, overwrite that input with the other, and replay."""
        (problem, other), ours = self.problems, self.contenders[0][OURS]
        if self.bench.device.type == "cuda":
            graph, result = capture(ours.call)
            ours = Contender(graph.replay, lambda _: self.contenders[0][OURS].is_right(result))
        for name, tensor in vars(problem).items():
            if isinstance(tensor, torch.Tensor):
                tensor.copy_(getattr(other, name))
        return problem.solved_by(ours)


def compare(cells: Iterable[Cell], bench: Bench) -> Iterator[Record]:
    """A record for each cell, in order. A cell that raises gets a record that says so, and the others go on."""
    batch: list[Trial] = []
    for cell in cells:
        failure = None
        try:
            batch.append(Trial(cell, bench))
        except Exception as error:
            failure = cell.record(error=repr(error))
        if failure or len(batch) == CELLS_PER_BATCH or _is_crowded(bench.device):
            yield from _time(batch, bench)
            batch = []
        if failure:
            yield failure
    yield from _time(batch, bench)


def _is_crowded(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.memory_allocated(device) > MEMORY_SHARE * torch.cuda.get_device_properties(device).total_memory


def _time(batch: list[Trial], bench: Bench) -> list[Record]:
    """Time a batch at once. If that fails, time its cells one by one, to find the one at fault."""
    try:
        times = iter(bench.timer([turns for trial in batch for turns in trial.to_time]))
        return [trial.finish([next(times) for _ in trial.to_time]) for trial in batch]
    except Exception as error:
        if len(batch) == 1:
            return [batch[0].cell.record(error=repr(error))]
    return [record for trial in batch for record in _time([trial], bench)]
