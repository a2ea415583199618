"""Runs a few lines of Python as a user's process would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
PRELUDE = "import cute_topk\nfrom tests.jit.tiny.config import Add\n"
TIME_LIMIT = 300


def start(arguments, *, path=ROOT, **variables):
    """Start Python with these environment variables changed, or removed if None."""
    search = os.pathsep.join(filter(None, [str(path), os.environ.get("PYTHONPATH")]))
    environment = {name: str(value) for name, value in (os.environ | {"PYTHONPATH": search} | variables).items() if value is not None}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, cwd=path, text=True, **pipes)


def start_python(script, **options):
    return start(["-c", PRELUDE + textwrap.dedent(script)], **options)


def finish(process, status=0):
    try:
        stdout, stderr = process.communicate(timeout=TIME_LIMIT)
    finally:
        process.kill()
    assert process.returncode == status, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run_python(script, **options):
    return finish(start_python(script, **options))


def children(pid):
    """The processes that this one started and has not reaped."""
    found = []
    for status in Path("/proc").glob("[0-9]*/stat"):
        try:
            parent = int(status.read_text().rpartition(")")[2].split()[1])
        except (OSError, IndexError):
            continue
        if parent == pid:
            found.append(int(status.parent.name))
    return found
