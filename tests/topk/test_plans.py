"""A remembered plan serves only the calls that it was made for."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import cute_topk
from cute_topk.ops.plans import layout_test

from .oracle import integers, verify
from .scores import scores

K = 512
OTHER_LAYOUTS = {
    "rows": lambda tensor: tensor[:3],
    "width": lambda tensor: tensor[:, :5],
    "strides": lambda tensor: tensor.T.contiguous().T,
    "dimensions": lambda tensor: tensor[..., None],
    "dtype": lambda tensor: tensor.int(),
    "device": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.to_sparse(),
    "no tensor": lambda tensor: tensor.tolist(),
}


@pytest.mark.parametrize("change", OTHER_LAYOUTS)
def test_the_layout_test_tells_layouts_apart(device, change):
    first, second = torch.zeros(2, device=device), torch.zeros(4, 6, device=device)
    fits, alive = layout_test([first, second]), weakref.ref(second)
    assert fits(first + 1, second + 1) and not fits(first, OTHER_LAYOUTS[change](second))
    del second
    assert alive() is None


@pytest.mark.parametrize("guards", [True, False], ids=["with PyTorch's guards", "without"])
def test_layouts_that_take_turns_under_the_same_options(device, guards, monkeypatch):
    if not guards:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    pool, lens, outs = scores(8, 9000 + guards, device), integers([7000, 600] * 4, device), integers([[0] * 2 * K] * 4, device)
    calls = [
        (pool[:4], lens[:4], outs[:, :K]),
        (pool[::2], lens[:4], outs[:, :K]),
        (pool[:4], lens[::2], outs[:, :K]),
        (pool[:4], lens[:4].long(), outs[:, :K]),
        (pool[:4], lens[:4], outs.view(8, K)[:4]),
        (pool[:4], lens[:4], outs[:, :K].long()),
        (pool[:4].bfloat16(), lens[:4], outs[:, :K]),
        (pool[:2], lens[:2], outs[:2, :K]),
    ]
    for logits, lengths, out in [call for call in calls * 2 for _ in range(3)]:
        verify(logits, lengths, K, cute_topk.indexer_topk(logits, lengths, K, out=out.fill_(-7)))
    with pytest.raises(ValueError, match="out must have shape"):
        cute_topk.indexer_topk(pool[:2], lens[:2], K, out=outs[:3, :K])


def test_threads_that_make_the_same_call_keep_their_tensors_apart(device):
    inputs = [scores(2, 3000, device, seed=seed) for seed in range(4)]
    with ThreadPoolExecutor(len(inputs)) as threads:
        results = list(threads.map(lambda logits: [cute_topk.indexer_topk(logits, None, K) for _ in range(300)], inputs))
    for logits, selections in zip(inputs, results, strict=True):
        verify(logits, None, K, selections[0])
        assert (torch.stack(selections).sort().values == selections[0].sort().values).all()
