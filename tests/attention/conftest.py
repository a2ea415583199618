import pytest
import torch

import cute_topk

from ..conftest import is_on_gpu, parameters
from .problems import MODELS, signature_of


@pytest.fixture(scope="session")
def selected_signatures(request):
    """Of the models that this run's GPU tests name."""
    named = [parameters(item).get("model") for item in request.session.items if is_on_gpu(item)]
    return [signature_of(model) for name, model in MODELS.items() if name in named]


@pytest.fixture(autouse=True)
def kernels_built_together(request):
    """Left to their first uses, the signatures would be compiled one after another while every test process waits."""
    if is_on_gpu(request.node) and torch.cuda.is_available() and (signatures := request.getfixturevalue("selected_signatures")):
        cute_topk.warmup(*signatures)
