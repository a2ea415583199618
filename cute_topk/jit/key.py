"""A kernel's name in the cache: a digest of all that decides its object code, and of no path or Python version.

Workers import this too, so it does not import torch.
"""

import ast
import dataclasses
import enum
import functools
import hashlib
import importlib.util
import numbers
import os
import platform
import re
from pathlib import Path

from ..kernels import contract
from ..kernels.contract import KernelConfig
from .toolchain import toolchain

KERNELS = contract.__name__.rpartition(".")[0]

# The DSL's settings that reach the workers. Each changes the object code; the others are kept from them.
COMPILER_SETTINGS = ("CUTE_DSL_LINEINFO", "CUTE_DSL_DEBUG", "CUTE_DSL_ENABLE_ASSERTIONS", "CUTE_DSL_COMPILER_OPT")


def _unit_of(module: str) -> str:
    """Sources count in whole units: a folder or file directly under kernels/, or the package around a module that lives elsewhere."""
    if module.startswith(f"{KERNELS}."):
        return f"{KERNELS}.{module.removeprefix(f'{KERNELS}.').partition('.')[0]}"
    return module.rpartition(".")[0] or module


def _files(unit: str) -> dict[str, Path]:
    """A unit's files by dotted name, a package's own being `package.__init__`."""
    spec = importlib.util.find_spec(unit)
    if spec is None:  # a name imported from kernels/__init__.py, not a module
        return {}
    if not spec.submodule_search_locations:
        return {unit: Path(str(spec.origin))}
    folder = Path(next(iter(spec.submodule_search_locations)))
    paths = (path for path in folder.rglob("*.py") if path.stem.isidentifier())  # not an editor's lock files
    return {".".join((unit, *path.relative_to(folder).with_suffix("").parts)): path for path in paths}


@functools.cache
def _imports(name: str, source: bytes) -> list[str]:
    """The absolute names that a file imports, wherever in the file."""
    names: list[str] = []
    for node in ast.walk(ast.parse(source, name)):
        if isinstance(node, ast.Import):
            names += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            names += (f"{base}.{alias.name}" for alias in node.names)
    return names


@functools.cache
def _read_unit(unit: str) -> tuple[str, frozenset[str]]:
    """The digest of a unit's sources, and the units under kernels/ that it imports from."""
    digest = hashlib.sha256()
    imported: set[str] = set()
    for name, path in sorted(_files(unit).items()):
        source = path.read_bytes()
        digest.update(f"{name} {len(source)} ".encode() + source)
        imported.update(_unit_of(module) for module in _imports(name, source) if module.startswith(f"{KERNELS}."))
    return digest.hexdigest(), frozenset(imported)


def forget_sources() -> None:
    """Make the next key read the files again. Otherwise a process reads each once, as it imports each once."""
    _read_unit.cache_clear()


def sources(config: KernelConfig) -> dict[str, str]:
    """The digest of each unit that a kernel can be made from: its family, the shared ones, and whatever those import."""
    own = (config.program.partition(":")[0], type(config).__module__, config.arguments.__module__)
    pending = {_unit_of(module) for module in own} | {f"{KERNELS}.{name}" for name in ("entry", "contract", "primitives")}
    digests: dict[str, str] = {}
    while pending:
        unit = pending.pop()
        digests[unit], imported = _read_unit(unit)
        pending |= imported - digests.keys()
    return digests


def _spell(value: object) -> str:
    """Like `repr`, but with every field, and the same on every Python and for NumPy's numbers."""
    if dataclasses.is_dataclass(value):
        listed = ",".join(f"{field.name}={_spell(getattr(value, field.name))}" for field in dataclasses.fields(value))
        return f"{type(value).__module__}.{type(value).__qualname__}({listed})"
    if isinstance(value, enum.Enum):
        return f"{type(value).__qualname__}.{value.name}"
    if isinstance(value, tuple):
        return f"({','.join(map(_spell, value))})"
    if value is None or isinstance(value, str):
        return ascii(value)
    if isinstance(value, numbers.Real):
        return repr(int(value) if isinstance(value, numbers.Integral) else float(value))
    raise TypeError(f"a kernel's configuration may hold numbers, strings, None, enums, tuples and dataclasses, not {value!r}")


def kernel_key(config: KernelConfig, arch: str) -> str:
    """For example "topkconfig-sm_90a-" and 32 hexadecimal digits."""
    settings = [os.environ.get(name, "") for name in COMPILER_SETTINGS]
    parts = (_spell(config), config.program, sorted(sources(config).items()), arch, platform.machine(), toolchain(), settings)
    label = re.sub(r"[^a-z0-9]", "", type(config).__name__.lower())
    return f"{label}-{arch}-{hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]}"
