"""Turns a configuration into a compiled launcher: `launch(anchor, grid_x, grid_y, cluster, *scalars)`.

The anchor is any one-dimensional byte tensor on the GPU. It is never read: the FFI takes the device and its current stream from it.
"""

import importlib
import inspect
import platform
from collections.abc import Callable, Iterator
from typing import Any

import cutlass
from cutlass import Int32, cute
from cutlass._mlir import ir

from .contract import EXPORTED_NAME, KernelConfig, fields, is_record, scalar_types


def _assemble(record: type, scalars: Iterator[Any]) -> Any:
    return record(*(_assemble(kind, scalars) if is_record(kind) else next(scalars) for kind in fields(record).values()))


def _with_parameters(function: Callable[..., None], name: str, parameters: dict[str, Any]) -> Callable[..., None]:
    """Give a `*args` function the named and typed parameters that the DSL looks for."""
    listed = [inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind) for key, kind in parameters.items()]
    function.__dict__["__signature__"] = inspect.Signature(listed)
    function.__annotations__ = dict(parameters)
    function.__name__ = function.__qualname__ = name
    return function


def compile_kernel(config: KernelConfig, arch: str, options: str = "") -> Any:
    """Compile without a GPU. The result has `export_to_c`."""
    module, _, name = config.program.partition(":")
    body = getattr(importlib.import_module(module), name)
    kinds = {f"scalar{i}": getattr(cutlass, kind) for i, kind in enumerate(scalar_types(config.arguments))}

    def on_device(*scalars: Any) -> None:
        body(config, _assemble(config.arguments, iter(scalars)))

    kernel = cute.kernel(preprocess=False)(_with_parameters(on_device, f"cute_topk_{name}", kinds))

    def on_host(*values: Any) -> None:
        _, grid_x, grid_y, cluster, *scalars, stream = values
        kernel(*scalars).launch(
            grid=(grid_x, grid_y, 1),
            block=(config.threads, 1, 1),
            cluster=(cluster, 1, 1) if config.clustered else None,
            smem=config.shared_bytes,
            min_blocks_per_mp=config.blocks_per_sm,
            preferred_smem_carveout=100 if config.shared_bytes else 0,  # left out, the DSL asks the driver
            use_pdl=config.early_launch,
            stream=stream,
        )

    shape = {"anchor": cute.Tensor, "grid_x": Int32, "grid_y": Int32, "cluster": Int32}
    launcher = cute.jit(preprocess=False)(_with_parameters(on_host, "launch", shape | kinds | {"stream": inspect.Parameter.empty}))
    anchor = cute.runtime.make_fake_compact_tensor(cutlass.Uint8, (cute.sym_int(),))
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    examples = [kind(1) for kind in (Int32, Int32, Int32, *kinds.values())]
    return cute.compile(launcher, anchor, *examples, stream, options=f"--enable-tvm-ffi --gpu-arch {arch} {options}")


def _target_any_x86(module: Any) -> None:
    """Left alone, the launcher would use this CPU's AVX, and crash on an older one that shares the cache."""
    with module.context:
        baseline = ir.Attribute.parse('[["target-cpu", "x86-64"], ["target-features", "+sse2"]]')
        for operation in module.body.operations:
            if operation.operation.name == "llvm.func":
                operation.attributes["passthrough"] = baseline


def export_kernel(config: KernelConfig, arch: str, path: str) -> None:
    """Write an object file with the kernel and its launcher."""
    compiled = compile_kernel(config, arch)
    if platform.machine() == "x86_64":
        _target_any_x86(compiled.ir_module)
    compiled.export_to_c(path, function_name=EXPORTED_NAME)
