"""Loading a kernel's machine code and launching it, through the driver alone: a process that only runs kernels never imports the DSL."""

import ctypes
import dataclasses
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver as cuda

from ..kernels.contract import PARAMETER_BYTES, KernelConfig, TiledTensor, parameters
from . import driver

_CODES = {"Int32": "i", "Int64": "q", "Float32": "f"}
_WORD_BYTES = 8
_MAPS_KEPT = 256  # encoded for one parameter of one launch: an address for each layer of a model
# A thread that has not used CUDA yet has no context, and PyTorch puts off switching to a GPU that has none.
_IN_OTHER_CONTEXT = (cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT, cuda.CUresult.CUDA_ERROR_INVALID_HANDLE)


class Launch(NamedTuple):
    """A kernel with its grid and its parameters. One thread at a time may change the `words` and `start` it."""

    words: memoryview  # the parameters, as 64-bit integers
    start: Callable[[], None]  # on the stream that was current when it was planned


def check_parameters(config: KernelConfig, found: Sequence[tuple[int, int]]) -> None:
    """Refuse machine code whose parameters are not the configuration's. It would read other arguments than it was given."""
    sizes, expected = [size for _, size in found], [PARAMETER_BYTES[kind] for kind in parameters(config.arguments).values()]
    if sizes != expected:
        raise RuntimeError(
            f"the installed nvidia-cutlass-dsl gave {config.program} {len(sizes)} parameters of {sum(sizes)} bytes, where it is passed "
            f"{len(expected)} of {sum(expected)}; install a version that this release of cute_topk names in its README"
        )


class Kernel:
    """One kernel, loaded on one GPU for as long as the process lasts.

    `word_of` maps the path of each 64-bit parameter to its place among a launch's words. A tensor map has a word too, behind the
    parameters: it holds the tensor's address, from which `start` makes the descriptor.
    """

    def __init__(self, config: KernelConfig, code: bytes, index: int) -> None:
        self._config, self._index, self._types = config, index, parameters(config.arguments)
        self._handle, found = driver.load_kernel(index, code, config.smem_bytes, config.clustered)
        check_parameters(config, found)
        self._offsets = {path: offset for path, (offset, _) in zip(self._types, found, strict=True)}  # a tensor map's depends on the GPU
        self._size = sum(found[-1])
        maps = [path for path, kind in self._types.items() if kind == "TensorMap"]
        self._words = -(-self._size // _WORD_BYTES) + len(maps)
        self.word_of = {path: self._offsets[path] // _WORD_BYTES for path, kind in self._types.items() if kind == "Int64"}
        self.word_of |= {path: word for word, path in enumerate(maps, self._words - len(maps))}

    def plan(self, grid: tuple[int, int], cluster: int, scalars: Sequence[Any]) -> Launch:
        """A launch for the thread's present `launch_site`."""
        config, index, handle = self._config, self._index, self._handle
        shape = driver.launch_shape(grid, config.threads, config.smem_bytes, cluster * config.clustered, config.use_pdl)
        buffer, size = ctypes.create_string_buffer(self._words * _WORD_BYTES), ctypes.c_size_t(self._size)
        options = (ctypes.c_void_p * 5)(
            *(cuda.CU_LAUNCH_PARAM_BUFFER_POINTER_AS_INT, ctypes.addressof(buffer)),
            *(cuda.CU_LAUNCH_PARAM_BUFFER_SIZE_AS_INT, ctypes.addressof(size)),
            cuda.CU_LAUNCH_PARAM_END_AS_INT,
        )
        shape.hStream = torch._C._cuda_getCurrentRawStream(index)
        extra, launch_kernel, on_its_gpu = ctypes.addressof(options), cuda.cuLaunchKernelEx, torch._C._cuda_getDevice() == index

        def start() -> None:
            if on_its_gpu:
                if not (status := launch_kernel(shape, handle, 0, extra)[0]):
                    return
                if status not in _IN_OTHER_CONTEXT:
                    raise driver.failure("cuLaunchKernelEx", status)
            with driver.in_context(index):  # the default stream is that of the thread's context
                driver.call(launch_kernel, shape, handle, 0, extra)

        vars(start).update(pointed_to=(buffer, size, options))  # keeps them alive
        launch = Launch(memoryview(buffer).cast("B").cast("q"), start)
        for (path, kind), value in zip(self._types.items(), scalars, strict=True):
            if kind in _CODES:
                struct.pack_into(_CODES[kind], buffer, self._offsets[path], value)
            elif value:
                launch = self._with_tensor_map(launch, path, value)
        return launch

    def _with_tensor_map(self, launch: Launch, path: str, tensor: TiledTensor) -> Launch:
        (words, start), word, offset = launch, self.word_of[path], self._offsets[path]
        descriptor, words[word] = words.cast("B")[offset : offset + PARAMETER_BYTES["TensorMap"]], tensor.address

        @functools.lru_cache(_MAPS_KEPT)
        def encoded(address: int) -> bytes:
            return driver.encode_tensor_map(self._index, dataclasses.replace(tensor, address=address))

        def encode_and_start() -> None:
            descriptor[:] = encoded(words[word])
            start()

        return Launch(words, encode_and_start)
