"""What holds for all adapters alike: they trace as one graph for any shape, and launch nothing beside their operation."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cute_topk.compat import deep_gemm, flash_mla, sglang, trtllm, vllm

from ..attention import problems as attention
from ..indexer import problems as indexer
from ..topk.oracle import CANARY, integers
from ..topk.scores import scores
from .selections import shuffled_table


def selection_inputs(device, rows, width):
    """No two scores tie, so that a selection is the same set in every run."""
    logits = scores(rows, width, device).argsort(1).float()
    lens, starts = integers([width - 9 - 100 * row for row in range(rows)], device), integers(range(rows), device)
    return logits, lens, starts, shuffled_table(rows, width // 64 + 1, device).clone(), lens.new_full((rows, 16), CANARY)


def selecting(call):
    def step(logits, lens, starts, table, out):
        call(logits, lens, starts, table, out)
        return out.sort().values

    return step, selection_inputs


def prefill_inputs(device, rows, width):
    problem = indexer.Problem("h32", device, [0] * rows, page_size=width, pages=1)
    starts = integers(range(rows), device)
    return problem.q, problem.keys[0].clone(), problem.scales[0].clone(), problem.weights, starts, starts + width - 50


def decode_inputs(device, rows, width):
    problem = indexer.Problem("h32", device, [width] * rows, 2)
    lens = problem.lens[:, None].repeat(1, 2)
    return problem.q.unflatten(0, (rows, 2)).clone(), problem.cache.keys.clone(), problem.weights, lens, problem.options["page_table"]


def paged_logits(q, cache, weights, lens, table):
    schedule, width = deep_gemm.get_paged_mqa_logits_metadata(lens, 64, 132), (table.shape[1] - 1) * 64
    return deep_gemm.fp8_fp4_paged_mqa_logits((q, None), cache, weights, lens, table, schedule, max_model_len=width)


def key_inputs(device, rows, width):
    cache = torch.zeros(width // 64, 64, 132, dtype=torch.uint8, device=device)
    return scores(rows, 128, device, dtype=torch.bfloat16), cache, torch.arange(rows, device=device) * 50


def write_keys(keys, cache, slots):
    vllm.indexer_k_quant_and_cache(keys, cache, slots, 128, "ue8m0")
    return cache


def attention_inputs(model):
    def inputs(device, rows, width):
        problem = attention.Problem(model, device, rows, k=width // 10)
        [source], lengths = problem.sources, integers(range(0, 9 * rows, 9), device)
        return problem.q, source.cache.key.clone(), source.indices[:, None].clone(), lengths, problem.q.new_zeros(rows, 24, 512)

    return inputs


def sparse_decode(q, cache, indices, lengths, buffer):
    schedule, splits = flash_mla.get_mla_metadata(cache_seqlens=lengths)
    options = {"indices": indices, "topk_length": lengths, "kv_format": "V32", "out": buffer[:, None, :16]}
    return buffer, *flash_mla.flash_mla_with_kvcache(q[:, None], cache, None, None, 512, schedule, splits, **options)


def sparse_decode_anew(q, cache, indices, lengths, buffer):
    return flash_mla.flash_mla_with_kvcache(q[:, None], cache, None, None, 512, flash_mla.get_mla_metadata()[0], indices=indices)


def sparse_prefill(q, cache, indices, lengths, buffer):
    options = {"topk_length": lengths, "return_log2_lse": True, "out": buffer[:, :16]}
    return buffer, *flash_mla.flash_mla_sparse_fwd(q, cache.flatten(0, 1), indices, 0.05, **options)


TOP_K = {
    "trtllm_decode": lambda x, lens, starts, table, out: trtllm.indexer_topk_decode(x, lens, out, 1, 16, compress_ratio=4, pre_idx=table),
    "trtllm_prefill": lambda x, lens, starts, table, out: trtllm.indexer_topk_prefill(x, starts, lens, out, 12),
    "vllm_cooperative": lambda x, lens, starts, table, out: vllm.cooperative_topk(x, lens, out, None, 16, x.shape[1]),
    "vllm_decode": lambda x, lens, starts, table, out: vllm.top_k_per_row_decode(x, 1, lens[:, None], out, x.shape[0], *x.stride(), 16),
    "vllm_prefill": lambda x, lens, starts, table, out: vllm.top_k_per_row_prefill(x, starts, lens, out, x.shape[0], *x.stride(), 16),
    "sglang_paged": lambda x, lens, starts, table, out: sglang.topk_transform_paged_v2(x, lens, table, out, 64, sglang.plan_topk_v2(lens)),
    "sglang_ragged": lambda x, lens, starts, table, out: sglang.topk_transform_ragged_v2(
        x, lens, out_offsets=starts, out_indices=out, row_starts=starts, deterministic=True
    ),
    "sglang_packed": lambda x, lens, starts, table, out: sglang.topk_transform_packed_v2(
        x, lens, table, out, 64, row_starts=starts, row_to_batch=starts
    ),
}
STEPS = {name: selecting(call) for name, call in TOP_K.items()} | {
    "vllm_keys": (write_keys, key_inputs),
    "deep_gemm_by_key": (lambda q, keys, scales, *rest: deep_gemm.fp8_mqa_logits(q, (keys, scales), *rest, True), prefill_inputs),
    "deep_gemm_ragged": (lambda q, keys, scales, *rest: deep_gemm.fp8_fp4_mqa_logits((q, None), (keys, scales), *rest, 99), prefill_inputs),
    "deep_gemm_paged": (paged_logits, decode_inputs),
    "flash_mla_decode": (sparse_decode, attention_inputs("v32_h16")),
    "flash_mla_decode_anew": (sparse_decode_anew, attention_inputs("v32_h16")),
    "flash_mla_prefill": (sparse_prefill, attention_inputs("mla_h16")),
}
WRITING_VIEWS = ["vllm_keys", "deep_gemm_by_key", "deep_gemm_paged", "flash_mla_decode", "flash_mla_prefill"]


@pytest.mark.parametrize(("name", "backend"), [*((name, "aot_eager") for name in STEPS), *((name, "inductor") for name in WRITING_VIEWS)])
def test_one_graph_serves_any_shape(device, name, backend):
    torch.compiler.reset()
    step, inputs = STEPS[name]
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend=backend)
    for stance, rows, width in [("default", 3, 700), ("fail_on_recompile", 5, 901)]:
        with torch.compiler.set_stance(stance):
            results = compiled(*inputs(device, rows, width))
        expected = step(*inputs(device, rows, width))
        torch.testing.assert_close(results, expected, check_stride=True)


class TorchKernels(TorchDispatchMode):
    """Collects the PyTorch operators that would launch something: all but views and allocations."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and "empty" not in function.__name__:
            self.seen.append(function)
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", [*TOP_K, "vllm_keys", "deep_gemm_ragged", "deep_gemm_paged"])
def test_one_launch_and_no_other_work(name, request):
    step, inputs = STEPS[name]
    arguments, recorder = inputs("cpu", 3, 700), request.getfixturevalue("recorder")
    with TorchKernels() as kernels:
        TOP_K.get(name, step)(*arguments)
    assert len(recorder.launches) == 1 and kernels.seen == []
