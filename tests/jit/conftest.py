from types import SimpleNamespace

import pytest
import torch

from cute_topk.jit import devices, driver, library


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    """An empty cache, for this process and those that it starts."""
    folder = tmp_path / "cache"
    monkeypatch.setenv("CUTE_TOPK_CACHE_DIR", str(folder))
    monkeypatch.delenv("CUTE_TOPK_ON_COMPILE", raising=False)
    return folder


@pytest.fixture
def install_gpu(monkeypatch):
    """Makes PyTorch report one GPU of some compute capability, in a process that holds no kernels yet. Nothing can be launched on it."""

    def install(capability):
        properties = SimpleNamespace(name="Some GPU", major=capability[0], minor=capability[1], multi_processor_count=40)
        answers = {
            "is_available": True,
            "device_count": 1,
            "current_device": 0,
            "get_device_capability": capability,
            "get_device_name": properties.name,
            "get_device_properties": properties,
        }
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
        for module, names in ((devices, ("_real", "_described")), (library, ("_held", "_loaded", "_by_signature"))):
            for name in names:
                monkeypatch.setattr(module, name, {})
        monkeypatch.setattr(library, "_warm", set())
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)
        monkeypatch.setattr(driver, "green_context", lambda *_: None)
        monkeypatch.setattr(driver, "load_kernel", lambda *_: (None, [(0, 8), (8, 4)]))  # the tiny kernel's parameters

    return install
