"""A compile worker: `python worker.py`, started by `workers.Worker` with a socket as its standard input.

It receives the parent's `sys.path`, then one (configuration, architecture, key) after another, and answers each with
object code or with the text of the failure. It never imports the parent's main script, nor torch.
"""

import ctypes
import os
import signal
import sys
import traceback
import types
from multiprocessing.connection import Connection
from pathlib import Path

PR_SET_PDEATHSIG = 1


def _import_without_torch() -> None:
    """Make the kernels importable without running the package's `__init__` files. Torch would triple a worker's start-up time."""
    for unwanted in ("torch", "jax"):  # the DSL imports them where it finds them
        sys.modules[unwanted] = None  # type: ignore[assignment]
    here = Path(__file__).parent
    for name, folder in (("cute_topk", here.parent), ("cute_topk.jit", here)):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder)]


def _compile_next(parent: Connection) -> bytes:
    config, arch, key = parent.recv()

    from cute_topk.jit.key import forget_sources, kernel_key
    from cute_topk.kernels.entry import compile_kernel

    code = compile_kernel(config, arch)
    forget_sources()
    if kernel_key(config, arch) != key:  # checked last, so that nothing is ever stored under a key that does not describe it
        raise RuntimeError("the kernel's sources or the installed DSL have changed since this process started: restart it")
    return code


def main() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # die with the parent, even in mid-compile
    parent = Connection(sys.stdin.fileno())
    sys.path[:] = parent.recv()
    _import_without_torch()
    while True:
        try:
            parent.send(_compile_next(parent))
        except (EOFError, ConnectionError):
            os._exit(0)
        except Exception:
            parent.send(traceback.format_exc())


if __name__ == "__main__":
    main()
