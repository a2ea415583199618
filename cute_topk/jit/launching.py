"""Loading a kernel's machine code and launching it, through the driver alone: a process that only runs kernels never imports the DSL."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cuda

from ..kernels.contract import PARAMETER_BYTES, KernelConfig, scalar_types
from . import driver

_CODES = {"Int32": "i", "Int64": "q", "Float32": "f"}  # `struct` then aligns them as a kernel's parameters are
_WORD_BYTES = 8


class Launch(NamedTuple):
    """A kernel with its grid and its parameters. One thread at a time may change the `words` and `start` it."""

    words: memoryview  # the parameters, as 64-bit integers
    start: Callable[[], None]  # on the device's current stream


def _format(record: type) -> str:
    return "".join(_CODES[kind] for kind in scalar_types(record))


def words_of(record: type, places: Sequence[int]) -> list[int]:
    """Where these scalars of a kernel's arguments lie among a launch's `words`."""
    codes = _format(record)
    if narrow := [place for place in places if codes[place] != _CODES["Int64"]]:
        raise TypeError(f"only 64-bit integers are whole words, and scalars {narrow} of {record.__name__} are not")
    return [struct.calcsize(codes[: place + 1]) // _WORD_BYTES - 1 for place in places]


def check_parameters(config: KernelConfig, parameters: Sequence[tuple[int, int]]) -> None:
    """Refuse machine code whose parameters are not the configuration's. It would read other arguments than it was given."""
    found, expected = [size for _, size in parameters], [PARAMETER_BYTES[kind] for kind in scalar_types(config.arguments)]
    if found != expected:
        raise RuntimeError(
            f"the installed nvidia-cutlass-dsl gave {config.program} {len(found)} parameters of {sum(found)} bytes, where it is passed "
            f"{len(expected)} of {sum(expected)}; install a version that this release of cute_topk names in its README"
        )


class Kernel:
    """One kernel, loaded on one GPU for as long as the process lasts."""

    def __init__(self, config: KernelConfig, code: bytes, index: int) -> None:
        self._config, self._index = config, index
        self._handle, parameters = driver.load_kernel(index, code, config.smem_bytes, config.clustered)
        check_parameters(config, parameters)

    def plan(self, grid: tuple[int, int], cluster: int, scalars: Sequence[Any]) -> Launch:
        config, index, handle = self._config, self._index, self._handle
        shape = driver.launch_shape(grid, config.threads, config.smem_bytes, cluster * config.clustered, config.use_pdl)
        packed = struct.pack(_format(config.arguments), *scalars)
        buffer, size = ctypes.create_string_buffer(packed, len(packed) + -len(packed) % _WORD_BYTES), ctypes.c_size_t(len(packed))
        options = (ctypes.c_void_p * 5)(
            *(cuda.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, ctypes.addressof(buffer)),
            *(cuda.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, ctypes.addressof(size)),
            cuda.CU_LAUNCH_PARAM_END_AS_INT,
        )
        current_stream, current_device, launch_kernel = torch._C._cuda_getCurrentRawStream, torch._C._cuda_getDevice, cuda.cuLaunchKernelEx
        extra, last_stream = ctypes.addressof(options), 0

        def start() -> None:
            nonlocal last_stream
            if (stream := current_stream(index)) != last_stream:
                shape.hStream = last_stream = stream
            if current_device() == index:
                if not (status := launch_kernel(shape, handle, 0, extra)[0]):
                    return
                if status != cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT:  # a thread that has not used CUDA yet has none
                    raise driver.failure("cuLaunchKernelEx", status)
            with driver.in_context(index):  # the default stream is that of the thread's context
                driver.call(launch_kernel, shape, handle, 0, extra)

        vars(start).update(pointed_to=(buffer, size, options))  # keeps them alive
        return Launch(memoryview(buffer).cast("B").cast("q"), start)
