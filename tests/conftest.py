import os

import pytest
import torch

from cute_topk.ops import plans

from .recording import Recorder

NO_GPU = "PyTorch sees no CUDA device, so no kernel can run here"


def pytest_configure():
    """Parallel workers share the cores out. PyTorch's threads spin as they wait, so more of them than cores is several times slower."""
    torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1))))


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip(NO_GPU)
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Runs a test on the PyTorch reference and on the kernels."""
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def no_plans():
    """For a test that changes how plans are made: none from before it serves it, and none of its own outlives it."""
    plans.cache.clear()
    yield
    plans.cache.clear()


@pytest.fixture
def recorder(monkeypatch, no_plans):
    return Recorder(monkeypatch)


def is_on_gpu(item):
    return "gpu" in item.fixturenames or parameters(item).get("device") == "cuda"


def parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in filter(is_on_gpu, items):
        item.add_marker("on_gpu")
