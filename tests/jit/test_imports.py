"""Importing has no side effects, and imports point one way."""

import ast
import importlib.util
from pathlib import Path

import pytest

import cute_topk

from .processes import finish, start

PACKAGE = Path(cute_topk.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path for path in PACKAGE.rglob("*.py")
}

# What each part of the package may import from the others.
ALLOWED = {
    "kernels": set(),
    "jit": {"kernels"},
    "sources": {"kernels"},
    "reference": {"kernels", "sources"},
    "ops": {"kernels", "sources", "reference", "jit"},
    "signatures": {"ops"},
    "compat": {"kernels", "sources", "reference", "jit", "signatures", "ops"},
    "integrations": {"compat", "ops", "signatures", "sources", "jit", "__init__"},
    "distributed": {"sources", "ops", "__init__"},
    "__init__": {"sources", "reference", "jit", "signatures", "ops"},
    "__main__": {"jit", "signatures", "__init__"},
}


def imports_of(module):
    """The modules that a module's source imports, at the top or within a function."""
    path, found = MODULES[module], set()
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            found |= {f"{base}.{alias.name}" if f"{base}.{alias.name}" in MODULES else base for alias in node.names}
    return found


def part_of(module):
    return [*module.split("."), "__init__"][1]


def modules_in(part):
    return [module for module in MODULES if part_of(module) == part]


@pytest.mark.parametrize("part", ALLOWED)
def test_imports_point_one_way(part):
    assert modules_in(part)
    edges = [(module, other) for module in modules_in(part) for other in imports_of(module) if other in MODULES]
    assert [(module, other) for module, other in edges if part_of(other) not in ALLOWED[part] | {part}] == []


def test_every_part_has_a_rule():
    assert set(map(part_of, MODULES)) == set(ALLOWED)


def test_no_kernel_family_imports_another():
    def family(module):
        return [*module.split("."), "", ""][2] if part_of(module) == "kernels" else ""

    shared = {"", "common", "contract", "formats", "primitives"}
    edges = [(module, other) for module in modules_in("kernels") for other in imports_of(module) if other in MODULES]
    assert [(module, other) for module, other in edges if family(other) not in shared | {family(module)}] == []


def test_jit_knows_no_kernel():
    known = {other for module in modules_in("jit") for other in imports_of(module) if other.startswith("cute_topk.kernels")}
    assert known == {"cute_topk.kernels.contract", "cute_topk.kernels.entry"}


def test_kernels_do_not_need_torch():
    assert [module for module in modules_in("kernels") if any(name.partition(".")[0] == "torch" for name in imports_of(module))] == []


def test_only_the_worker_imports_device_code():
    pending = {module for module in MODULES if part_of(module) != "kernels"} - {"cute_topk.jit.worker"}
    reached = set()
    while pending:
        reached |= pending
        pending = {other for module in pending for other in imports_of(module) if other in MODULES} - reached
    with_compiler = {module for module in reached if any(name.partition(".")[0] == "cutlass" for name in imports_of(module))}
    assert with_compiler == {"cute_topk.jit.toolchain"}  # if it cannot tell the version from the files


def test_importing_writes_nothing_starts_nothing_and_leaves_the_compiler_alone(tmp_path):
    script = """if True:
        import os, sys, threading, torch

        def watch(event, arguments):
            writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if writes or event in ("os.mkdir", "subprocess.Popen", "os.fork"):
                print(event, arguments)

        before, threads = set(sys.modules), threading.active_count()
        sys.addaudithook(watch)
        import cute_topk
        from cute_topk.compat import deep_gemm, flash_mla, onnxruntime, sglang, trtllm, vllm
        print(sorted({"cutlass", "tvm_ffi", "triton", "torch._dynamo"} & (set(sys.modules) - before)))
        print(torch.cuda.is_initialized(), threading.active_count() - threads)
    """
    result = finish(start(["-B", "-c", script], HOME=tmp_path, XDG_CACHE_HOME=None, CUTE_TOPK_CACHE_DIR=None))
    assert result.stdout == "[]\nFalse 0\n"
    assert not list(tmp_path.iterdir())
