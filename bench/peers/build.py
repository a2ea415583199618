"""Builds the peers for sm_90a from their PyPI wheels. Needs nvcc, a C compiler and pip, and no GPU.

What the folder already holds is not built again.
"""

import importlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from . import GVR_INDEX, SITE, SM_COUNT, VLLM_LIBRARY, gvr_key
from .topk import CLUSTERS_PER_WAVE, GVR_KS

SGLANG, FLASHINFER, FLASH_MLA = "sglang==1.0.1", "flashinfer-python==0.7.8", "sgl-flash-mla==1.0.0"
DEEP_GEMM, VLLM = "sgl-deep-gemm==0.2.5", "vllm==0.35.0"
VLLM_HEADERS = "vllm/third_party/deep_gemm/include"
VLLM_BINARY = "vllm/_C_stable_libtorch.abi3.so"  # the wheel has no source for its top-k, but this uses PyTorch's stable ABI
REPOSITORY = Path(__file__).resolve().parents[2]
NVCC_FLAGS = ("-O3", "-DNDEBUG", "-w", "--expt-relaxed-constexpr", "-gencode=arch=compute_90a,code=sm_90a", "-shared", "-Xcompiler=-fPIC")
FFI_HEADERS = ("container/tensor", "dtype", "error", "extra/c_env_api", "function")
SHARED_BYTES_PER_SM = 233472  # of the H100 and the H200

# SGLang's own tunings: (largest k, threads, blocks per SM, elements per round, compaction size, stages)
DEEP_SELECT = {
    "bfloat16_512": [(512, 512, 1, 8192, 4096, 5), (512, 256, 2, 4096, 4096, 4), (512, 256, 3, 4096, 2048, 2)],
    "bfloat16_1024": [(1024, 512, 1, 8192, 4096, 5), (1024, 256, 2, 4096, 4096, 3)],
    "bfloat16_4096": [(4096, 512, 1, 8192, 4096, 3)],
    "float32_512": [(512, 512, 1, 8192, 4096, 3)],
    "float32_1024": [(1024, 512, 1, 8192, 4096, 3)],
    "float32_4096": [(4096, 256, 1, 4096, 4096, 3)],
}


class Library(NamedTuple):
    name: str
    source: Path
    flags: tuple[str, ...]


def build_peers(folder: Path, gvr_shapes: Iterable[tuple[int, int, int, int]]) -> None:
    """`gvr_shapes` are the (rows, width, k, longest row) of the float32 cells, since GVR has a kernel for each shape."""
    folder = folder.resolve()
    if folder.is_relative_to(REPOSITORY):
        raise ValueError(f"the peers' folder must lie outside the repository, got {folder}")
    if missing := [tool for tool in ("nvcc", "cc") if not shutil.which(tool)]:
        raise ValueError(f"building the peers needs {' and '.join(missing)} on the PATH")
    sources = folder / "sources"
    sources.mkdir(parents=True, exist_ok=True)
    sglang = _unpack(SGLANG, sources, sources / SGLANG) / "sglang"
    flashinfer = _unpack(FLASHINFER, sources, sources / FLASHINFER) / "flashinfer"
    deep_gemm = _unpack(DEEP_GEMM, sources, sources / DEEP_GEMM) / "deep_gemm"
    vllm = _unpack(VLLM, sources, sources / VLLM, only=(VLLM_HEADERS, VLLM_BINARY))
    _unpack(FLASH_MLA, sources, folder / SITE)
    shutil.copy(vllm / VLLM_BINARY, folder / VLLM_LIBRARY)
    libraries = _sglang(sources, sglang / "kernels/jit", flashinfer / "data/cutlass/include") + _flashinfer(flashinfer / "data")
    libraries += [*_deep_gemm(deep_gemm / "include", vllm / VLLM_HEADERS), Library("slots", Path(__file__).with_name("slots.cu"), ())]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(lambda library: _compile(library, folder), libraries))
    _export_gvr(folder, sources, flashinfer / "topk_varlen/kernels", gvr_shapes)


def _unpack(requirement: str, sources: Path, target: Path, only: tuple[str, ...] = ("",)) -> Path:
    """Download a wheel without its dependencies, and unzip the files whose paths begin with one of `only`."""
    if not target.exists():
        wheels = sources / "wheels" / requirement
        platforms = [f"--platform=manylinux{version}_x86_64" for version in ("2014", "_2_28", "_2_34")]
        options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.12", *platforms, f"--dest={wheels}"]
        print("downloading", requirement, flush=True)
        subprocess.run([sys.executable, "-m", "pip", "download", *options, requirement], check=True)
        with zipfile.ZipFile(next(wheels.glob("*.whl"))) as wheel:
            wheel.extractall(f"{target}.part", [name for name in wheel.namelist() if name.startswith(only)])
        os.rename(f"{target}.part", target)
    return target


def _compile(library: Library, folder: Path) -> None:
    import tvm_ffi

    target, ffi = folder / f"{library.name}.so", Path(tvm_ffi.__file__).parent
    if not target.exists():
        links = (f"-L{ffi}/lib", "-ltvm_ffi", "-o", f"{target}.part")
        subprocess.run(["nvcc", *NVCC_FLAGS, *library.flags, f"-I{ffi}/include", str(library.source), *links], check=True)
        os.rename(f"{target}.part", target)
        print("built", target.name, flush=True)


def _sglang(sources: Path, jit: Path, cutlass: Path) -> list[Library]:
    def library(name: str, header: str, exports: dict[str, str], *flags: str) -> Library:
        lines = [*(f"#include <tvm/ffi/{file}.h>" for file in FFI_HEADERS), f'#include "{jit}/csrc/{header}"', "namespace sglang {"]
        lines += [*(f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({entry}, ({function}));" for entry, function in exports.items()), "}"]
        source = sources / f"{name}.cu"
        source.write_text("\n".join(lines))
        return Library(name, source, ("-std=c++20", "-DSGL_CUDA_ARCH=900", f"-I{jit}/include", *flags))

    def config(entry: str, tuning: tuple[int, ...], cluster: int = 1) -> str:
        score = "bf16_t" if entry.startswith("bfloat16") else "fp32_t"
        return f"TopkSelectConfig<{score},int32_t,false,false,false,{','.join(map(str, tuning))},512,{cluster},false>"

    select = {}
    for entry, tunings in DEEP_SELECT.items():
        select[entry] = f"deep_select::TopkNormal<{','.join(config(entry, tuning) for tuning in tunings)}>::topk"
    for size, _ in CLUSTERS_PER_WAVE:
        select[f"cluster{size}"] = f"deep_select::TopkCluster<{config('bfloat16', DEEP_SELECT['bfloat16_1024'][0], size)}>::topk"
    vendor = jit / "csrc/deep_select/vendor"
    select_flags = [f"-I{vendor}", f"-I{vendor}/3rdparty/kerutils/include", f"-I{cutlass}"]
    select_flags += ["--expt-extended-lambda", "--use_fast_math", "--ftz=false", "-Xptxas=--register-usage-level=10"]
    v2 = {"paged": "TopKKernel<true>::transform_paged", "plan": "TopKKernel<true>::plan"}
    v2_flags = ("-DSGL_TOPK_MODE=1", "-DSGL_TOPK_V2_MAX_C8_OCC2=30", "-DSGL_TOPK_V2_MAX_C16_OCC1=7")  # exact mode; an H100's capacities
    return [
        library("deep_select", "deep_select/entry.cuh", select, *select_flags),
        library("sglang_v2_float32", "deepseek_v4/topk_v2.cuh", v2, *v2_flags),
        library("sglang_v2_bfloat16", "deepseek_v4/topk_v2.cuh", v2, *v2_flags, "-DSGL_TOPK_SCORE_BF16"),
        library("sglang_small", "deepseek_v4/topk_bf16_small.cuh", {"run": "TopKBF16Kernel<true>::transform"}),
    ]


def _flashinfer(data: Path) -> list[Library]:
    includes = ("cccl/cub", "cccl/libcudacxx/include", "cccl/thrust", "include", "csrc", "cutlass/include", "spdlog/include")
    dtypes = (f"-DFLASHINFER_ENABLE_{dtype}" for dtype in ("F16", "BF16", "FP8_E4M3", "FP8_E5M2"))
    flags = ("-std=c++17", "-use_fast_math", *(f"-I{data}/{include}" for include in includes), *dtypes)
    return [Library("qsa", Path(__file__).with_name("qsa_entry.cu"), flags), Library("mla_h8", data / "csrc/sparse_mla_sm90.cu", flags)]


def _deep_gemm(sglang_headers: Path, vllm_headers: Path) -> list[Library]:
    source = Path(__file__).with_name("deepgemm_entry.cu")
    flags = ("-std=c++20", "--expt-extended-lambda", "-Xptxas=--register-usage-level=10")  # those of its JIT
    return [
        Library("deepgemm_sglang", source, (*flags, f"-I{sglang_headers}")),
        Library("deepgemm_vllm", source, (*flags, f"-I{vllm_headers}", "-DVLLM")),
    ]


def _gvr_router(sources: Path, kernels: Path) -> Any:
    """GVR's host module, apart from the rest of FlashInfer, with its questions to the driver answered as for an H100."""
    os.environ["CUTE_DSL_ARCH"] = "sm_90a"
    for name in ("gvr2_topk_host.py", "gvr2_topk_decode.py"):
        shutil.copy(kernels / name, sources)
    sys.path.insert(0, str(sources))
    importlib.import_module("cutlass.cutlass_dsl.cutlass").cuda_helpers.get_device_attribute = lambda *_: SHARED_BYTES_PER_SM
    router: Any = importlib.import_module("gvr2_topk_host")
    router._sm_count, router._gate_first_call = lambda: SM_COUNT, lambda kernel: kernel
    return router


def _export_gvr(folder: Path, sources: Path, kernels: Path, shapes: Iterable[tuple[int, int, int, int]]) -> None:
    """Ask GVR's own router for each shape's kernel, and export what it picks."""
    router, index = _gvr_router(sources, kernels), folder / GVR_INDEX
    plans = json.loads(index.read_text()) if index.exists() else {}
    files: dict[int, str] = {}  # by the kernel's identity: the router keeps each one, and many shapes share it
    for rows, width, k, longest in shapes:
        for bound in (width, longest):
            key = gvr_key(rows, width, k, bound)
            if k not in GVR_KS or key in plans:
                continue
            family, kernel, *constants = router._varlen_launcher(rows, width, k, bound, 1, 1, hint_free=True)
            if id(kernel) not in files:
                files[id(kernel)] = f"gvr_{key}.so"
                kernel.export_to_c(str(sources / "gvr.o"), function_name="run")
                subprocess.run(["cc", "-shared", "-o", folder / files[id(kernel)], sources / "gvr.o"], check=True)
                print("built", files[id(kernel)], flush=True)
            plans[key] = [family, files[id(kernel)], constants]
            index.write_text(json.dumps(plans))
