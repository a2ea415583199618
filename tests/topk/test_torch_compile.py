"""The operations inside `torch.compile(fullgraph=True)`."""

import numpy
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import cute_topk
from cute_topk.compat import sglang, trtllm, vllm

from .oracle import CANARY, integers, verify
from .scores import scores


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def assert_same(results, expected):
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_two_levels_in_one_graph_for_any_shape(device, backend):
    def step(logits, lens, table, buffer):
        counts, values = torch.empty_like(lens), logits.new_empty(logits.shape[0], 16)
        blocks = cute_topk.indexer_topk(cute_topk.block_max(logits, lens, out_lens=counts), counts, 16, order="index")
        cute_topk.indexer_topk(logits, lens, 16, order="index", page_table=table, page_size=64, out=buffer, out_values=values)
        return blocks, values, buffer

    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for stance, rows, width in [("default", 3, 1000), ("fail_on_recompile", 5, 2001)]:
        inputs = scores(rows, width, device), integers([width - 200 * row for row in range(rows)], device)
        table = torch.arange(rows * 40, device=device, dtype=torch.int32).view(rows, 40).clone()
        with torch.compiler.set_stance(stance):
            results = compiled(*inputs, table, table.new_zeros(rows, 16))
        assert_same(results, step(*inputs, table, table.new_zeros(rows, 16)))


def test_the_adapters_trace(device):
    def step(logits, lens, wide, exact):
        trtllm.indexer_topk_decode(logits, lens, wide, 1, 16)
        vllm.persistent_topk(logits, lens, exact, None, 16, 0)
        return sglang.topk(logits, 16, end=lens, return_value=True, idx_oob_fill_value=-1), sglang.amax8_varlen(logits, lens, max_seqlen=8)

    logits, lens = scores(2, 1000, device), integers([1000, 9], device)
    wide, exact = lens.new_full((2, 20), CANARY), lens.new_full((2, 16), CANARY)
    (values, indices), maxima = torch.compile(step, fullgraph=True, backend="aot_eager")(logits, lens, wide, exact)
    for selection in (wide[:, :16], exact, indices):
        verify(logits, lens, 16, selection, out_values=values if selection is indices else None)
    assert (wide[:, 16:] == CANARY).all() and maxima.tolist() == [[torch.inf]] * 2


def test_k_as_a_numpy_integer(device):
    logits, k = scores(2, 100, device), numpy.int64(8)
    verify(logits, None, 8, torch.compile(lambda: cute_topk.indexer_topk(logits, None, k), fullgraph=True, backend="aot_eager")())


def test_a_mistake_raises_as_in_an_eager_call(device):
    compiled = torch.compile(lambda logits, lens: cute_topk.indexer_topk(logits, lens, 8), fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="lens must have shape"):
        compiled(scores(2, 100, device), integers([1, 2, 3], device))


def test_opcheck(device):
    logits, lens, table = scores(4, 300, device), integers([300, 100], device), integers([[3, 1, 2], [0, 5, 4]], device)
    outputs = table.new_zeros(4, 8), logits.new_zeros(4, 8), table.new_zeros(4, 8, dtype=torch.int64)
    maxima = logits.new_zeros(4, 38), lens.new_zeros(4)
    for operator, arguments in [
        (torch.ops.cute_topk.indexer_topk, (logits, lens, 8, 2, 1, None, None, "index", "largest", None, table, 100, None, -1, *outputs)),
        (torch.ops.cute_topk.block_max, (logits, lens, 8, 2, 1, None, None, True, 0, *maxima)),
    ]:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_an_eager_call_skips_the_dispatcher(gpu):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    logits, out, seen = scores(2, 100, gpu), integers([[0] * 8] * 2, gpu), []
    cute_topk.indexer_topk(logits, None, 8, out=out)
    with Recorder():
        cute_topk.indexer_topk(logits, None, 8, out=out)
    assert seen == []
