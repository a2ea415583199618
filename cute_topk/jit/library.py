"""The kernels that this process holds, by signature, and the one path by which more arrive: memory, then disk, then the compiler."""

import logging
import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..kernels.contract import Device, KernelConfig, Limits
from .architectures import Target
from .build import Build, default_workers
from .cache import Cache
from .installation import check_unchanged
from .key import kernel_key
from .launching import Kernel
from .progress import progress_bar

log = logging.getLogger("cute_topk")


class Signature(Protocol):
    """Frozen and hashable. It may also have `_prepare(device)`, which `warmup` calls once its kernels are loaded."""

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]: ...


@dataclass(frozen=True)
class WarmupReport:
    """What one call of `warmup` did. Kernels that the process already held count in neither number."""

    compiled: int = 0  # kernels that it compiled
    loaded: int = 0  # kernels that it took from the disk cache
    seconds: float = 0.0


_growing = threading.RLock()
_held: dict[tuple[KernelConfig, str], bytes] = {}  # by architecture, so that a second GPU needs neither the disk nor the compiler
_loaded: dict[tuple[KernelConfig, int], Kernel] = {}  # by the GPU's number
_by_signature: dict[tuple[Signature, Device], Mapping[KernelConfig, Kernel]] = {}
_warm: set[tuple[Signature, Device]] = set()


def _renew_lock() -> None:
    """A forked child lacks the thread that may hold the lock. The tables stay valid, since only finished entries are put in them."""
    global _growing
    _growing = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _report_compile(signature: Signature) -> None:
    """Apply CUTE_TOPK_ON_COMPILE to a compile outside `warmup`."""
    policy = os.environ.get("CUTE_TOPK_ON_COMPILE", "")
    if policy not in ("", "warn", "error"):
        raise ValueError(f"CUTE_TOPK_ON_COMPILE must be 'warn', 'error' or unset, not {policy!r}")
    message = f"a call needs kernels that are not compiled yet; add cute_topk.warmup(cute_topk.signatures.{signature!r}) at start-up"
    if policy == "error":
        raise RuntimeError(f"{message} (CUTE_TOPK_ON_COMPILE=error)")
    log.log(logging.WARNING if policy == "warn" else logging.INFO, message)


def _object_code(
    configs: Sequence[KernelConfig], arch: str, workers: int | None, progress: bool | None, unannounced: Signature | None = None
) -> tuple[dict[KernelConfig, bytes], int]:
    """Each kernel's code, and how many had to be compiled. `unannounced` is the signature that needs them, if `warmup` did not ask."""
    if not configs:
        return {}, 0
    try:
        keys = {config: kernel_key(config, arch) for config in configs}
    finally:  # once the keys have read the sources, or have failed on half an upgrade
        check_unchanged()
    cache = Cache()
    code = {key: found for key in keys.values() if (found := cache.read(key)) is not None}
    compiled = 0
    if missing := {key: config for config, key in keys.items() if key not in code}:
        if unannounced is not None:
            _report_compile(unannounced)
        log.info("compiling %d kernel(s) for %s", len(missing), arch)
        with progress_bar(f"cute_topk: compiling for {arch}", len(missing), progress) as advance:
            build = Build(missing, arch, cache, on_done=advance)
            build.run(workers or default_workers())
        code, compiled = code | build.code, build.compiled
    return {config: code[key] for config, key in keys.items()}, compiled


def _load(signatures: Sequence[Signature], device: Device, workers: int | None, progress: bool | None, announced: bool) -> tuple[int, int]:
    """Returns how many kernels were compiled, and how many came from the disk."""
    variants = {signature: signature._variants(device.limits) for signature in signatures if (signature, device) not in _by_signature}
    needed = [config for configs in variants.values() for config in configs if (config, device.index) not in _loaded]
    missing = [config for config in needed if (config, device.arch) not in _held]
    code, compiled = _object_code(missing, device.arch, workers, progress, None if announced else signatures[0])
    _held.update({(config, device.arch): object_code for config, object_code in code.items()})
    for config in dict.fromkeys(needed):
        _loaded[config, device.index] = Kernel(config, _held[config, device.arch], device.index)
    for signature, configs in variants.items():
        _by_signature[signature, device] = {config: _loaded[config, device.index] for config in configs}
    return compiled, len(code) - compiled


def kernels(signature: Signature, device: Device) -> Mapping[KernelConfig, Kernel]:
    """All the signature's kernels, in the order of its variants; built and loaded on first use."""
    if (signature, device) not in _by_signature:
        with _growing:
            _load([signature], device, workers=None, progress=None, announced=False)
    return _by_signature[signature, device]


def warm_device(signatures: Sequence[Signature], device: Device, workers: int | None = None, progress: bool | None = None) -> WarmupReport:
    """Build, store and load all the signatures' kernels in one batch, and let each signature prepare."""
    started = time.perf_counter()
    if all((signature, device) in _warm for signature in signatures):
        return WarmupReport(0, 0, time.perf_counter() - started)
    with _growing:
        compiled, loaded = _load(signatures, device, workers, progress, announced=True)
    for signature in signatures:  # outside the lock: an operation may hold a lock of its own while it asks for kernels
        if (signature, device) not in _warm and (prepare := getattr(signature, "_prepare", None)) is not None:
            prepare(device)
        _warm.add((signature, device))
    return _finish(compiled, loaded, started)


def warm_cache(signatures: Sequence[Signature], target: Target, workers: int | None = None, progress: bool | None = None) -> WarmupReport:
    """Build and store all the signatures' kernels for an architecture. Needs no GPU."""
    started = time.perf_counter()
    configs = [config for signature in signatures for config in signature._variants(target.limits)]
    with _growing:
        code, compiled = _object_code(configs, target.arch, workers, progress)
    return _finish(compiled, len(code) - compiled, started)


def _finish(compiled: int, loaded: int, started: float) -> WarmupReport:
    report = WarmupReport(compiled, loaded, time.perf_counter() - started)
    log.info("warmup compiled %d kernel(s) and took %d from the cache in %.1f s", compiled, loaded, report.seconds)
    return report
