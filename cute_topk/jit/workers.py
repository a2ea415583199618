"""The parent's end of one compile worker. It is a plain subprocess, since `multiprocessing` refuses daemons and reruns the main script."""

import os
import subprocess
import sys
import threading
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from ..kernels.contract import KernelConfig
from .key import COMPILER_SETTINGS

COMPILE_SECONDS = 900  # far beyond any kernel on a crowded machine: a compiler that takes longer has hung


def _environment(arch: str) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name in COMPILER_SETTINGS or not name.startswith("CUTE_DSL_")}
    return inherited | {"CUTE_DSL_ARCH": arch}  # or the DSL would start the driver to ask


class Worker:
    """Compiles one kernel at a time for one architecture. Its process starts on first use, and dies with the thread that used it."""

    def __init__(self, arch: str) -> None:
        self._arch = arch
        self._guard = threading.Lock()
        self._stopped = False
        self._running: tuple[subprocess.Popen[bytes], Connection, threading.Thread] | None = None
        self._printed: list[bytes] = []

    def _start(self) -> tuple["subprocess.Popen[bytes]", Connection, threading.Thread]:
        ours, theirs = Pipe()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-u", str(Path(__file__).with_name("worker.py")), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
                env=_environment(self._arch),
            )
        listener = threading.Thread(target=self._listen, args=[process], daemon=True)
        listener.start()
        return process, ours, listener

    def _listen(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout is not None
        with process.stdout:
            self._printed.extend(process.stdout)

    def compile(self, config: KernelConfig, key: str) -> bytes:
        """The kernel's object code. A failure raises with all that the compiler said."""
        with self._guard:
            if self._stopped:
                raise RuntimeError("the build was abandoned")
            fresh = self._running is None
            process, connection, listener = self._running = self._running or self._start()
        try:
            if fresh:
                connection.send([str(folder) for folder in sys.path])
            connection.send((config, self._arch, key))
            answer = connection.recv() if connection.poll(COMPILE_SECONDS) else f"The compiler gave no answer in {COMPILE_SECONDS} s."
        except (EOFError, OSError):
            answer = f"The compiler's process ended with status {process.wait()}."
        if isinstance(answer, bytes):
            return answer
        self.stop()
        listener.join(timeout=5)
        printed = b"".join(self._printed).decode(errors="replace")
        raise RuntimeError(f"could not compile {config!r} for {self._arch}:\n{printed}{answer}")

    def stop(self) -> None:
        """End the process, whatever it is doing. Any thread may call this."""
        with self._guard:
            self._stopped = True
            if self._running is not None:
                self._running[0].kill()
                self._running[0].wait()
