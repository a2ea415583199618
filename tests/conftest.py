import pytest
import torch

NO_GPU = "PyTorch sees no CUDA device, so no kernel can run here"


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip(NO_GPU)
    return torch.device("cuda", torch.cuda.current_device())


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Runs a test on the PyTorch reference and on the kernels."""
    return torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu")
