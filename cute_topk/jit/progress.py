"""The progress bar of a build."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar

from tqdm import tqdm  # not at first use: a child forked during an import would wait for it for ever

from . import forks


def _new_bar(description: str, total: int) -> tqdm:
    """Make a bar that shares no lock or thread with others, since a fork may have left tqdm's own lock held."""

    class Bar(tqdm):
        monitor_interval = 0
        _instances: ClassVar[weakref.WeakSet[tqdm]] = weakref.WeakSet()  # what the lock guards

    Bar.set_lock(threading.RLock())
    return Bar(total=total, desc=description, unit="kernel")


@contextmanager
def _drawing() -> Iterator[None]:
    """Keep forks away while the stream's buffer is locked, and do not let a closed stream fail the build."""
    with forks.postponed, suppress(OSError, ValueError):
        yield


@contextmanager
def progress_bar(description: str, total: int, wanted: bool | None) -> Iterator[Callable[[], None]]:
    """Give a function that counts one kernel. If `wanted` is None, the bar is drawn only on a terminal."""
    bar = None
    with _drawing():
        if sys.stderr is not None and (sys.stderr.isatty() if wanted is None else wanted):
            bar = _new_bar(description, total)

    def advance() -> None:
        if bar is not None:
            with _drawing():
                bar.update()

    try:
        yield advance
    finally:
        if bar is not None:
            with _drawing():
                bar.close()
