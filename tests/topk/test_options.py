"""Each option's meaning on cases small enough to write down, and on device values that cannot be trusted."""

import math
from itertools import product

import numpy
import pytest
import torch

import cute_topk
from cute_topk import jit

from .oracle import Framed, integers, select, verify
from .scores import misplaced, scores

NAN, INF = math.nan, math.inf
INT32_MAX = (1 << 31) - 1
ROW = [3.0, 7.0, 1.0, 7.0, 5.0, 9.0]

# name: (rows of scores, k, options with lists for tensors, indices)
WRITTEN = {
    "ascending positions": ([ROW], 3, {}, [[1, 3, 5]]),
    "descending scores": ([ROW], 4, {"order": "value"}, [[5, 1, 3, 4]]),
    "a tie goes to the lowest position": ([ROW], 2, {}, [[1, 5]]),
    "zeros tie": ([[-1.0, -0.0, 0.0, -0.0, 0.0]], 3, {"order": "value"}, [[1, 2, 3]]),
    "NaNs tie above infinity": ([[INF, -NAN, 1.0, NAN]], 3, {"order": "value"}, [[1, 3, 0]]),
    "a NaN selects the first": ([[1.0, NAN, 2.0], [1.0, 3.0, 2.0]], 2, {"on_nan": "first", "offsets": [10, 20]}, [[10, 10], [21, 22]]),
    "a NaN in a row of k": ([[1.0, NAN]], 2, {"on_nan": "first"}, [[0, 1]]),
    "nor does it abort": ([[1.0, NAN]], 2, {"on_nan": "abort"}, [[0, 1]]),
    "k above the width": ([[1.0, -INF, 2.0]], 5, {"order": "value", "fill": -7}, [[2, 0, 1, -7, -7]]),
    "drafts": ([ROW, ROW], 2, {"lens": [6], "next_n": 2}, [[1, 3], [1, 5]]),
    "a length for each draft": ([ROW, ROW], 2, {"lens": [[7, 3]], "next_n": 2, "compress_ratio": 2}, [[0, 1], [0, -1]]),
    "lens counts from the start": ([ROW], 2, {"lens": [3], "starts": [2]}, [[1, 2]]),
    "ends is a column": ([ROW], 2, {"ends": [3], "starts": [2]}, [[0, -1]]),
    "fill is not offset": ([ROW], 2, {"lens": [1], "offsets": [100]}, [[100, -1]]),
    "an offset past int32": ([ROW], 3, {"offsets": [INT32_MAX - 3]}, [[INT32_MAX - 2, INT32_MAX, -1]]),
    "pages": ([ROW], 3, {"page_table": [[4, 0]], "page_size": 3}, [[13, 0, 2]]),
    "a negative and a missing page": ([ROW], 3, {"page_table": [[4, -1]], "page_size": 2}, [[9, -1, -1]]),
    "a slot past int32": ([ROW], 3, {"page_table": [[1 << 30, (1 << 30) - 1, 0]], "page_size": 2}, [[-1, INT32_MAX, 1]]),
    "a table row for two rows": ([ROW] * 4, 1, {"page_table": [[1], [2]], "page_size": 10}, [[15], [15], [25], [25]]),
    "requests": ([ROW] * 3, 1, {"page_table": [[1], [2]], "page_size": 10, "requests": [1, 2, 0]}, [[25], [-1], [15]]),
    "a table without pages": ([ROW], 1, {"page_table": [[]], "page_size": 10}, [[-1]]),
    "no width": ([[], []], 2, {}, [[-1, -1], [-1, -1]]),
}


@pytest.mark.parametrize(("rows", "k", "options", "expected"), WRITTEN.values(), ids=WRITTEN)
def test_written_cases(device, rows, k, options, expected):
    options = {"order": "index"} | {name: integers(value, device) if isinstance(value, list) else value for name, value in options.items()}
    lens = options.pop("lens", None)
    assert select(torch.tensor(rows, device=device), lens, k, out_values=True, out_positions=torch.int64, **options).tolist() == expected


@pytest.mark.parametrize("mapping", ["offsets", "page_table"])
@pytest.mark.parametrize("out", [torch.int32, torch.int64], ids=str)
def test_a_mapping_without_other_outputs(device, mapping, out):
    logits, lens = scores(3, 50000, device).argsort().float(), integers([50000, 5000, 100], device)
    table = torch.arange(3 * 800, device=device, dtype=torch.int32).flip(0).view(3, 800)
    options = {"offsets": lens * 2} if mapping == "offsets" else {"page_table": table, "page_size": 64}
    unordered = cute_topk.indexer_topk(logits, lens, 512, **options, out=logits.new_empty(3, 512, dtype=out))
    assert torch.equal(unordered.sort().values, select(logits, lens, 512, **options, order="index", out=out).sort().values)


def test_a_leader_maps_its_winners_through_a_short_table_with_holes(gpu):
    """With fewer winners than threads, about as many, and more."""
    logits = scores(2, 40_000, gpu).argsort().float()
    table = scores(2, 600, gpu).argsort().int()
    table[:, ::7] = -1
    with jit.pretend(sm_count=4, largest_cluster=2):
        for k, page_size in product((100, 1024, 4096), (64, 70)):
            options = {"page_table": table, "page_size": page_size}
            expected = cute_topk.reference.indexer_topk(logits, None, k, **options)
            assert torch.equal(cute_topk.indexer_topk(logits, None, k, **options).sort().values, expected.sort().values)


@pytest.mark.parametrize("width", [3000, 300_000])
@pytest.mark.parametrize("order", [None, "index"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_single_nan_is_found_anywhere(device, width, order, dtype):
    places = [0, 1, width // 2 + 1, width - 2, width - 1]
    logits = misplaced(scores(len(places) + 1, width, device, dtype=dtype), offset=1, spare=2)
    logits[range(len(places)), places] = torch.tensor([NAN, -NAN, NAN, -NAN, NAN], device=device).to(dtype)
    indices = select(logits, None, 512, order=order, on_nan="first", out_values=True)
    assert (indices == 0).all(1).tolist() == [True] * len(places) + [False]


def test_abort_raises_on_the_cpu():
    with pytest.raises(RuntimeError):
        cute_topk.indexer_topk(torch.tensor([[1.0, 2.0, 3.0], [1.0, NAN, 3.0]]), None, 2, on_nan="abort")


def extremes(dtype):
    limits = torch.iinfo(dtype)
    values = [limits.min, limits.min + 1, -(1 << 31), -1, 0, 1, 7000, INT32_MAX, limits.max - 1, limits.max]
    return values + ([1 << 31, (1 << 32) + 5, 5 - (1 << 32), 1 << 33] if dtype == torch.int64 else [2, 3])


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("order", [None, "index"])
def test_untrusted_values(device, dtype, order):
    values = integers(extremes(dtype), device, dtype)
    firsts, seconds = torch.cartesian_prod(values, values).unbind(1)
    logits = misplaced(scores(len(firsts), 9000, device), offset=3, spare=1)
    entries = integers(extremes(torch.int32), device).expand(2, -1)
    for lens, options in [
        (firsts, {"starts": seconds}),
        (None, {"starts": seconds, "ends": firsts}),
        (firsts[::2], {"next_n": 2, "compress_ratio": 3}),
        (firsts, {"compress_ratio": 1 << 20}),
        (seconds.reshape(-1, 2), {"next_n": 2, "compress_ratio": INT32_MAX}),
        (None, {"offsets": seconds}),
        (None, {"offsets": seconds, "out": torch.int64, "fill": -2}),
        (None, {"page_table": entries, "page_size": 700, "requests": seconds}),
        (None, {"page_table": entries, "page_size": INT32_MAX, "out": torch.int64}),
        (None, {"page_table": entries[:0], "page_size": 1, "requests": seconds}),
    ]:
        select(logits, lens, 64, order=order, out_positions=torch.int32, **options)


def test_a_fill_that_needs_64_bits(device):
    select(scores(2, 100, device), integers([100, 3], device), 8, fill=-(1 << 40), out=torch.int64, out_positions=torch.int64)


def test_numpy_integers(device):
    logits, lens = scores(4, 5000, device), integers([5000, 3000], device)
    indices = cute_topk.indexer_topk(logits, lens, numpy.int64(100), next_n=numpy.int32(2), fill=numpy.int8(-1))
    verify(logits, lens, 100, indices, next_n=2)
    assert repr(cute_topk.signatures.TopK(dtype=torch.float32, k=numpy.int64(100))) == "TopK(dtype=torch.float32, k=100, order=None)"


def test_a_stride_of_zero_and_then_a_normal_one(device):
    logits, lens = scores(4, 20000, device), integers([20000, 15000, 100, 9000], device)
    select(logits[:1].expand(4, -1), lens[:1].expand(4), 2048)
    select(logits, lens, 2048)


def test_zero_rows(device):
    nothing = integers([], device)
    assert cute_topk.indexer_topk(scores(0, 100, device), nothing, 5, page_table=nothing.view(0, 4), page_size=8).shape == (0, 5)


def test_logits_that_require_a_gradient(device):
    logits, values = scores(2, 100, device).requires_grad_(), Framed(2, 5, torch.float32, device).view
    verify(logits.detach(), None, 5, cute_topk.indexer_topk(logits, None, 5, out_values=values), out_values=values)
    assert not values.requires_grad
