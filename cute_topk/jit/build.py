"""Builds the kernels that the cache lacks: in parallel, and about once among all the processes that share the cache."""

import logging
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from queue import SimpleQueue

from ..kernels.contract import KernelConfig
from .cache import Cache
from .workers import Worker

log = logging.getLogger("cute_topk")

MOST_WORKERS = 16  # by default; each takes a few hundred megabytes
PATIENCE_SECONDS = 120.0  # another builder that holds a claim for longer is taken to be stuck
POLL_SECONDS = 0.05


def default_workers() -> int:
    return min(len(os.sched_getaffinity(0)), MOST_WORKERS)


def _occupy_standard_descriptors() -> None:
    """Open the null device on any of descriptors 0 to 2 that is closed, or stray output could land in a worker's socket or an entry."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)


class Build:
    """One batch of kernels. After `run`, `code` has them all by key, and `compiled` says how many were not another process's work."""

    def __init__(self, configs: Mapping[str, KernelConfig], arch: str, cache: Cache, on_done: Callable[[], object]) -> None:
        self.code: dict[str, bytes] = {}
        self.compiled = 0
        self._configs, self._arch, self._cache, self._on_done = configs, arch, cache, on_done
        self._pending = deque(configs)
        self._claimed_since: dict[str, float] = {}
        self._outcomes: SimpleQueue[tuple[str, bytes, bool] | BaseException] = SimpleQueue()
        self._abandoned = threading.Event()

    def run(self, most_workers: int) -> None:
        """Build on plain threads, since an executor takes no work once the main thread has returned."""
        _occupy_standard_descriptors()
        workers = [Worker(self._arch) for _ in range(min(most_workers, len(self._configs)))]
        threads: list[threading.Thread] = []
        try:
            with suppress(RuntimeError):  # Python may refuse new threads as it shuts down
                for worker in workers:
                    thread = threading.Thread(target=self._serve, args=[worker], name="cute_topk")
                    thread.start()
                    threads.append(thread)
            if not threads:
                self._serve(workers[0])
            for _ in self._configs:
                if isinstance(outcome := self._outcomes.get(), BaseException):
                    raise outcome
                key, code, compiled = outcome
                self.code[key] = code
                self.compiled += compiled
                self._on_done()
        finally:
            self._abandoned.set()
            for worker in workers:
                worker.stop()
            for thread in threads:
                thread.join()

    def _serve(self, worker: Worker) -> None:
        """Take kernels until none is left. One that another process is building goes to the back of the queue."""
        try:
            while not self._abandoned.is_set():
                try:
                    key = self._pending.popleft()
                except IndexError:
                    break
                if not self._obtain(key, worker):
                    self._pending.append(key)
                    self._abandoned.wait(POLL_SECONDS)
        except BaseException as error:
            self._outcomes.put(error)
        finally:
            worker.close()

    def _obtain(self, key: str, worker: Worker) -> bool:
        with self._cache.claim(key) as ours:
            started = time.monotonic()
            if not ours and started - self._claimed_since.setdefault(key, started) < PATIENCE_SECONDS:
                return False
            code = self._cache.read(key)
            missing = code is None
            if code is None:
                code = worker.compile(self._configs[key], key)
                self._cache.write(key, code)
                log.debug("compiled %r for %s in %.1f s", self._configs[key], self._arch, time.monotonic() - started)
        self._outcomes.put((key, code, missing))
        return True
