"""A mistake that the host can see raises an error that names the argument, before anything is written."""

import pytest
import torch

import cute_topk
from cute_topk.signatures import BlockMax, TopK

from .oracle import CANARY


class Tensors:
    def __init__(self, device):
        self.device = device

    def __call__(self, *shape, dtype=torch.int32):
        return torch.full(shape, CANARY, dtype=dtype, device=self.device)

    def scores(self, *shape):
        return self(*shape, dtype=torch.float32)


def paged(t, **changes):
    return {"page_table": t(4, 2), "page_size": 64} | changes


# (error, the name that it must give, what differs from a good call with 4 rows)
WINDOWS = [
    (TypeError, "logits", lambda t: {"logits": [[1.0]]}),
    (TypeError, "logits", lambda t: {"logits": t(4, 100, dtype=torch.float64)}),
    (TypeError, "logits", lambda t: {"logits": t.scores(4, 100).to_sparse()}),
    (ValueError, "logits", lambda t: {"logits": t.scores(400)}),
    (ValueError, "logits", lambda t: {"logits": t.scores(100, 4).T}),
    (ValueError, "logits", lambda t: {"logits": t.scores(4, 100).to("meta")}),
    (ValueError, "logits", lambda t: {"logits": t.scores(1, 1).expand(1 << 31, 1)}),
    (TypeError, "lens", lambda t: {"lens": 100}),
    (TypeError, "lens", lambda t: {"lens": t.scores(4)}),
    (TypeError, "lens", lambda t: {"lens": t(4).view(torch.uint32)}),
    (ValueError, "lens", lambda t: {"lens": t(3)}),
    (ValueError, "lens", lambda t: {"lens": t(2, 2)}),
    (ValueError, "lens", lambda t: {"next_n": 2}),
    (ValueError, "lens", lambda t: {"lens": t(4).to("meta")}),
    (ValueError, "next_n", lambda t: {"next_n": 3}),
    (ValueError, "next_n", lambda t: {"next_n": 0}),
    (TypeError, "next_n", lambda t: {"next_n": True}),
    (ValueError, "next_n", lambda t: {"lens": None, "next_n": 2}),
    (ValueError, "compress_ratio", lambda t: {"compress_ratio": 0}),
    (TypeError, "compress_ratio", lambda t: {"compress_ratio": 1.0}),
    (ValueError, "compress_ratio", lambda t: {"lens": None, "compress_ratio": 4}),
    (ValueError, "starts", lambda t: {"starts": t(5)}),
    (TypeError, "ends", lambda t: {"lens": None, "ends": t(4, dtype=torch.int16)}),
    (ValueError, "ends", lambda t: {"ends": t(4)}),
]
TOPK = [
    (ValueError, "k", lambda t: {"k": 0}),
    (ValueError, "k", lambda t: {"k": 16385}),
    (ValueError, "k", lambda t: {"k": 4097, "order": "index"}),
    (TypeError, "k", lambda t: {"k": 8.0}),
    (TypeError, "k", lambda t: {"k": torch.tensor(8)}),
    (ValueError, "order", lambda t: {"order": "sorted"}),
    (ValueError, "order", lambda t: {"order": ["index"]}),
    (ValueError, "on_nan", lambda t: {"on_nan": None}),
    (ValueError, "offsets", lambda t: {"offsets": t(4, 1)}),
    (ValueError, "offsets", lambda t: paged(t, offsets=t(4))),
    (TypeError, "page_table", lambda t: paged(t, page_table=t(4, 2, dtype=torch.int64))),
    (ValueError, "page_table", lambda t: paged(t, page_table=t(3, 2))),
    (ValueError, "page_table", lambda t: paged(t, page_table=t(0, 2))),
    (ValueError, "page_table", lambda t: paged(t, page_table=t(4, 4)[:, ::2])),
    (ValueError, "page_table", lambda t: {"page_size": 64}),
    (ValueError, "page_size", lambda t: paged(t, page_size=None)),
    (ValueError, "page_size", lambda t: paged(t, page_size=0)),
    (ValueError, "requests", lambda t: {"requests": t(4)}),
    (ValueError, "requests", lambda t: paged(t, requests=t(2))),
    (ValueError, "fill", lambda t: {"fill": 1 << 31}),
    (ValueError, "fill", lambda t: {"fill": 1 << 31, "out": t(4, 8, dtype=torch.int64), "out_positions": t(4, 8)}),
    (TypeError, "fill", lambda t: {"fill": -1.0}),
    (TypeError, "out", lambda t: {"out": t.scores(4, 8)}),
    (ValueError, "out", lambda t: {"out": t(4, 9)}),
    (ValueError, "out", lambda t: {"out": t(1, 8).expand(4, 8)}),
    (ValueError, "out", lambda t: {"out": t(32).as_strided((4, 8), (7, 1))}),
    (ValueError, "out", lambda t: {"out": t(8, 4).T}),
    (TypeError, "out_values", lambda t: {"out_values": t(4, 8, dtype=torch.bfloat16)}),
    (ValueError, "out_positions", lambda t: {"out_positions": t(3, 8)}),
]
BLOCK_MAX = [
    (ValueError, "block_size", lambda t: {"block_size": 12}),
    (ValueError, "block_size", lambda t: {"block_size": 256}),
    (ValueError, "block_size", lambda t: {"block_size": 0, "out": None}),
    (TypeError, "block_size", lambda t: {"block_size": 8.0}),
    (TypeError, "logits", lambda t: {"logits": None, "out": None}),
    (TypeError, "keep_last", lambda t: {"keep_last": "no"}),
    (ValueError, "skip_up_to", lambda t: {"skip_up_to": -1}),
    (TypeError, "out", lambda t: {"out": t(4, 13)}),
    (ValueError, "out", lambda t: {"out": t.scores(3, 13)}),
    (ValueError, "out", lambda t: {"out": t.scores(1, 13).expand(4, 13)}),
    (TypeError, "out_lens", lambda t: {"out_lens": t.scores(4)}),
    (ValueError, "out_lens", lambda t: {"out_lens": t(1).expand(4)}),
    (ValueError, "out_lens", lambda t: dict.fromkeys(("lens", "out_lens"), t(4))),
]


def assert_refused(operation, good, error, name, changes):
    """The good call comes first, so that the bad one could be mistaken for it."""
    operation(**good())
    arguments = good() | changes
    with pytest.raises(error, match=rf"\b{name}\b"):
        operation(**arguments)
    assert all((value == CANARY).all() for key, value in arguments.items() if key.startswith("out") and value is not None)


@pytest.mark.parametrize(("error", "name", "changes"), WINDOWS + TOPK)
def test_indexer_topk_refuses(device, error, name, changes):
    t = Tensors(device)

    def good():
        return {"logits": t.scores(4, 100), "lens": t(4).fill_(100), "k": 8, "out": t(4, 8), "out_values": t.scores(4, 8)}

    assert_refused(cute_topk.indexer_topk, good, error, name, changes(t))


@pytest.mark.parametrize(("error", "name", "changes"), WINDOWS + BLOCK_MAX)
def test_block_max_refuses(device, error, name, changes):
    t = Tensors(device)

    def good():
        return {"logits": t.scores(4, 100), "lens": t(4).fill_(100), "out": t.scores(4, 13), "out_lens": t(4)}

    assert_refused(cute_topk.block_max, good, error, name, changes(t))


@pytest.mark.cuda_only
def test_lens_left_on_the_cpu(gpu):
    with pytest.raises(ValueError, match=r"lens must be on cuda:\d+ .* got cpu"):
        cute_topk.indexer_topk(torch.zeros(1, 10, device=gpu), torch.tensor([10]), 2)


@pytest.mark.parametrize(
    ("error", "name", "make"),
    [
        (TypeError, "dtype", lambda: TopK(dtype="float32", k=8)),
        (ValueError, "k", lambda: TopK(dtype=torch.float32, k=-1)),
        (ValueError, "order", lambda: TopK(dtype=torch.float32, k=8, order="any")),
        (TypeError, "positional", lambda: TopK(torch.float32, 8)),
        (TypeError, "dtype", lambda: BlockMax(dtype=torch.int32)),
    ],
)
def test_signatures_refuse(error, name, make):
    with pytest.raises(error, match=rf"\b{name}\b"):
        make()
