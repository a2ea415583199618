"""What is asked of the CUDA driver directly. All of it is allowed while a graph is being captured."""

import ctypes
import functools
import itertools
import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from cuda.bindings import driver

from ..kernels.contract import PARAMETER_BYTES, TiledTensor

log = logging.getLogger("cute_topk")

LARGEST_CLUSTER = 16  # the hardware's limit, with non-portable sizes allowed
OLDEST_VERSION = 12040  # the first that lists the kernels in a library

_EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n\0"


def failure(name: str, status: Any) -> RuntimeError:
    return RuntimeError(f"{name} failed with {status.name}")


def call(function: Any, *arguments: Any) -> Any:
    """A driver function's first result, if it has any."""
    status, *results = function(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise failure(function.__name__, status)
    return results[0] if results else None


def version() -> int | None:
    """The newest CUDA that the driver supports, as 12040 for 12.4; None without a driver. Starts no context."""
    try:
        return int(call(driver.cuDriverGetVersion))
    except RuntimeError:
        return None


@functools.cache
def _primary_context(index: int) -> int:
    """The one that PyTorch uses. Never released: what is made in it lasts as long as the process."""
    call(driver.cuInit, 0)
    return int(call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, index)))


@contextmanager
def _pushed(context: Any) -> Iterator[None]:
    call(driver.cuCtxPushCurrent, context)
    try:
        yield
    finally:
        call(driver.cuCtxPopCurrent)


def in_context(index: int) -> AbstractContextManager[None]:
    """Make this GPU the thread's current one, and then put the thread back as it was."""
    return _pushed(_primary_context(index))


@contextmanager
def _outside_capture(index: int) -> Iterator[Any]:
    """`in_context`, and free of any capture's rules. Gives the GPU's handle."""
    with in_context(index):
        mode = call(driver.cuThreadExchangeStreamCaptureMode, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
        try:
            yield call(driver.cuCtxGetDevice)
        finally:
            call(driver.cuThreadExchangeStreamCaptureMode, mode)


def allocate_zeroed(index: int, size: int) -> int:
    with _outside_capture(index):
        address = call(driver.cuMemAlloc, size)
        stream = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
        try:
            call(driver.cuMemsetD8Async, address, 0, size, stream)
            call(driver.cuStreamSynchronize, stream)
        finally:
            call(driver.cuStreamDestroy, stream)
    return int(address)


def _parameters(kernel: Any) -> Iterator[tuple[int, int]]:
    for number in itertools.count():
        status, offset, size = driver.cuKernelGetParamInfo(kernel, number)
        if status == driver.CUresult.CUDA_ERROR_INVALID_VALUE:  # the driver has no other way to say how many there are
            return
        if status != driver.CUresult.CUDA_SUCCESS:
            raise failure("cuKernelGetParamInfo", status)
        yield offset, size


def load_kernel(index: int, code: bytes, smem_bytes: int, clustered: bool) -> tuple[Any, list[tuple[int, int]]]:
    """Load the one kernel in some machine code, for good. Returns its handle on this GPU, and each parameter's offset and size."""
    attribute = driver.CUfunction_attribute
    settings = {
        attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: smem_bytes,
        attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: 100 if smem_bytes else 0,
    }
    if clustered:
        settings[attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED] = 1
    with _outside_capture(index) as device:
        library = call(driver.cuLibraryLoadData, code, [], [], 0, [], [], 0)
        [kernel] = call(driver.cuLibraryEnumerateKernels, 1, library)
        for name, value in settings.items():
            call(driver.cuKernelSetAttribute, name, value, kernel, device)
        return call(driver.cuKernelGetFunction, kernel), list(_parameters(kernel))


def launch_shape(grid: tuple[int, int], threads: int, smem_bytes: int, cluster: int = 0, pdl: bool = False) -> Any:
    """For the default stream. A `cluster` of 0 is none; with `pdl` the kernel may start before the previous one ends."""
    names, attributes = driver.CUlaunchAttributeID, []
    if cluster:
        attributes.append(size := driver.CUlaunchAttribute())
        size.id = names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = cluster, 1, 1
    if pdl:
        attributes.append(overlap := driver.CUlaunchAttribute())
        overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
    shape = driver.CUlaunchConfig()
    shape.gridDimX, shape.gridDimY, shape.gridDimZ = *grid, 1
    shape.blockDimX, shape.blockDimY, shape.blockDimZ = threads, 1, 1
    shape.sharedMemBytes = smem_bytes
    shape.attrs, shape.numAttrs = attributes, len(attributes)
    return shape


def encode_tensor_map(index: int, tensor: TiledTensor) -> bytes:
    """The descriptor with which the TMA unit copies boxes of a tensor. It only moves bytes, so integers stand for every type."""
    element = getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * tensor.element_bytes}")
    swizzle = getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{tensor.swizzle}B' if tensor.swizzle else 'NONE'}")
    sizes, strides = ([driver.cuuint64_t(number) for number in numbers] for numbers in (tensor.sizes, tensor.strides))
    box, steps = ([driver.cuuint32_t(number) for number in numbers] for numbers in (tensor.box, [1] * len(sizes)))
    with in_context(index):
        encoded = call(
            *(driver.cuTensorMapEncodeTiled, element, len(sizes), tensor.address, sizes, strides, box, steps),
            *(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_NONE,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return ctypes.string_at(encoded.getPtr(), PARAMETER_BYTES["TensorMap"])


class GreenContext(NamedTuple):
    """A share of a GPU's SMs, to which the launches on some streams are confined."""

    id: int  # never reused, unlike a handle
    handle: Any
    stream: int

    @property
    def sm_count(self) -> int:
        return int(call(driver.cuGreenCtxGetDevResource, self.handle, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM).sm.smCount)


def green_context(index: int, stream: int) -> GreenContext | None:
    """The green context of one of this GPU's streams, if it has one."""
    status, context = driver.cuStreamGetCtx(stream)
    if not status and int(context) == _primary_context(index):
        return None
    status, handle = driver.cuStreamGetGreenCtx(stream)
    if status or not int(handle) or (stream == 0 and int(call(driver.cuCtxGetDevice)) != index):  # the default stream is then another GPU's
        return None
    return GreenContext(int(call(driver.cuCtxGetId, call(driver.cuCtxFromGreenCtx, handle))), handle, stream)


def _clusters_at_once(kernel: Any, size: int, smem_bytes: int, stream: int) -> int:
    shape = launch_shape((size, 1), 128, smem_bytes, size)
    shape.hStream = stream
    status, count = driver.cuOccupancyMaxActiveClusters(kernel, shape)
    if status == driver.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE:
        return 0
    if status != driver.CUresult.CUDA_SUCCESS:
        raise failure("cuOccupancyMaxActiveClusters", status)
    return int(count)


def cluster_waves(index: int, green: GreenContext | None = None) -> list[tuple[int, int]]:
    """(size, how many such clusters run at once with one block per SM), for every size above 1 that fits, largest first."""
    attribute = driver.CUfunction_attribute
    try:
        with _outside_capture(index) as device:
            # A block that takes all the shared memory has its SM to itself.
            most = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN
            smem_bytes = call(driver.cuDeviceGetAttribute, most, device)
            module = call(driver.cuModuleLoadData, _EMPTY_KERNEL)  # left loaded: unloading waits for the device
            kernel = call(driver.cuModuleGetFunction, module, b"empty")
            call(driver.cuFuncSetAttribute, kernel, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, smem_bytes)
            call(driver.cuFuncSetAttribute, kernel, attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1)
            with _pushed(call(driver.cuCtxFromGreenCtx, green.handle)) if green else nullcontext():
                stream = green.stream if green else 0
                counts = {size: _clusters_at_once(kernel, size, smem_bytes, stream) for size in range(LARGEST_CLUSTER, 1, -1)}
    except RuntimeError as error:
        log.warning("cuda:%d did not say which clusters fit (%s); kernels will run without clusters, and slower", index, error)
        return []
    return [(size, count) for size, count in counts.items() if count > 0]
