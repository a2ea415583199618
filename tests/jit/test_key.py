"""What changes a kernel's name in the cache, and what must not."""

import dataclasses
import platform
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import cute_topk
from cute_topk.jit import key, toolchain

from .processes import ROOT, finish, run_python, start_python
from .tiny.config import AddConfig

CONFIG = AddConfig(1)


def test_the_key_covers_configuration_architecture_host_and_compiler(monkeypatch):
    keys = [key.kernel_key(CONFIG, "sm_90a"), key.kernel_key(CONFIG, "sm_80"), key.kernel_key(AddConfig(2), "sm_90a")]
    changes = [
        lambda: monkeypatch.setattr(platform, "machine", lambda: "another"),
        lambda: monkeypatch.setattr(key, "toolchain", lambda: "4.0.0 cu12"),
        lambda: monkeypatch.setattr(key, "toolchain", lambda: "4.0.0 cu13"),
        lambda: monkeypatch.setenv("CUTE_DSL_LINEINFO", "true"),
    ]
    for change in changes:
        change()
        keys.append(key.kernel_key(CONFIG, "sm_90a"))
    assert len({name.rpartition("-")[2] for name in keys}) == len(keys)


def test_the_key_ignores_what_does_not_reach_the_code(monkeypatch):
    expected = key.kernel_key(CONFIG, "sm_90a")
    monkeypatch.setenv("CUTE_DSL_CACHE_DIR", "/elsewhere")
    assert key.kernel_key(AddConfig(np.int64(1)), "sm_90a") == expected


@pytest.mark.compiles
def test_the_compiler_is_known_from_its_files_and_never_imported(cache_folder):
    script = """
        import sys
        from cute_topk.jit import toolchain

        cute_topk.warmup(Add(), arch="sm_80")
        print("cutlass" in sys.modules, toolchain._from_files() == toolchain._from_import())
    """
    assert run_python(script).stdout == "False True\n"


@pytest.mark.parametrize(("driver", "found"), [(None, "4.8.1 cu13"), (14000, "4.8.1 cu13"), (12090, "4.8.1 cu12"), (11080, None)])
def test_the_build_is_the_newest_that_the_driver_supports(driver, found, tmp_path, monkeypatch):
    libraries = tmp_path / "cutlass/_mlir/_mlir_libs"
    libraries.mkdir(parents=True)
    (tmp_path / "cutlass/__init__.py").write_text('import nothing\n__version__ = "4.8.1"\n')
    for build in (12, 13):
        (libraries / f"_cutlass_ir.cu{build}.cpython-312-x86_64-linux-gnu.so").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cutlass", raising=False)
    monkeypatch.setattr(toolchain.driver, "version", lambda: driver)
    assert toolchain._from_files() == found


def test_a_field_with_no_stable_spelling_is_refused():
    with pytest.raises(TypeError, match="configuration may hold"):
        key.kernel_key(dataclasses.replace(CONFIG, factor=object()), "sm_90a")


@pytest.fixture
def checkout(tmp_path):
    """A copy of the package, with the tiny family moved in among the kernels as `tiny`, which imports `near`, which imports `far`."""
    for folder in ("cute_topk", "tests/jit/tiny"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    kernels = tmp_path / "cute_topk/kernels"
    shutil.copytree(tmp_path / "tests/jit/tiny", kernels / "tiny")
    config = kernels / "tiny/config.py"
    config.write_text(config.read_text().replace("tests.jit.tiny", "cute_topk.kernels.tiny"))
    files = {
        "tiny/inner/part.py": "def later():\n    from ... import near\n",
        "near/__init__.py": "import cute_topk.kernels.far",
        "far.py": "",
        "unrelated/__init__.py": "",
    }
    for name, text in files.items():
        (kernels / name).parent.mkdir(exist_ok=True)
        (kernels / name).write_text(text)
    (tmp_path / "tests/__init__.py").touch()
    return tmp_path


def test_the_key_follows_imports_and_holds_no_path(checkout):
    covered = ["tiny/kernel.py", "tiny/inner/part.py", "near/__init__.py", "far.py", "primitives/asm.py", "contract.py", "entry.py"]
    uncovered = ["unrelated/__init__.py", "topk/__init__.py", "../ops/topk.py"]
    script = f"""
        from pathlib import Path
        from cute_topk.jit import key
        from cute_topk.kernels.tiny.config import AddConfig

        print(Path(cute_topk.__file__).parents[1], key.kernel_key(Add()._variants(cute_topk.kernels.contract.LIMITS["sm_80"])[0], "sm_80"))
        for name in {covered + uncovered}:
            before = key.kernel_key(AddConfig(1), "sm_80")
            with open(Path("cute_topk/kernels", name), "a") as file:
                file.write("\\n# edited")
            key.forget_sources()
            if key.kernel_key(AddConfig(1), "sm_80") != before:
                print(name)
    """
    folder, moved_key, *changed = run_python(script, path=checkout).stdout.split()
    assert Path(folder) == checkout != Path(cute_topk.__file__).parents[1]
    assert moved_key == key.kernel_key(CONFIG, "sm_80")
    assert changed == covered


@pytest.mark.compiles
def test_sources_that_change_under_a_running_process_are_never_stored_under_the_old_key(checkout, cache_folder):
    script = """
        cute_topk.jit.key.sources(Add()._variants(cute_topk.kernels.contract.LIMITS["sm_80"])[0])
        with open("tests/jit/tiny/kernel.py", "a") as file:
            file.write("# upgraded")
        cute_topk.warmup(Add(), arch="sm_80")
    """
    assert "have changed since this process started" in finish(start_python(script, path=checkout), status=1).stderr
    assert not list(cache_folder.iterdir())


def upgrade(name):
    """A statement that changes one of the package's files, and neither its size nor its time."""
    return (
        f"import os, pathlib; path = pathlib.Path('cute_topk/{name}'); old = path.stat(); "
        "path.write_text(path.read_text().replace(' the ', ' THE ', 1)); os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))"
    )


@pytest.mark.parametrize(
    "change",
    [
        upgrade("kernels/contract.py"),
        upgrade("kernels/primitives/memory.py"),
        upgrade("ops/topk.py"),
        upgrade("compat/flash_mla.py") + "; import cute_topk.compat.flash_mla",
        "import shutil; shutil.rmtree('cute_topk/kernels')",
        "open('cute_topk/kernels/entry.py', 'w').write('def half(')",
    ],
    ids=["shared", "device", "host", "imported-later", "removed", "half-written"],
)
def test_a_package_upgraded_before_its_first_compile_is_refused(change, checkout, cache_folder):
    process = start_python(f"{change}\ncute_topk.warmup(Add(), arch='sm_80')", path=checkout)
    assert "has changed since this process imported cute_topk: restart" in finish(process, status=1).stderr.splitlines()[-1]
    assert not cache_folder.exists()


@pytest.mark.compiles
def test_an_upgraded_package_keeps_its_kernels_and_loads_none_from_a_newer_process(checkout, cache_folder):
    script = f"""
        import pytest
        from cute_topk import jit
        from cute_topk.kernels.contract import LIMITS, Device

        jit.driver.load_kernel = lambda *_: (None, [(0, 8), (8, 4)])  # the tiny kernel's parameters
        jit.library._held[Add((2,))._variants(LIMITS["sm_80"])[0], "sm_80"] = b""
        device = Device(0, "A100", "sm_80", LIMITS["sm_80"], 108, ((1, 108),))
        {upgrade("kernels/contract.py")}
        print("upgraded", flush=True)
        input()
        with pytest.raises(RuntimeError, match="kernels/contract.py has changed.*restart"):
            jit.kernels(Add(), device)
        print(len(jit.kernels(Add((2,)), device)))
    """
    older = start_python(script, path=checkout)
    assert older.stdout.readline() == "upgraded\n"
    assert run_python("print(cute_topk.warmup(Add(), arch='sm_80').compiled)", path=checkout).stdout == "1\n"
    older.stdin.write("\n")
    assert finish(older).stdout == "1\n"


@pytest.mark.compiles
def test_installing_the_same_version_again_is_no_upgrade(checkout, cache_folder):
    script = """
        import os, shutil

        os.rename("cute_topk", "removed")
        shutil.copytree("removed", "cute_topk", copy_function=shutil.copy)
        print(cute_topk.warmup(Add(), arch="sm_80").compiled)
    """
    assert run_python(script, path=checkout).stdout == "1\n"
