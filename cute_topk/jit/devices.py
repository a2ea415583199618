"""Describes each GPU once, and answers the questions that an operation asks on every call."""

import dataclasses
import importlib.util
import os
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch
from cuda.bindings import driver as cuda

from ..kernels.contract import Device
from . import driver
from .architectures import SUPPORTED, target_for, target_named

DeviceLike = torch.device | str | int | None

_probing = threading.Lock()
_real: dict[Hashable, Device] = {}  # by the GPU's number, or by that and a green context's id
_described: dict[Hashable, Device] = {}  # the real ones, or what `pretend` makes of them
_pretences: list[tuple[str | None, int | None, int | None]] = []


def _renew_lock() -> None:
    """A forked child lacks the thread that may hold the lock."""
    global _probing
    _probing = threading.Lock()


os.register_at_fork(after_in_child=_renew_lock)


def gpu_index(device: DeviceLike) -> int | None:
    """The number of the GPU that a user's `device` argument names; None if it names no CUDA device, or there are none."""
    if device is None:
        return torch.cuda.current_device() if torch.cuda.is_available() else None
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(f"device must be a torch.device, a string, an integer or None, not {device!r}")
    try:
        named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must name a device, as 'cuda:0' does, not {device!r}") from error
    if named.type != "cuda" or not torch.cuda.is_available():
        return None
    return torch.cuda.current_device() if named.index is None else named.index


def obstacle(index: int) -> str | None:
    """Why kernels cannot run on this GPU; None if they can. Starts no context."""
    if torch.version.hip is not None:
        return "the kernels need an NVIDIA GPU, and this PyTorch is built for ROCm"
    if index >= torch.cuda.device_count():
        return f"there is no cuda:{index}: PyTorch sees {torch.cuda.device_count()} GPU(s)"
    major, minor = torch.cuda.get_device_capability(index)
    if target_for(major, minor) is None:
        return f"cuda:{index} ({torch.cuda.get_device_name(index)}) is sm_{major}{minor}; there are kernels for {SUPPORTED}"
    if (version := driver.version()) is not None and version < driver.OLDEST_VERSION:
        return f"the driver is for CUDA {version // 1000}.{version % 1000 // 10}, and one for 12.4 or later is needed"
    if importlib.util.find_spec("cutlass") is None:
        return "the package nvidia-cutlass-dsl is not installed"
    return None


def is_available(device: DeviceLike = None) -> bool:
    """Whether kernels can run on `device` (default: the current GPU). CPU tensors need none: they take the reference."""
    index = gpu_index(device)
    return index is not None and obstacle(index) is None


def _probe(index: int, green: driver.GreenContext | None) -> Device:
    if reason := obstacle(index):
        raise RuntimeError(f"cute_topk cannot run: {reason}")
    properties = torch.cuda.get_device_properties(index)
    target = target_for(properties.major, properties.minor)
    assert target is not None
    sm_count = green.sm_count if green else properties.multi_processor_count
    waves = driver.cluster_waves(index, green) if target.limits.clusters else []
    return Device(index, properties.name, target.arch, target.limits, sm_count, (*waves, (1, sm_count)), green.id if green else 0)


def shrink(device: Device, family: str | None = None, sm_count: int | None = None, largest_cluster: int | None = None) -> Device:
    """A description of a GPU that has no more than this one, whose kernels therefore run on this one."""
    own = device.limits
    limits = own if family is None else target_named(family, "family").limits
    features = ((limits.clusters, own.clusters), (limits.wgmma, own.wgmma), (limits.fp8, own.fp8))
    if limits.block_smem_bytes > own.block_smem_bytes or any(wanted and not present for wanted, present in features):
        raise ValueError(f"family must have nothing that {device.name} lacks, and {family!r} does")
    count = device.sm_count if sm_count is None else min(sm_count, device.sm_count)
    largest = (largest_cluster or count) if limits.clusters else 1
    scaled = ((size, clusters * count // device.sm_count) for size, clusters in device.waves if size <= largest)
    return dataclasses.replace(device, limits=limits, sm_count=count, waves=tuple(wave for wave in scaled if wave[1] > 0))


def _describe(key: Hashable, index: int, green: driver.GreenContext | None) -> Device:
    with _probing:
        if key not in _real:
            _real[key] = _probe(index, green)
        device = _real[key]
        for pretence in _pretences:
            device = shrink(device, *pretence)
        return _described.setdefault(key, device)


def device_at(index: int) -> Device:
    """The GPU with this number, or the share of it that the current stream's green context has. Each is probed once."""
    whole = _described.get(index) or _describe(index, index, None)
    green = driver.green_context(index, torch._C._cuda_getCurrentRawStream(index))
    return whole if green is None else _described.get((index, green.id)) or _describe((index, green.id), index, green)


def device_of(tensor: torch.Tensor) -> Device | None:
    """`device_at` for a tensor's GPU; None for a CPU tensor."""
    return device_at(tensor.get_device()) if tensor.is_cuda else None


@contextmanager
def pretend(*, family: str | None = None, sm_count: int | None = None, largest_cluster: int | None = None) -> Iterator[None]:
    """Within this context `device_of` describes a smaller GPU, whose kernels then run on the real one. It holds for all threads."""
    if family is not None:
        target_named(family, "family")
    for name, value in (("sm_count", sm_count), ("largest_cluster", largest_cluster)):
        if value is not None and value < 1:
            raise ValueError(f"{name} must be at least 1, not {value}")
    with _probing:
        _pretences.append((family, sm_count, largest_cluster))
        _described.clear()
    try:
        yield
    finally:
        with _probing:
            _pretences.pop()
            _described.clear()


def current_stream(device: Device) -> int:
    """The handle of PyTorch's current stream on this GPU."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def launch_site(device: Device) -> tuple[int, int]:
    """The current stream and the thread's context, which decide where a launch goes."""
    return current_stream(device), int(cuda.cuCtxGetCurrent()[1])


def site_test(device: Device) -> Callable[[], bool]:
    """A function that tells whether the `launch_site` and its `Device` are still the present ones. Every call runs it."""
    index, site = device.index, launch_site(device)
    if device.context:  # the handles of a green context and of its streams can pass to another
        return lambda: launch_site(device) == site and device_at(index) is device
    (stream, context), stream_of, thread_context = site, torch._C._cuda_getCurrentRawStream, cuda.cuCtxGetCurrent
    return lambda: stream_of(index) == stream and int(thread_context()[1]) == context and _described.get(index) is device


def is_capturing(device: Device) -> bool:
    """Whether that stream is being captured into a graph."""
    if torch._C._cuda_getDevice() == device.index:
        return torch._C._cuda_isCurrentStreamCapturing()
    with torch.cuda.device(device.index):
        return torch._C._cuda_isCurrentStreamCapturing()


def allocate_zeroed(device: Device, size: int) -> int:
    """The address of zeroed memory that lasts as long as the process. Allowed during graph capture, and no part of the graph."""
    return driver.allocate_zeroed(device.index, size)
