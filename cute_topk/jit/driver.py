"""What is asked of the CUDA driver directly. All of it is allowed while a graph is being captured."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver

log = logging.getLogger("cute_topk")

LARGEST_CLUSTER = 16  # the hardware's limit, with non-portable sizes allowed

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


def _call(function: Any, *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function.__name__} failed with {status.name}")
    return results[0] if results else None


@contextmanager
def _on_device(index: int) -> Iterator[Any]:
    """Enter the context that PyTorch uses for this GPU, outside any capture's rules; then put the thread back as it was."""
    _call(driver.cuInit, 0)
    handle = _call(driver.cuDeviceGet, index)
    mode = _call(driver.cuThreadExchangeStreamCaptureMode, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        # Never released: what is made in the context lasts as long as the process.
        _call(driver.cuCtxPushCurrent, _call(driver.cuDevicePrimaryCtxRetain, handle))
        try:
            yield handle
        finally:
            _call(driver.cuCtxPopCurrent)
    finally:
        _call(driver.cuThreadExchangeStreamCaptureMode, mode)


def allocate_zeroed(index: int, size: int) -> int:
    with _on_device(index):
        address = _call(driver.cuMemAlloc, size)
        stream = _call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        try:
            _call(driver.cuMemsetD8Async, address, 0, size, stream)
            _call(driver.cuStreamSynchronize, stream)
        finally:
            _call(driver.cuStreamDestroy, stream)
    return int(address)


def _clusters_at_once(kernel: Any, size: int, shared_bytes: int) -> int:
    shape = driver.CUlaunchAttribute()
    shape.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    shape.value.clusterDim.x, shape.value.clusterDim.y, shape.value.clusterDim.z = size, 1, 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = size, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = 128, 1, 1
    launch.sharedMemBytes = shared_bytes
    launch.attrs, launch.numAttrs = [shape], 1
    status, count = driver.cuOccupancyMaxActiveClusters(kernel, launch)
    if status == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
        return 0
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"cuOccupancyMaxActiveClusters failed with {status.name}")
    return int(count)


def cluster_waves(index: int) -> list[tuple[int, int]]:
    """(size, how many such clusters run at once with one block per SM), for every size above 1 that fits, largest first."""
    attribute = driver.CUfunction_attribute
    try:
        with _on_device(index) as handle:
            # A block that takes all the shared memory has its SM to itself.
            most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            shared_bytes = _call(driver.cuDeviceGetAttribute, most, handle)
            module = _call(driver.cuModuleLoadData, _EMPTY_KERNEL)  # left loaded: unloading waits for the device
            kernel = _call(driver.cuModuleGetFunction, module, b"empty")
            _call(driver.cuFuncSetAttribute, kernel, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
            _call(driver.cuFuncSetAttribute, kernel, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            counts = {size: _clusters_at_once(kernel, size, shared_bytes) for size in range(LARGEST_CLUSTER, 1, -1)}
    except RuntimeError as error:
        log.warning("cuda:%d did not say which clusters fit (%s); kernels will run without clusters, and slower", index, error)
        return []
    return [(size, count) for size, count in counts.items() if count > 0]
