"""`python -m cute_topk`."""

import pytest
import torch

from cute_topk import __main__ as command_line
from cute_topk import signatures
from cute_topk.jit import cache

from .processes import finish, start
from .representatives import REPRESENTATIVES
from .tiny.config import Add

KEY = f"some-sm_90a-{'0' * 32}"


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setattr(signatures, "Add", Add, raising=False)
    monkeypatch.setattr(signatures, "__all__", [*signatures.__all__, "Add"])

    def run(*arguments, status=0):
        try:
            command_line.main(arguments)
        except SystemExit as ending:
            assert ending.code == status
        else:
            assert status == 0
        printed = capsys.readouterr()
        return printed.out + printed.err

    return run


def test_info(cache_folder):
    cache.Cache().write(KEY, bytes(1 << 20))
    printed = finish(start(["-m", "cute_topk", "info"])).stdout
    assert str(cache_folder) in printed and "1 kernel(s), 1.0 MiB" in printed
    assert torch.__version__.partition("+")[0] in printed and "CuTe DSL        4." in printed
    assert (torch.cuda.get_device_name() if torch.cuda.is_available() else "none that PyTorch can use") in printed


def test_info_describes_each_gpu(run, install_gpu, cache_folder):
    install_gpu((8, 9))
    assert "Some GPU, sm_89, 40 SMs, 99 KiB of shared memory per block\n  clusters      40 of 1 at once" in run("info")
    install_gpu((7, 0))
    assert "cannot be used: cuda:0 (Some GPU) is sm_70" in run("info")
    assert not cache_folder.exists()


@pytest.mark.parametrize("signature", REPRESENTATIVES, ids=lambda signature: type(signature).__name__)
def test_a_signature_reads_back_as_it_prints(signature):
    assert command_line._signature(repr(signature)) == signature == command_line._signature(f"cute_topk.signatures.{signature!r}")


@pytest.mark.compiles
def test_warmup_fills_the_cache_for_each_architecture(run, cache_folder, tmp_path):
    (tmp_path / "model.txt").write_text("# the model's kernels\nAdd(factors=(1, 2))\n\nAdd()\n")
    printed = run("warmup", "--arch", "sm_80", "--arch", "9.0", "--progress", f"@{tmp_path}/model.txt")
    assert "sm_80: compiled 2, already cached 0" in printed and "9.0: compiled 2" in printed and "2/2" in printed
    assert "compiled 0, already cached 1" in run("warmup", "Add()", "--arch", "sm_90a")


@pytest.mark.compiles
def test_warmup_fails_if_it_cannot_store(run, cache_folder):
    cache_folder.touch()
    assert "could not be stored" in run("warmup", "Add()", "--arch", "sm_80", status=1)


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ([], 1, "name the one to build for with --arch"),
        (["--arch", "sm_80", "--arch", "sm_70"], 1, "--arch must be one of sm_80"),
        (["--arch", "sm_80", "--k", "0"], 1, "k must"),
        (["--dtype", "float33"], 2, "float33 is not a dtype"),
        (["TopK(dtype=float32)"], 2, "'k'"),
        (["TopK(dtype=float32, k=8, order=index)"], 2, "index is not a dtype"),
        (["TopK(k="], 2, "never closed"),
        (["print(1)"], 2, "print is not one of"),
        (["2048"], 2, "is not a signature"),
    ],
)
def test_warmup_explains_bad_arguments(arguments, status, text, run, cache_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert text in run("warmup", *arguments, status=status)
    assert not cache_folder.exists()


def test_clearing_removes_only_what_is_ours(run, cache_folder):
    assert "removed 0 kernel(s)" in run("cache", "clear")
    cache.Cache().write(KEY, b"code")
    theirs = ["notes.txt", "linux.kernel", "poetry.lock", f"{KEY}.kernel.backup"]
    for name in [*theirs, f"{KEY}.lock", f"{KEY}.a_1b.partial"]:
        (cache_folder / name).touch()
    assert "removed 1 kernel(s)" in run("cache", "clear")
    assert sorted(path.name for path in cache_folder.iterdir()) == sorted(theirs)
