from dataclasses import replace

import pytest
import torch

import cute_topk

from ..conftest import is_on_gpu
from .problems import MODELS

SIGNATURES = [model.signature for model in MODELS.values()]
SIGNATURES += [replace(MODELS["h64"].signature, k=64, order=order) for order in (None, "index", "value")]


@pytest.fixture(autouse=True)
def kernels_built_together(request):
    """Left to their first uses, the signatures would be compiled one after another while every test process waits."""
    if is_on_gpu(request.node) and torch.cuda.is_available():
        cute_topk.warmup(*SIGNATURES)
