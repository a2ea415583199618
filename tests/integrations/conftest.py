import functools
import importlib.util
import shutil
import subprocess
import sys

import pytest

from .engines.process import ROOT, EngineProcess


def install_wheel(source, site):
    """Build this package's wheel from a copy of the tree, offline, and install it in `site`."""
    shutil.copytree(ROOT / "cute_topk", source / "cute_topk", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", *offline, "--no-compile", "--target", site, source], check=True)
    return site


@pytest.fixture(scope="session")
def engine_process(tmp_path_factory):
    """A function that gives the process in which a test of vLLM or SGLang runs. It skips the test if the engine is missing."""
    site = functools.cache(lambda: install_wheel(tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")))
    processes = {}

    def process_of(engine, started):
        if importlib.util.find_spec(engine) is None:
            pytest.skip(f"{engine} is not installed; .ci/install-engines installs what the tests need")
        if (engine, started) not in processes:
            processes[engine, started] = EngineProcess(engine, started, site(), tmp_path_factory.mktemp(engine))
        return processes[engine, started]

    yield process_of
    for process in processes.values():
        process.close()
