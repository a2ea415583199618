"""Replaces functions of an engine without importing them.

An engine loads its plugins before it has read its configuration or chosen a device, and many of its modules look at both as they are
imported. So a hook is checked at once against the module's source, and applied whenever the engine itself imports that module.
"""

import ast
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any


class PluginError(RuntimeError):
    """The plugin was asked for and cannot be installed."""


@dataclass(frozen=True)
class Hook:
    """`replacement(stock, ...)` is called in place of the engine's function `stock`."""

    module: str
    name: str  # a function's, or "Class.method"
    parameters: str | None  # as the engine's source must have them, less annotations; None if they are only passed on
    replacement: Callable[..., Any]
    then: Callable[[Callable[..., Any]], Callable[..., Any]] | None = None  # decorates the function that takes the stock one's place


def parameters_of(replacement: Callable[..., Any]) -> str:
    """The parameters that a replacement expects of the stock function: its own, less the first."""
    parameters = list(inspect.signature(replacement).parameters.values())[1:]
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))[1:-1]


def check(hooks: Iterable[Hook]) -> None:
    """Raise PluginError for the first hook whose function is missing from the engine's source, or has other parameters."""
    parsed = functools.cache(_parsed)
    for hook in hooks:
        node: Any = parsed(hook.module)
        for part in hook.name.split("."):
            definitions = [each for each in getattr(node, "body", ()) if isinstance(each, ast.ClassDef | ast.FunctionDef)]
            node = {definition.name: definition for definition in definitions}.get(part)
        if not isinstance(node, ast.FunctionDef):
            raise PluginError(f"the hook {hook.module}.{hook.name} does not exist")
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        if hook.parameters not in (None, found := ast.unparse(node.args)):
            raise PluginError(f"the hook {hook.module}.{hook.name} must have the parameters ({hook.parameters}), got ({found})")


def _parsed(module: str) -> ast.Module | None:
    package, *parts = module.split(".")
    spec = importlib.util.find_spec(package)
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, *parts).with_suffix(".py")).is_file():
            return ast.parse(path.read_bytes())
    return None


def install(hooks: Sequence[Hook]) -> None:
    """Apply the hooks of modules that are loaded, and the others as their modules load."""
    finder = _Finder(hooks)
    for name in finder.modules & sys.modules.keys():
        finder.apply(sys.modules[name])
    sys.meta_path.insert(0, finder)


class _Finder:
    """Lets the usual finders find a hooked module, and applies its hooks once it has run."""

    def __init__(self, hooks: Sequence[Hook]) -> None:
        self.hooks = hooks
        self.modules = {hook.module for hook in hooks}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        later = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            loader: Any = spec.loader  # a source file has a loader of its own
            run = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                self.apply(module)

            loader.exec_module = exec_module
        return spec

    def apply(self, module: ModuleType) -> None:
        for hook in self.hooks:
            if hook.module == module.__name__:
                _apply(hook, module)


def _apply(hook: Hook, module: ModuleType) -> None:
    *classes, name = hook.name.split(".")
    owner = functools.reduce(getattr, classes, module)
    stock, replacement = getattr(owner, name), hook.replacement

    @functools.wraps(stock)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return replacement(stock, *args, **kwargs)

    function = hooked if hook.then is None else hook.then(hooked)
    if classes:
        setattr(owner, name, staticmethod(function) if isinstance(vars(owner)[name], staticmethod) else function)
        return
    package = hook.module.partition(".")[0]
    for other in [each for key, each in list(sys.modules.items()) if key.partition(".")[0] == package]:
        for alias, value in list(getattr(other, "__dict__", {}).items()):  # its own name, and what `from` imports have copied
            if value is stock:
                setattr(other, alias, function)
