"""Runs tests in a process of the engine's own, since importing one patches PyTorch and transformers for good.

That process imports this package from an installed wheel, and the engine's loader finds the plugin there.
"""

import functools
import importlib
import inspect
import os
import subprocess
import sys
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from . import surroundings

ROOT = Path(__file__).parents[3]
LOADERS = {"vllm": ("vllm.plugins", "load_general_plugins"), "sglang": ("sglang.srt.plugins", "load_plugins")}


def load_plugins(engine):
    module, function = LOADERS[engine]
    getattr(importlib.import_module(module), function)()


class EngineProcess:
    """In a `started` one all three stages are on, and a kernel that was not warmed is an error.

    The other kind has not imported the engine, and runs each test in a fork of itself.
    """

    def __init__(self, engine, started, site, folder):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("VLLM_", "SGLANG_", "CUTE_TOPK_PLUGIN"))}
        path = os.pathsep.join(filter(None, [str(site), str(ROOT), os.environ.get("PYTHONPATH")]))
        own = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1", "CUTE_TOPK_ON_COMPILE": "error"}
        requests_out, requests_in = os.pipe()
        replies_out, replies_in = os.pipe()
        self.log = folder / "log"
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-c", f"import {__name__} as own; own.serve({engine!r}, {started}, {requests_out}, {replies_in})"],
                cwd=folder,
                env=inherited | surroundings.ENVIRONMENT | own,
                pass_fds=(requests_out, replies_in),
                stdout=log,
                stderr=log,
            )
        os.close(requests_out)
        os.close(replies_in)
        self.requests = Connection(requests_in, readable=False)
        self.replies = Connection(replies_out, writable=False)

    def run(self, body, parameters):
        try:
            self.requests.send((body.__module__, body.__name__, parameters))
            failure = self.replies.recv()
        except (EOFError, BrokenPipeError):
            failure = f"the engine's process ended:\n{self.log.read_text()[-3000:]}"
        if failure:
            pytest.fail(failure, pytrace=False)

    def close(self):
        self.requests.close()
        self.replies.close()
        self.process.kill()
        self.process.wait()


def serve(engine, started, requests, replies):
    requests, replies = Connection(requests, writable=False), Connection(replies, readable=False)
    surroundings.prepare(engine)
    if started:
        if engine == "sglang":  # a hooked module that is loaded already, and whose functions its package has copied
            importlib.import_module("sglang.kernels.ops.attention.dsv4")
        os.environ["CUTE_TOPK_PLUGIN"] = "all"
        load_plugins(engine)
    while True:
        request = requests.recv()
        if started:
            replies.send(failure_of(*request))
        elif os.fork() == 0:
            replies.send(failure_of(*request))
            os._exit(0)
        elif status := os.wait()[1]:
            replies.send(f"the test's process ended with status {status}")


def failure_of(module, name, parameters):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**parameters)
    except BaseException:
        return traceback.format_exc()
    return None


def in_process_of(engine, started=True):
    """Decorate a test whose body is to run in an `EngineProcess`. Its parameters must be picklable."""

    def decorate(body):
        @functools.wraps(body)
        def test(engine_process, **parameters):
            engine_process(engine, started).run(body, parameters)

        fixture = inspect.Parameter("engine_process", inspect.Parameter.POSITIONAL_OR_KEYWORD)
        test.__signature__ = inspect.Signature([fixture, *inspect.signature(body).parameters.values()])
        return test

    return decorate
