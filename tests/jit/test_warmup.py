"""`warmup`'s arguments and report, and compiles outside it."""

import dataclasses
import logging
import shutil

import pytest
import torch

import cute_topk
from cute_topk import jit
from cute_topk.jit import devices, driver, library
from cute_topk.jit.toolchain import toolchain
from cute_topk.signatures import TopK

from .tiny.config import Add


@pytest.fixture
def a100(install_gpu, cache_folder):
    install_gpu((8, 0))
    return devices.device_at(0)


@pytest.mark.parametrize(
    ("signatures", "options", "error", "text"),
    [
        ([torch.float32], {}, TypeError, "signatures must be instances.*torch.float32"),
        ([TopK], {}, TypeError, "signatures must be instances"),
        ([], {"dtype": torch.int32}, (TypeError, ValueError), "dtype"),
        ([], {"k": 0}, ValueError, "k must"),
        ([], {"arch": "sm_75"}, ValueError, "arch must be one of sm_80.*'sm_75'"),
        ([], {"arch": "hopper"}, ValueError, "arch must be one of"),
        ([], {"arch": 90}, TypeError, "arch must be a string"),
        ([], {"arch": "sm_90a", "device": "cuda"}, ValueError, "device or arch"),
        ([], {"device": "gpu"}, ValueError, "device must name a device.*'gpu'"),
        ([], {"device": 0.5}, TypeError, "device must be"),
        ([], {"workers": 0}, ValueError, "workers must be from 1"),
        ([], {"workers": "4"}, TypeError, "workers must be an integer"),
        ([], {"progress": "yes"}, TypeError, "progress must be"),
    ],
)
def test_bad_arguments(signatures, options, error, text, cache_folder):
    with pytest.raises(error, match=text):
        cute_topk.warmup(*signatures, **options)
    assert not cache_folder.exists()


@pytest.mark.parametrize(
    ("signatures", "options", "top_ks"),
    [
        ([], {}, [(dtype, k) for dtype in (torch.float32, torch.bfloat16) for k in (512, 1024, 2048)]),
        ([], {"dtype": torch.float16, "k": 7}, [(torch.float16, 7)]),
        ([Add()], {"k": 7}, [(torch.float32, 7), (torch.bfloat16, 7)]),
        ([Add()], {}, []),
    ],
)
def test_the_short_forms(signatures, options, top_ks, monkeypatch):
    monkeypatch.setattr(library, "warm_cache", lambda asked, *_: list(asked))
    assert cute_topk.warmup(*signatures, **options, arch="sm_80") == [*signatures, *(TopK(dtype=dtype, k=k) for dtype, k in top_ks)]


def test_without_a_gpu_or_an_architecture_nothing_is_done(cache_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for report in (cute_topk.warmup(), cute_topk.warmup(device="cpu")):
        assert (report.compiled, report.loaded) == (0, 0)
    assert not cache_folder.exists()


@pytest.mark.compiles
def test_warmup_loads_in_order_prepares_once_and_repeats_for_nothing(a100):
    prepared = []

    @dataclasses.dataclass(frozen=True)
    class Preparing(Add):
        def _prepare(self, device):
            prepared.append(list(jit.kernels(self, device)))

    signature = Preparing((3, 1))
    cute_topk.warmup(Add((1,)), arch="sm_80")
    reports = [cute_topk.warmup(signature) for _ in range(20)]
    assert [(report.compiled, report.loaded) for report in reports] == [(1, 1)] + [(0, 0)] * 19
    assert min(report.seconds for report in reports) < 1e-4
    assert [[config.factor for config in configs] for configs in prepared] == [[3, 1]]


@pytest.mark.compiles
def test_a_second_gpu_loads_what_the_process_holds(a100, cache_folder, monkeypatch):
    loaded_on, load = [], driver.load_kernel
    monkeypatch.setattr(driver, "load_kernel", lambda index, *rest: loaded_on.append(index) or load(index, *rest))
    library.warm_device([Add()], a100)
    shutil.rmtree(cache_folder)
    report = library.warm_device([Add()], dataclasses.replace(a100, index=1))
    assert (report.compiled, report.loaded, loaded_on) == (0, 0, [0, 1])


@pytest.mark.compiles
def test_a_compile_outside_warmup_names_the_signature(a100, cache_folder, monkeypatch, caplog):
    monkeypatch.setenv("CUTE_TOPK_ON_COMPILE", "error")
    with pytest.raises(RuntimeError, match=r"add cute_topk.warmup\(.*Add\(factors=\(1,\), fault=None\)\)"):
        jit.kernels(Add(), a100)
    assert not list(cache_folder.iterdir())
    cute_topk.warmup(Add(), arch="sm_80")
    assert len(jit.kernels(Add(), a100)) == 1  # reading the cache is no compile

    monkeypatch.setenv("CUTE_TOPK_ON_COMPILE", "warn")
    assert jit.kernels(Add((2,)), a100) is jit.kernels(Add((2,)), a100)
    (warning,) = (record for record in caplog.records if record.levelno == logging.WARNING)
    assert "Add(factors=(2,)" in warning.getMessage()

    monkeypatch.setenv("CUTE_TOPK_ON_COMPILE", "loud")
    with pytest.raises(ValueError, match="CUTE_TOPK_ON_COMPILE must be 'warn', 'error' or unset, not 'loud'"):
        jit.kernels(Add((3,)), a100)


@pytest.mark.compiles
@pytest.mark.parametrize("progress", [None, True])
def test_the_progress_bar_is_for_terminals_unless_asked_for(progress, cache_folder, capsys):
    cute_topk.warmup(Add(), arch="sm_80", progress=progress)
    assert ("1/1" in capsys.readouterr().err) == bool(progress)


@pytest.mark.compiles
def test_a_stale_list_of_the_dsls_libraries_does_not_reach_the_compiler(cache_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("CUTE_DSL_LIBS", str(tmp_path / "removed/libcute_dsl_runtime.so"))
    assert cute_topk.warmup(Add(), arch="sm_80").compiled == 1


@pytest.mark.compiles
def test_both_of_thors_capabilities_take_the_same_kernels(install_gpu, cache_folder):
    install_gpu((10, 1))
    assert cute_topk.warmup(Add()).compiled == 1
    assert cute_topk.warmup(Add(), arch="11.0").loaded == 1
    (entry,) = cache_folder.iterdir()
    assert (b"-arch sm_101a " if toolchain().endswith("cu12") else b"-arch sm_110a ") in entry.read_bytes()  # ptxas notes its options
