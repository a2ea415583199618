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
    monkeypatch.setattr(build, "PATIENCE_SECONDS", 0.5)
    with cache.Cache().claim(kernel_key(AddConfig(1, in_clusters=True), ARCH)) as ours:
        report = cute_topk.warmup(Add(), arch=ARCH)
    assert ours and report.compiled == 1 and report.seconds > 0.5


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
