"""The parent's end of one compile worker. It is a plain subprocess, since `multiprocessing` refuses daemons and reruns the main script."""

import io
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import IO

from ..kernels.contract import KernelConfig
from . import forks
from .key import COMPILER_SETTINGS

COMPILE_SECONDS = 900  # far beyond any kernel on a crowded machine: a compiler that takes longer has hung

_channels: set[Connection | IO[bytes]] = set()  # this process's ends of the pipes to its workers


def _close_inherited_channels() -> None:
    while _channels:
        _channels.pop().close()


os.register_at_fork(after_in_child=_close_inherited_channels)


def _environment(arch: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name in COMPILER_SETTINGS or not name.startswith("CUTE_DSL_")}
    return inherited | {"CUTE_DSL_ARCH": arch}  # or the DSL would start the driver to ask


class Worker:
    """Compiles one kernel at a time for one architecture. Its process starts on first use, and dies with the thread that used it."""

    def __init__(self, arch: str) -> None:
        self._arch = arch
        self._guard = threading.Lock()
        self._stopped = False
        self._running: tuple[subprocess.Popen[bytes], Connection, IO[bytes]] | None = None
        self._printed = bytearray()

    def _start(self) -> tuple["subprocess.Popen[bytes]", Connection, IO[bytes]]:
        with forks.postponed:  # `Popen` would wait for the end of a child that was forked meanwhile
            ours, theirs = Pipe()
            with theirs:
                process = subprocess.Popen(
                    [sys.executable, "-u", str(Path(__file__).with_name("worker.py"))],
                    bufsize=0,
                    stdin=theirs.fileno(),
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=_environment(self._arch),
                )
            assert process.stdout is not None
            _channels.update((ours, process.stdout))
        return process, ours, process.stdout

    def _await_answer(self, connection: Connection, output: IO[bytes]) -> bytes | str:
        """Collect what the compiler prints, until it answers with object code or with the text of a failure."""
        deadline = time.monotonic() + COMPILE_SECONDS
        watched = [connection.fileno(), output.fileno()]
        while (remaining := deadline - time.monotonic()) > 0 and (ready := wait(watched, remaining)):
            if output.fileno() not in ready:
                return connection.recv()
            if printed := output.read(io.DEFAULT_BUFFER_SIZE):
                self._printed += printed
            else:
                watched.remove(output.fileno())
        return f"The compiler gave no answer in {COMPILE_SECONDS} s."

    def compile(self, config: KernelConfig, key: str) -> bytes:
        """The kernel's object code. A failure raises with all that the compiler said."""
        with self._guard:
            if self._stopped:
                raise RuntimeError("the build was abandoned")
            fresh = self._running is None
            process, connection, output = self._running = self._running or self._start()
        try:
            with suppress(ConnectionError):  # a process that has ended may still have said why
                if fresh:
                    connection.send([str(folder) for folder in sys.path])
                connection.send((config, self._arch, key))
            answer = self._await_answer(connection, output)
        except (EOFError, OSError):
            answer = f"The compiler's process ended with status {process.wait()}."
        if isinstance(answer, bytes):
            return answer
        self.stop()
        raise RuntimeError(f"could not compile {config!r} for {self._arch}:\n{self._printed.decode(errors='replace')}{answer}")

    def stop(self) -> None:
        """End the process, whatever it is doing. Any thread may call this."""
        with self._guard:
            self._stopped = True
            if self._running is not None:
                self._running[0].kill()
                self._running[0].wait()

    def close(self) -> None:
        """End the process and close the pipes to it. Only the thread that compiles may call this."""
        self.stop()
        if self._running is not None:
            with forks.postponed:
                for channel in self._running[1:]:
                    _channels.remove(channel)
                    channel.close()
