"""`python -m cute_topk`: describe the installation, fill the kernel cache, or empty it."""

import argparse
import ast
import dataclasses
import importlib.metadata
import logging
import platform
from collections.abc import Sequence
from typing import Any

import torch

from . import signatures, warmup
from .jit import Signature, cache, devices
from .jit.architectures import SUPPORTED, target_named
from .jit.toolchain import toolchain

EXAMPLE = "TopK(dtype=torch.bfloat16, k=2048, order='index')"


def _evaluate(node: ast.expr) -> Any:
    """The value of a literal, a dtype, or a call of a class in `signatures` on such values. Nothing else is run."""
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).rpartition(".")[2]
        if name not in signatures.__all__:
            raise ValueError(f"{name} is not one of {', '.join(signatures.__all__)}")
        return getattr(signatures, name)(*map(_evaluate, node.args), **{str(word.arg): _evaluate(word.value) for word in node.keywords})
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(map(_evaluate, node.elts))
    if isinstance(node, ast.Name | ast.Attribute):
        return _dtype(ast.unparse(node))
    return ast.literal_eval(node)


def _dtype(name: str) -> torch.dtype:
    found = vars(torch).get(name.removeprefix("torch."))
    if not isinstance(found, torch.dtype):
        raise argparse.ArgumentTypeError(f"{name} is not a dtype, as float32 and torch.bfloat16 are")
    return found


def _signature(text: str) -> Signature:
    """Reads a signature as Python prints it, and as CUTE_TOPK_ON_COMPILE names it."""
    try:
        value = _evaluate(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from error
    if not hasattr(value, "_variants"):
        raise argparse.ArgumentTypeError(f'{text!r} is not a signature, as "{EXAMPLE}" is')
    return value


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _show_info(_: argparse.Namespace) -> None:
    rows = [(package, _version(package)) for package in ("cute-topk", "torch", "cuda-bindings")]
    try:
        rows.append(("CuTe DSL", toolchain()))
    except (ImportError, RuntimeError) as error:
        rows.append(("CuTe DSL", f"cannot be imported: {error}"))
    rows.append(("Python", f"{platform.python_version()} on {platform.machine()}"))

    if not torch.cuda.is_available():
        rows.append(("GPU", "none that PyTorch can use; CPU tensors take the PyTorch reference"))
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        if reason := devices.obstacle(index):
            rows.append((f"cuda:{index}", f"cannot be used: {reason}"))
            continue
        device = devices.device_at(index)
        shared = f"{device.limits.block_smem_bytes >> 10} KiB of shared memory per block"
        rows.append((f"cuda:{index}", f"{device.name}, {device.arch}, {device.sm_count} SMs, {shared}"))
        rows.append(("  clusters", ", ".join(f"{count} of {size}" for size, count in device.waves) + " at once"))

    folder = cache.location()
    entries = [path for path in cache.files(folder) if path.suffix == cache.ENTRY_SUFFIX] if folder else []
    rows.append(("cache", str(folder or "none: this user has no home folder; set CUTE_TOPK_CACHE_DIR")))
    rows.append(("  holds", f"{len(entries)} kernel(s), {sum(path.stat().st_size for path in entries) / 2**20:.1f} MiB"))
    print("\n".join(f"{name:<16}{text}" for name, text in rows))


def _warm_up(options: argparse.Namespace) -> None:
    if not options.arch and devices.gpu_index(None) is None:
        raise RuntimeError(f"PyTorch sees no GPU: name the one to build for with --arch ({SUPPORTED})")
    for arch in options.arch:
        target_named(arch, "--arch")
    chosen = {"dtype": options.dtype, "k": options.k, "workers": options.workers, "progress": options.progress}
    for arch in options.arch or [None]:
        report = warmup(*options.signatures, arch=arch, **chosen)
        print(f"{arch or torch.cuda.get_device_name()}: compiled {report.compiled}, already cached {report.loaded}, {report.seconds:.1f} s")
    if cache.has_failed():  # a library carries on without its cache, but filling it is this command's whole purpose
        raise RuntimeError("the kernels could not be stored")


def _clear_cache(_: argparse.Namespace) -> None:
    folder = cache.location()
    paths = cache.files(folder) if folder else []
    for path in paths:
        path.unlink(missing_ok=True)
    print(f"removed {sum(path.suffix == cache.ENTRY_SUFFIX for path in paths)} kernel(s) from {folder or 'no cache'}")


def _signature_help() -> str:
    classes = (getattr(signatures, name) for name in signatures.__all__)
    listed = (f"  {kind.__name__}({', '.join(f'{field.name}=' for field in dataclasses.fields(kind))})" for kind in classes)
    return "\n".join(["signatures and their fields:", *listed])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m cute_topk", description="Compile and cache the sparse-attention kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="show versions, GPUs and the kernel cache").set_defaults(run=_show_info)

    warm = commands.add_parser(
        "warmup",
        help="compile kernels into the cache",
        description="Compile kernels into the cache. With no signature, --dtype or --k: top-k in float32 and bfloat16, k = 512 to 2048.",
        epilog=_signature_help(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        fromfile_prefix_chars="@",
    )
    warm.convert_arg_line_to_args = lambda line: [line] if line.strip() and not line.startswith("#") else []  # type: ignore[assignment]
    warm.set_defaults(run=_warm_up)
    warm.add_argument("signatures", nargs="*", type=_signature, metavar="SIGNATURE", help=f'as in "{EXAMPLE}"; or @FILE, with one a line')
    warm.add_argument("--dtype", type=_dtype, help="top-k on scores of this dtype")
    warm.add_argument("--k", type=int, help="top-k with this k")
    warm.add_argument("--arch", action="append", default=[], help=f"build without a GPU, for one of {SUPPORTED}; may be repeated")
    warm.add_argument("--workers", type=int, help="the most compiler processes at once (default: one per core, up to 16)")
    warm.add_argument("--progress", action=argparse.BooleanOptionalAction, help="draw a progress bar (default: on a terminal)")

    actions = commands.add_parser("cache", help="manage the kernel cache").add_subparsers(required=True, metavar="ACTION")
    actions.add_parser("clear", help="remove the cached kernels, and nothing else in their folder").set_defaults(run=_clear_cache)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except (ValueError, TypeError, RuntimeError, OSError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    main()
