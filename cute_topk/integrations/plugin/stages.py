"""Reads `CUTE_TOPK_PLUGIN`, decides which layers each stage serves, warms their kernels and says so in the engine's log."""

import functools
import importlib.metadata
import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch

from ...jit import Signature, devices
from ...ops.warmup import warmup
from . import hooks
from .hooks import Hook, PluginError

VARIABLE = "CUTE_TOPK_PLUGIN"
STAGES = ("indexer", "topk", "attention")

Function = TypeVar("Function", bound=Callable[..., Any])


def first_reason(conditions: Mapping[str, Any]) -> str | None:
    """The first key whose value is true."""
    return next((reason for reason, holds in conditions.items() if holds), None)


def chosen_stages() -> set[str]:
    """The stages that the variable names."""
    words = {word.strip() for word in os.environ.get(VARIABLE, "").split(",")} - {""}
    if unknown := sorted(words - {"all", *STAGES}):
        raise PluginError(f"{VARIABLE} must be all or a list out of {','.join(STAGES)}, got {', '.join(map(repr, unknown))}")
    return set(STAGES) if "all" in words else words


@functools.cache
def _machine_obstacle() -> str | None:
    """Why this process cannot use the package. Without an accelerator it can: CPU tensors take the reference."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return None
    if accelerator.type != "cuda":
        return f"the device is {accelerator.type}"
    return devices.obstacle(torch.cuda.current_device())


class Stage:
    """One of the three stages of a sparse-attention layer, in one engine."""

    def __init__(self, name: str, engine: str, logger: logging.Logger) -> None:
        self.name = name
        self.is_on = False
        self.hooks: list[Hook] = []
        self._engine = engine
        self._logger = logger
        self._mark = f"_cute_topk_serves_{name}"
        self._said: set[str | None] = set()

    def replaces(
        self, module: str, name: str, *, parameters: str | None = None, then: Callable[[Any], Any] | None = None
    ) -> Callable[[Function], Function]:
        """Decorate a function that takes the stock one and then its arguments. By default it must have the stock one's parameters."""

        def decorate(replacement: Function) -> Function:
            self.hooks.append(Hook(module, name, parameters or hooks.parameters_of(replacement), replacement, then))
            return replacement

        return decorate

    def builds(self, module: str, name: str) -> Callable[[Function], Function]:
        """Decorate a function that is given each new instance of a class."""

        def decorate(built: Function) -> Function:
            def replacement(stock: Callable[..., None], instance: Any, /, *args: Any, **kwargs: Any) -> None:
                stock(instance, *args, **kwargs)
                built(instance)

            self.hooks.append(Hook(module, f"{name}.__init__", None, replacement))
            return built

        return decorate

    def admit(self, layer: Any, obstacle: str | None, signatures: Callable[[], Iterable[Signature]]) -> None:
        """Warm a new layer's kernels and mark it as served, or say why not. `layer` is None where the hooks need no mark."""
        obstacle = obstacle or _machine_obstacle()
        if obstacle is None:
            try:
                warmup(*signatures())
            except ValueError as error:  # a size or a format that the package, or this GPU, has no kernel for
                obstacle = str(error)
        if layer is not None:
            setattr(layer, self._mark, obstacle is None)
        self.report(obstacle)

    def serves(self, layer: Any) -> bool:
        return getattr(layer, self._mark, False)

    def runs_here(self) -> bool:
        """Whether a call that belongs to no layer can be served."""
        return self.is_on and _machine_obstacle() is None

    def report(self, obstacle: str | None) -> None:
        """Log each outcome once."""
        if obstacle in self._said:
            return
        self._said.add(obstacle)
        if obstacle is None:
            self._logger.info("cute_topk %s: served by cute_topk", self.name)
        else:
            self._logger.warning("cute_topk %s: left to %s's own kernel: %s", self.name, self._engine, obstacle)

    def report_if_silent(self) -> None:
        if self.is_on and not self._said:
            self.report("no layer of this model reaches the plugin's hooks")


class Plugin:
    """The three stages in one engine."""

    def __init__(self, engine: str, *, release: str, builds_model: tuple[str, str]) -> None:
        """`release` is the one whose source the hooks follow. Every layer exists when the function `builds_model` returns."""
        self._engine = engine
        self._release = release
        self._builds_model = builds_model
        self._logger = logging.getLogger(f"{engine.lower()}.cute_topk")  # vLLM shows only its own loggers
        self._stages = [Stage(name, engine, self._logger) for name in STAGES]
        self.indexer, self.topk, self.attention = self._stages

    def install(self, load_hooks: Callable[[], object]) -> None:
        """Hook the stages that the variable names. With none, or a second time, do nothing."""
        chosen = [stage for stage in self._stages if stage.name in chosen_stages()]
        if not chosen or any(stage.is_on for stage in self._stages):
            return
        load_hooks()
        wanted = [*(hook for stage in chosen for hook in stage.hooks), Hook(*self._builds_model, None, self._build_model)]
        version = importlib.metadata.version(self._engine.lower())
        try:
            hooks.check(wanted)
        except PluginError as error:
            raise PluginError(f"{VARIABLE} needs {self._engine} {self._release}; in this {version}, {error}") from None
        if not f"{version.partition('+')[0]}.".startswith(f"{self._release}."):
            self._logger.warning("cute_topk: the plugin is tested with %s %s, and this is %s", self._engine, self._release, version)
        for stage in chosen:
            stage.is_on = True
        hooks.install(wanted)

    def _build_model(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = stock(*args, **kwargs)
        for stage in self._stages:
            stage.report_if_silent()
        return result
