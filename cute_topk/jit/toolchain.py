"""Which compiler a worker would use, found without importing it. That takes a second, and several where the DSL finds JAX to import."""

import functools
import importlib.util
import re
from pathlib import Path

from . import driver, forks


def _from_files() -> str | None:
    """The DSL takes its newest build that the driver supports. None if its files are not as in 4.8, or it has no such build."""
    spec = importlib.util.find_spec("cutlass")
    if spec is None or spec.origin is None:
        return None
    source, supported = Path(spec.origin), driver.version()
    version = re.search(r'^__version__ = "(.+)"$', source.read_text(encoding="utf-8"), re.MULTILINE)
    names = (re.match(r"_cutlass_ir\.cu(\d+)\.", path.name) for path in source.parent.glob("_mlir/_mlir_libs/*.so"))
    builds = [int(name[1]) for name in names if name and (supported is None or int(name[1]) <= supported // 1000)]
    return f"{version[1]} cu{max(builds)}" if version and builds else None


def _from_import() -> str:
    with forks.postponed:  # a child forked during an import would wait for it for ever
        import cutlass

    return f"{cutlass.__version__} cu{cutlass.CUDA_VERSION.major}"


@functools.cache
def toolchain() -> str:
    """The DSL's version and CUDA build, such as "4.8.0 cu13"."""
    return _from_files() or _from_import()
