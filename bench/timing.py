"""GPU time of a call: CUDA-graph replay, L2 evicted before every call, the median of the profiler's timestamps."""

import contextlib
import functools
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from cute_topk.ops import workspace

from .eviction import CODE_KERNEL, L2_KERNEL, Evictor

Call = Callable[[], Any]
Turns = Sequence[Call]
"""One contender's calls, each on other data. They take turns, back to back."""

REPEATS = 11
ATTEMPTS = 3  # the profiler now and then loses an event
CONTENDERS_PER_SESSION = 100  # shares the cost of starting the profiler, and keeps a session to a few thousand events


class Event(NamedTuple):
    name: str
    start_ns: int
    end_ns: int


def spans(events: Iterable[Event]) -> list[int]:
    """Nanoseconds from the first kernel's start to the last one's end, for each L2 eviction that kernels follow."""
    groups: list[list[Event]] = []
    for event in sorted(events, key=lambda event: event.end_ns):
        if L2_KERNEL in event.name:
            groups.append([event])
        elif groups and CODE_KERNEL not in event.name:
            groups[-1].append(event)
    # A programmatically launched kernel may start while the eviction still runs: that wait is not its time.
    return [own[-1].end_ns - max(eviction.end_ns, min(event.start_ns for event in own)) for eviction, *own in groups if own]


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def capture(call: Call) -> tuple[torch.cuda.CUDAGraph, Any]:
    """The call's graph and result. Unlike `torch.cuda.graph`, this keeps PyTorch's cached memory unless it crowds the GPU."""
    torch.cuda.synchronize()
    free, total = torch.cuda.mem_get_info()
    if free < total // 2:
        torch.cuda.empty_cache()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capture_stream()):
        graph.capture_begin()
        try:
            result = call()
        finally:
            graph.capture_end()
    return graph, result


@contextlib.contextmanager
def headers_given_back() -> Iterator[None]:
    """For graphs that are never replayed after this context.

    Each captured top-k keeps a few zeroed bytes of a slab for good. A benchmark captures far more launches than an engine, and
    once the slab ran out it would be timing a fill before each of them.
    """
    marks = [(pool, pool.next_header) for pool in workspace._pools.values()]
    yield
    for pool, mark in marks:
        pool.next_header = mark


def _profile(graph: torch.cuda.CUDAGraph) -> list[Event]:
    torch.cuda.synchronize()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="torch.profiler")
        with profile(activities=[ProfilerActivity.CUDA]) as session:
            graph.replay()
            torch.cuda.synchronize()
    results: Any = session.profiler
    on_gpu = (event for event in results.kineto_results.events() if event.device_type() == torch.autograd.DeviceType.CUDA)
    return [Event(event.name(), event.start_ns(), event.end_ns()) for event in on_gpu]


class GraphTimer:
    """Microseconds per call for each contender, gaps between a call's kernels included.

    A contender's code stays in the instruction caches from one call to the next, unless `cold_code` is set.
    """

    def __init__(self, cold_code: bool = False) -> None:
        self._evictor, self._cold_code = Evictor(), cold_code
        self._evictor.evict(cold_code)  # loads the kernels outside any capture

    def __call__(self, contenders: Sequence[Turns]) -> list[float]:
        firsts = range(0, len(contenders), CONTENDERS_PER_SESSION)
        return [time for first in firsts for time in self._session(contenders[first : first + CONTENDERS_PER_SESSION])]

    @headers_given_back()
    def _session(self, contenders: Sequence[Turns]) -> list[float]:
        def enqueue() -> None:
            for turns in contenders:
                for repeat in range(REPEATS):
                    self._evictor.evict(self._cold_code)
                    turns[repeat % len(turns)]()

        graph, _ = capture(enqueue)
        graph.replay()
        for _ in range(ATTEMPTS):
            times = spans(_profile(graph))
            if len(times) == REPEATS * len(contenders):
                return [statistics.median(times[first : first + REPEATS]) / 1e3 for first in range(0, len(times), REPEATS)]
        raise RuntimeError(f"the profiler reported {len(times)} of {REPEATS * len(contenders)} calls")
