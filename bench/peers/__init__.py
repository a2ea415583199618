"""The fastest public kernels for the same jobs, built from their PyPI wheels into a folder outside the repository.

Only the code that builds and calls them is here.
"""

import ctypes
import functools
import importlib.util
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..timing import Call

RANKED = (
    *("deepselect", "deepselect_waves", "sglang_v2", "sglang_small", "gvr", "vllm_cooperative", "vllm_persistent", "vllm_per_row"),
    *("deepgemm", "flashmla", "flashinfer"),
)
"""The contenders of which the best peer is the fastest. Not `gvr_told`, which knows what a CUDA graph does not."""

SM_COUNT = 132  # of the H100 and the H200, for which they are built
GVR_INDEX = "gvr.json"
VLLM_LIBRARY = "vllm.so"
SITE = "site"  # where the FlashMLA wheel is unpacked


def gvr_key(rows: int, width: int, k: int, longest: int) -> str:
    return f"{rows}_{width}_{k}_{longest}"


class Peers:
    """A folder that `python -m bench peers` has filled."""

    def __init__(self, folder: Path) -> None:
        if not (folder / GVR_INDEX).exists():
            raise ValueError(f"{folder} holds no built peers: run `python -m bench peers {folder}`")
        self.folder = folder.resolve()
        self._loaded: dict[str, Any] = {}
        if importlib.util.find_spec("flash_mla") is None:
            sys.path.append(str(self.folder / SITE))

    def module(self, name: str) -> Any:
        """A library of TVM FFI functions."""
        import tvm_ffi

        if name not in self._loaded:
            self._loaded[name] = tvm_ffi.load_module(str(self.folder / name))
        return self._loaded[name]

    def library(self, name: str) -> ctypes.CDLL:
        """A library of C functions."""
        return ctypes.CDLL(str(self.folder / name))

    def launcher(self, library: str, entry: str, arguments: Sequence[torch.Tensor | int], out: torch.Tensor) -> Call:
        """A call that fills and returns `out`, by a C function of addresses, 64-bit integers and a stream, which returns a CUDA error."""
        function = self.library(library)[entry]

        def run() -> torch.Tensor:
            words = [argument.data_ptr() if isinstance(argument, torch.Tensor) else argument for argument in arguments]
            if error := function(*map(ctypes.c_int64, (*words, torch.cuda.current_stream().cuda_stream))):
                raise RuntimeError(f"{entry} of {library} failed with CUDA error {error}")
            return out

        return run

    @functools.cached_property
    def vllm(self) -> Any:
        """vLLM's operators."""
        torch.ops.load_library(str(self.folder / VLLM_LIBRARY))
        return torch.ops._C

    @functools.cached_property
    def gvr_plans(self) -> dict[str, Any]:
        """For each `gvr_key`: the kernel's family, its file and its constant arguments. Loads the runtime that those files need."""
        runtimes = [file for entry in sys.path for file in Path(entry).glob("nvidia_cutlass_dsl/cu13/lib/libcute_dsl_runtime.so")]
        if not runtimes:
            raise RuntimeError("the GVR peer needs the CUDA 13 build of the DSL: pip install 'nvidia-cutlass-dsl[cu13]'")
        ctypes.CDLL(str(runtimes[0]), ctypes.RTLD_GLOBAL)
        return json.loads((self.folder / GVR_INDEX).read_text())
