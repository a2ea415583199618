import pytest
import torch

import cute_topk
from cute_topk.signatures import BlockMax, TopK

from .scores import SIGNATURES


@pytest.fixture(autouse=True)
def kernels_built_together(request):
    """Left to their first uses, the signatures would be compiled one after another while every test process waits."""
    on_gpu = "gpu" in request.fixturenames or ("device" in request.fixturenames and request.getfixturevalue("device").type == "cuda")
    if on_gpu and torch.cuda.is_available():
        block_maxima = {BlockMax(dtype=dtype) for dtype, _, _ in SIGNATURES}
        cute_topk.warmup(*(TopK(dtype=dtype, k=k, order=order) for dtype, k, order in SIGNATURES), *block_maxima)
