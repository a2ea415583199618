"""Runs an engine's own plugin loader, in a process that has imported neither the engine nor this package."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from .process import LOADERS, load_plugins


def start(engine, stages):
    """Gives what the loader imported, as `modules` and as `packages` outside the standard library, and whether it `hooked` imports."""
    if stages is not None:
        os.environ["CUTE_TOPK_PLUGIN"] = stages
    for name in (LOADERS[engine][0], "cuda.bindings.driver"):  # the package needs the second, which most builds of PyTorch load
        importlib.import_module(name)
    before, finders = set(sys.modules), list(sys.meta_path)
    load_plugins(engine)
    modules = set(sys.modules) - before
    packages = {name.partition(".")[0] for name in modules} - sys.stdlib_module_names
    return SimpleNamespace(modules=modules, packages=packages, hooked=sys.meta_path != finders)


def edit(engine, folder, path, old, new):
    """Put the engine first on the path, with one change to one file. All else is links to the installed one."""
    source, target = Path(importlib.util.find_spec(engine).origin).parent, folder / engine
    for part in Path(path).parts:
        target.mkdir()
        for entry in source.iterdir():
            if entry.name != part:
                (target / entry.name).symlink_to(entry)
        source, target = source / part, target / part
    text = source.read_text(encoding="utf-8")
    assert text.count(old) == 1
    target.write_text(text.replace(old, new), encoding="utf-8")
    sys.path.insert(0, str(folder))
