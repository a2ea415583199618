import pytest
import torch

import cute_topk

from ..conftest import is_on_gpu


@pytest.fixture(autouse=True)
def kernels_built_together(request):
    """Left to their first uses, a module's `SIGNATURES` would be compiled one after another while every test process waits."""
    if is_on_gpu(request.node) and torch.cuda.is_available() and (signatures := getattr(request.module, "SIGNATURES", None)):
        cute_topk.warmup(*signatures)
