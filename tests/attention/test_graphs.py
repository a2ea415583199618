"""Attention under `torch.compile`, in CUDA graphs and on other streams."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cute_topk import KVCache, Selected, Window, append_kv, indexer_topk, merge_attention, sparse_attention

from .problems import INT32, Problem, integers


def step(q, recent, compressed, rows, slots, indices, table, ends, sink):
    """All three operations, with every record built inside."""
    window, selection = KVCache(recent, format="deepseek_v4"), KVCache(compressed, format="deepseek_v4")
    append_kv(window, rows, None, slots)
    lses = q.new_empty(2, q.shape[1], q.shape[0], dtype=torch.float32).mT
    outs = [
        sparse_attention(
            q, Window(window, ends - 20, ends), Selected(selection, part, span=2, page_table=table), scale=0.03, out_lse=lses[i]
        )
        for i, part in enumerate(indices.chunk(2, 1))
    ]
    return merge_attention(torch.stack(outs), lses, sink=sink), lses


def step_inputs(device, tokens):
    problem = Problem("v4_h16", device, tokens, k=30)
    slots = torch.arange(tokens, device=device) * 50 + 9
    caches, table = [filled.cache.key for filled in problem.filled], integers(0, 8, 1, 16, device=device)
    return problem.q, *caches, problem.q[:, :1] * 2, slots, problem.sources[1].indices, table, slots + 1, problem.q[0, :, 0].contiguous()


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_torch_compile(device, backend):
    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, backend=backend)
    for tokens in (2, 3):  # the second makes the token count symbolic, and with it the offset of `lses[1]`
        inputs, eager_inputs = step_inputs(device, tokens), step_inputs(device, tokens)
        assert all(map(torch.equal, compiled(*inputs), step(*eager_inputs)))
        assert torch.equal(inputs[1], eager_inputs[1])


def test_records_as_inputs_of_a_compiled_function(device):
    problem = Problem("dim72", device, 2, k=20)
    compiled = torch.compile(lambda q, source: sparse_attention(q, source, softcap=2), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(problem.q, *problem.sources), problem.check(softcap=2)[0])
    with pytest.raises(TypeError, match="indices"):
        compiled(problem.q, replace(problem.sources[0], indices=problem.sources[0].indices.long()))


def test_opcheck(device):
    problem = Problem("dim72", device, 2, k=20)
    [source], q, (out, lse) = problem.sources, problem.q, problem.run()
    cache, operators = source.cache, torch.ops.cute_topk
    tensors = [cache.key, cache.value, cache.key_scale, cache.value_scale]
    listed = [*tensors, source.indices, *[None] * 5]
    torch.library.opcheck(operators.sparse_attention, (q, None, listed, ["plain"], [None], [True], [1], None, 0.0, False, out, lse))
    torch.library.opcheck(operators.merge_attention, (out[None].clone(), lse[None].clone(), lse[0].clone(), out, lse))
    torch.library.opcheck(operators.append_kv, (q[:, :2], out[:, :2], torch.tensor([5, 70], device=device), *tensors, "plain", None))


def test_eager_calls_skip_the_dispatcher(device):
    namespaces = set()

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            namespaces.add(operator.namespace)
            return operator(*arguments, **options or {})

    with Record():
        step(*step_inputs(device, 2))
    assert "aten" in namespaces and "cute_topk" not in namespaces


@pytest.mark.cuda_only
@pytest.mark.parametrize("model", ["v32_h16", "mla_h128", "gqa"])
def test_top_k_feeds_attention_in_one_graph(gpu, model):
    tokens, k, width = 3, 512, 4096
    problem = Problem(model, gpu, tokens, k, pages=64)
    logits, lens = torch.randn(tokens, width, device=gpu), torch.ones(tokens, dtype=INT32, device=gpu)
    table = integers(0, 64, tokens, 64, device=gpu)

    def decode():
        problem.change(indices=indexer_topk(logits, lens, k), page_table=table)
        return problem.run()

    decode()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, lse = decode()
    for lengths in ([4096, 0, 513], [1, 3000, 100]):
        lens.copy_(torch.tensor(lengths))
        logits.normal_(), problem.q.normal_()
        graph.replay()
        best = logits.masked_fill(torch.arange(width, device=gpu) >= lens[:, None], -torch.inf).topk(k).indices
        problem.change(indices=best.to(INT32), counts=lens)
        problem.judge(out, lse)


@pytest.mark.cuda_only
def test_a_graph_of_all_three_operations_reads_what_it_appended(gpu):
    inputs = step_inputs(gpu, 3)
    step(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = step(*inputs)
    for _ in range(3):
        inputs[3].normal_(), inputs[4].add_(1), inputs[7].add_(1)
        graph.replay()
        assert all(map(torch.equal, results, step(*inputs)))


@pytest.mark.cuda_only
def test_it_runs_on_the_current_stream_without_synchronising_or_allocating(gpu):
    problem = Problem("v32_h8", gpu, 2, k=200)
    out, lse = problem.run()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        problem.q.mul_(-1)  # loads the kernel that is queued below, which could otherwise wait for the GPU
        torch.cuda._sleep(200_000_000)
        problem.q.mul_(-2)
        allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
        sparse_attention(problem.q, *problem.sources, out=out, out_lse=lse)
        assert not stream.query() and torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    stream.synchronize()
    problem.judge(out, lse)
