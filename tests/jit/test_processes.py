"""Start-up as a serving fleet does it: many processes at once, and some of them dying."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import cute_topk
from cute_topk.jit import build, cache, workers
from cute_topk.jit.key import kernel_key

from .processes import PRELUDE, TIME_LIMIT, children, finish, run_python, start, start_python
from .tiny.config import Add, AddConfig

pytestmark = pytest.mark.compiles

ARCH = "sm_90a"


def wait_for(condition):
    deadline = time.monotonic() + TIME_LIMIT
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def test_eight_cold_ranks_compile_each_kernel_once_and_a_ninth_none(cache_folder):
    script = """
        print("imported", flush=True)
        input()
        report = cute_topk.warmup(Add((1, 2, 3, 4)), arch="sm_90a")
        print(report.compiled, report.loaded)
    """
    ranks = [start_python(script) for _ in range(9)]
    for rank in ranks:
        assert rank.stdout.readline() == "imported\n"

    def release(group):
        for rank in group:
            rank.stdin.write("\n")
            rank.stdin.flush()
        return [tuple(map(int, finish(rank).stdout.split())) for rank in group]

    reports = release(ranks[:8])
    assert sum(compiled for compiled, _ in reports) == 4
    assert all(compiled + loaded == 4 for compiled, loaded in reports)
    assert release(ranks[8:]) == [(0, 4)]


def test_a_builder_killed_in_mid_write_blocks_nobody(cache_folder):
    script = """
        import os, signal

        def die_half_way(partial, entry):
            os.truncate(partial, 1000)
            os.kill(os.getpid(), signal.SIGKILL)

        import tqdm  # an import may write bytecode, through os.replace
        os.replace = die_half_way
        cute_topk.warmup(Add(), arch="sm_90a")
    """
    finish(start_python(script), status=-signal.SIGKILL)
    assert sorted(path.suffix for path in cache_folder.iterdir()) == [".lock", ".partial"]
    report = cute_topk.warmup(Add(), arch=ARCH)
    assert report.compiled == 1 and report.seconds < build.PATIENCE_SECONDS


def test_a_stuck_builder_is_waited_for_only_so_long(cache_folder, monkeypatch):
    key, waited, real_compile = kernel_key(AddConfig(1, in_clusters=True), ARCH), [], workers.Worker.compile
    script = f"""
        with cute_topk.jit.cache.Cache().claim({key!r}) as ours:
            print(ours, flush=True)
            input()
    """

    def timed_compile(*arguments):
        waited.append(time.monotonic() - began)
        return real_compile(*arguments)

    monkeypatch.setattr(build, "PATIENCE_SECONDS", 0.5)
    monkeypatch.setattr(workers.Worker, "compile", timed_compile)
    with start_python(script) as stuck:
        assert stuck.stdout.readline() == "True\n"
        began = time.monotonic()
        assert cute_topk.warmup(Add(), arch=ARCH).compiled == 1
    assert waited[0] > 0.5


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_workers_do_not_outlive_their_parent(ending, cache_folder):
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        cute_topk.warmup(Add((1, 2), fault="hangs"), arch="sm_90a", workers=2)
    """
    parent = start_python(script)

    def busy_workers():
        found = [pid for pid in children(parent.pid) if "_cutlass_ir" in Path(f"/proc/{pid}/maps").read_text()]
        return found if len(found) == 2 else None

    pids = wait_for(busy_workers)
    parent.send_signal(ending)
    finish(parent, status=-ending)
    wait_for(lambda: not any(map(is_running, pids)))


def test_warmup_in_a_daemon_process(cache_folder):
    script = """
        import multiprocessing

        def serve():
            print(cute_topk.warmup(Add(), arch="sm_90a").compiled, flush=True)

        daemon = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
        daemon.start()
        daemon.join()
        raise SystemExit(daemon.exitcode)
    """
    assert run_python(script).stdout == "1\n"


@pytest.mark.parametrize("when", ["threading.Thread(target=outlive_main).start()", "atexit.register(serve)"], ids=["thread", "atexit"])
def test_a_first_compile_after_the_main_thread_has_returned(when, cache_folder):
    script = f"""
        import atexit, threading

        def serve():
            print(cute_topk.warmup(Add(), arch="sm_90a", progress=True).compiled)

        def outlive_main():
            threading.main_thread().join()
            serve()

        {when}
    """
    result = run_python(script)
    assert result.stdout == "1\n", result.stderr


def test_a_process_that_can_start_no_thread_compiles_on_its_own(cache_folder, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert cute_topk.warmup(Add((1, 2)), arch=ARCH, workers=2).compiled == 2


@pytest.mark.parametrize(
    "closing",
    [
        "os.closerange(0, 3)",
        "os.closerange(0, 3); sys.stdin = sys.stdout = sys.stderr = None",  # as in a process that was started without them
        "sys.stdin.close(); sys.stdout.close(); sys.stderr.close(); os.closerange(0, 3)",
    ],
    ids=["descriptors", "no-streams", "closed-streams"],
)
def test_a_first_compile_without_standard_streams(closing, cache_folder):
    script = f"""
        import contextlib, os, sys, traceback
        from cute_topk.jit.workers import Worker

        def compile_and_chatter(*arguments, real=Worker.compile):
            code = real(*arguments)
            for descriptor in range(3):  # as a library does that takes them to be open
                with contextlib.suppress(OSError):
                    os.write(descriptor, b"a stray message")
            return code

        Worker.compile = compile_and_chatter
        with open(os.dup(1), "w") as out:
            {closing}
            try:
                print(cute_topk.warmup(Add((1, 2)), arch="sm_90a", workers=1, progress=True).compiled, file=out)
            except Exception:
                traceback.print_exc(file=out)
    """
    assert run_python(script).stdout == "2\n"


@pytest.mark.parametrize("moment", ["starting a worker", "drawing the bar", "compiling"])
def test_a_child_forked_during_warmup_compiles_and_does_not_hold_its_parent_up(moment, cache_folder):
    script = f"""
        import io, os, signal, subprocess, sys, threading
        from multiprocessing.connection import Connection

        reached, forked = threading.Event(), threading.Event()

        def pausing(function):
            def paused(*arguments):
                if not reached.is_set():
                    reached.set()
                    forked.wait(1)  # the fork may be waiting for this thread
                return function(*arguments)
            return paused

        class Terminal(io.FileIO):
            pass

        sys.stderr = io.TextIOWrapper(io.BufferedWriter(Terminal(2, "w", closefd=False)))
        owner, name = {{
            "starting a worker": (subprocess.Popen, "_close_pipe_fds"),  # the parent still holds the worker's ends of its pipes
            "drawing the bar": (Terminal, "write"),
            "compiling": (Connection, "send"),
        }}[{moment!r}]
        setattr(owner, name, pausing(getattr(owner, name)))

        def warm(factor):
            print(cute_topk.warmup(Add((factor,)), arch="sm_90a", progress=True).compiled, flush=True)

        def channels():
            targets = (os.path.realpath(f"/proc/self/fd/{{name}}") for name in os.listdir("/proc/self/fd"))
            return {{os.path.basename(target) for target in targets if "pipe:" in target or "socket:" in target}}

        parent_done, tell_child = os.pipe()
        before, thread = channels(), threading.Thread(target=warm, args=[1])
        thread.start()
        reached.wait()
        if os.fork() == 0:
            signal.alarm(60)
            inherited = channels() - before
            os.read(parent_done, 1)
            warm(2)
            os._exit(len(inherited))
        forked.set()
        thread.join()
        os.write(tell_child, b".")
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert run_python(script).stdout == "1\n1\n0\n"


def test_a_forked_child_does_not_keep_the_claim_of_a_builder_that_was_killed(cache_folder):
    key = kernel_key(AddConfig(1), ARCH)
    script = f"""
        import os, signal

        with cute_topk.jit.cache.Cache().claim({key!r}):
            if os.fork():
                os.kill(os.getpid(), signal.SIGKILL)
            input()
    """
    with start_python(script) as builder:
        assert builder.wait(TIME_LIMIT) == -signal.SIGKILL
        with cache.Cache().claim(key) as ours:
            assert ours


def test_a_script_with_no_main_guard_runs_once_and_quietly(cache_folder, tmp_path):
    script = tmp_path / "serve.py"
    script.write_text(f"{PRELUDE}print('started')\nprint(cute_topk.warmup(Add(), arch='sm_90a').compiled)\n")
    result = finish(start([script]))
    assert (result.stdout, result.stderr) == ("started\n1\n", "")


def test_eight_threads_compile_once_and_leave_no_worker(cache_folder):
    barrier, before = threading.Barrier(8), children(os.getpid())

    def warm(_):
        barrier.wait()
        return cute_topk.warmup(Add((1, 2)), arch=ARCH).compiled

    with ThreadPoolExecutor(8) as threads:
        assert sum(threads.map(warm, range(8))) == 2
    assert set(children(os.getpid())) <= set(before)


@pytest.mark.parametrize(
    ("fault", "text"), [("raises", "this kernel is out of order"), ("crashes", r"last words\n.*status 3"), ("hangs", "no answer in 1 s")]
)
def test_a_failed_compile_raises_with_the_compilers_text(fault, text, cache_folder, monkeypatch):
    before = children(os.getpid())
    if fault == "hangs":
        monkeypatch.setattr(workers, "COMPILE_SECONDS", 1)
    with pytest.raises(RuntimeError, match=f"(?s)could not compile AddConfig.* for sm_90a.*{text}"):
        cute_topk.warmup(Add((1, 2), fault), arch=ARCH)
    assert set(children(os.getpid())) <= set(before)
    assert not list(cache_folder.iterdir())
