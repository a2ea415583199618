"""Turns a configuration into machine code: one kernel, whose parameters are the scalars of the configuration's `arguments`."""

import importlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import cutlass
from cutlass import GridConstant, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass.experimental.cuda.tensor_map import TensorMap, create_tensor_map_tiled

from .contract import KernelConfig, fields, is_record, parameters
from .primitives.asm import statement

_FAT_BINARY = bytes.fromhex("50ed55ba")  # how the driver's container for machine code begins


def _assemble(record: type, scalars: Iterator[Any]) -> Any:
    return record(*(_assemble(kind, scalars) if is_record(kind) else next(scalars) for kind in fields(record).values()))


def _with_parameters(function: Callable[..., None], name: str, types: dict[str, Any]) -> Callable[..., None]:
    """Give a `*args` function the named and typed parameters that the DSL looks for."""
    listed = [inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=kind) for key, kind in types.items()]
    function.__dict__["__signature__"] = inspect.Signature(listed)
    function.__annotations__ = dict(types)
    function.__name__ = function.__qualname__ = name
    return function


def compile_kernel(config: KernelConfig, arch: str, options: str = "") -> bytes:
    """Needs no GPU. `options` are the DSL's."""
    module, _, name = config.program.partition(":")
    body = getattr(importlib.import_module(module), name)
    kinds = list(parameters(config.arguments).values())
    # The launcher makes up a tensor map from an address. Only its type reaches the kernel.
    on_host_types = {f"scalar{i}": Int64 if kind == "TensorMap" else getattr(cutlass, kind) for i, kind in enumerate(kinds)}
    on_device_types = on_host_types | {f"scalar{i}": GridConstant[TensorMap] for i, kind in enumerate(kinds) if kind == "TensorMap"}

    def on_device(*given: Any) -> None:
        scalars = [Int64(value.get_ptr().toint()) if isinstance(value, TensorMap) else value for value in given]
        statement("", *scalars)  # DSL 4.9 drops a parameter that nothing uses, and the host packs them all
        body(config, _assemble(config.arguments, iter(scalars)))

    kernel = cute.kernel(preprocess=False)(_with_parameters(on_device, f"cute_topk_{name}", on_device_types))

    def on_host(blocks: Int32, *scalars: Any) -> None:
        """Never run: the DSL compiles only a kernel that something launches. A constant grid could find its way into the code."""
        given = zip(scalars, kinds, strict=True)
        kernel(*(create_tensor_map_tiled(value, Int32, [4], [], [4]) if kind == "TensorMap" else value for value, kind in given)).launch(
            grid=(blocks, blocks, 1),
            block=(config.threads, 1, 1),
            cluster=(blocks, 1, 1) if config.clustered else None,
            smem=config.smem_bytes,
            min_blocks_per_mp=config.blocks_per_sm,
            preferred_smem_carveout=0,  # left out, the DSL asks the driver
            use_pdl=config.use_pdl,
        )

    types = {"blocks": Int32} | on_host_types
    launcher = cute.jit(preprocess=False)(_with_parameters(on_host, "launch", types))
    examples = [kind(1) for kind in types.values()]
    return _machine_code(cute.compile(launcher, *examples, options=f"--gpu-arch {arch} {options}", no_jit_engine=True).ir_module)


def _machine_code(module: Any) -> bytes:
    """It is a constant of the host's code."""
    constants = (operation.attributes["value"] for operation in module.body.operations if "value" in operation.attributes)
    strings = (ir.StringAttr(constant).value_bytes for constant in constants if isinstance(constant, ir.StringAttr))
    found = [string for string in strings if string.startswith(_FAT_BINARY)]
    if len(found) != 1:
        raise RuntimeError(f"DSL {cutlass.__version__} made {len(found)} binaries of one kernel")
    return found[0]
