"""The DeepGEMM adapter, called as vLLM and SGLang call that library."""

import math

import pytest
import torch

from cute_topk.compat import deep_gemm

from ..indexer.problems import BF16, CANARY, FP8, MODELS, Problem, integers, pack

SIGNATURES = [MODELS[name].signature for name in ("h64", "h32")]
STARTS, ENDS = [0, 0, 0, 130, 130, 301, 333], [1, 129, 130, 131, 301, 301, 700]


def judge(problem, logits, width, *, by_key=False, clean=False):
    """`Problem.judge` takes rows that begin in column 0, with canaries after them."""
    assert logits.shape == (len(problem.q), width) and logits.dtype == torch.float32
    assert logits.stride(0) * 4 % 1024 == 0 and logits.stride(1) == 1
    moved = torch.full_like(logits, CANARY)
    for row, (start, slots) in enumerate(problem.rows(width)):
        first = start if by_key else 0
        moved[row, : len(slots)] = logits[row, first : first + len(slots)]
        assert not clean or (logits[row] == -math.inf).sum() == width - len(slots)
    problem.judge(moved)


def prefill(model, device, keys=700):
    """Gathered keys in one run, as the engines pass them: the problem, and the arguments from `kv` to the rows' ends."""
    problem = Problem(model, device, [0] * len(ENDS), page_size=keys, pages=1)
    problem.lens, problem.options = None, {"starts": integers(STARTS, device), "ends": integers(ENDS, device)}
    return problem, ((problem.keys[0], problem.scales[0]), problem.weights, *problem.options.values())


def decode(model, device, lens):
    """`lens` is `[batch][next_n]`. Returns the problem, its `q [batch, next_n, heads, 128]`, and pages with room between them."""
    problem = Problem(model, device, [max(own) for own in lens], len(lens[0]))
    problem.lens = integers(lens, device)
    return problem, problem.q.unflatten(0, (len(lens), -1)), pack(problem.keys, problem.scales, padding=256)


def test_vllm_prefill(device):
    problem, rest = prefill("h64", device)
    judge(problem, deep_gemm.fp8_fp4_mqa_logits((problem.q, None), *rest, 367, logits_dtype=torch.float32), 367)


@pytest.mark.parametrize("clean", [False, True])
def test_sglang_prefill_has_key_j_in_column_j(device, clean):
    problem, rest = prefill("h32", device)
    judge(problem, deep_gemm.fp8_mqa_logits(problem.q, *rest, clean_logits=clean), 700, by_key=True, clean=clean)


def test_sglang_v4_prefill(device):
    problem, rest = prefill("h64", device, keys=701)
    judge(problem, deep_gemm.fp8_mqa_logits(problem.q, *rest, clean_logits=False, max_seqlen_k=512), 512)


def test_the_prefill_forms_of_other_builds(device):
    problem, rest = prefill("h32", device)
    judge(problem, deep_gemm.fp8_fp4_mqa_logits(problem.q, *rest, 400, None), 400)
    judge(problem, deep_gemm.fp8_fp4_mqa_logits((problem.q, None), *rest, clean_logits=True), 700, by_key=True, clean=True)


def test_a_prefill_with_no_keys_or_no_rows(device):
    problem, ((keys, scales), weights, starts, ends) = prefill("h32", device)
    assert deep_gemm.fp8_fp4_mqa_logits((problem.q, None), (keys[:0], scales[:0]), weights, starts * 0, ends * 0, 0).shape == (7, 0)
    assert deep_gemm.fp8_mqa_logits(problem.q[:0], (keys, scales), weights[:0], starts[:0], ends[:0]).shape == (0, 700)


@pytest.mark.parametrize("lens", [[[300], [0], [65]], [[299, 300], [0, 1]], [[74, 74, 75], [0, 0, 0]]])
def test_vllm_decode(device, lens):
    problem, q, kv_cache = decode("h64", device, lens)
    metadata = deep_gemm.get_paged_mqa_logits_metadata(problem.lens, 64, 132, indices=None)
    schedule = problem.lens.new_zeros(133, 2)[: metadata.shape[0]]
    schedule[:] = metadata
    arguments = (q, None), kv_cache, problem.weights, problem.lens, problem.options["page_table"], schedule
    judge(problem, deep_gemm.fp8_fp4_paged_mqa_logits(*arguments, max_model_len=1000, logits_dtype=torch.float32, indices=None), 1000)


def test_indices_name_no_row_of_the_table(device):
    problem, q, kv_cache = decode("h32", device, [[99], [100], [70]])
    table, indices = problem.options["page_table"], integers([7, 7, 0], device)
    table[1] = table[0]
    schedule = deep_gemm.get_paged_mqa_logits_metadata(problem.lens, 64, 132, indices)
    judge(problem, deep_gemm.fp8_fp4_paged_mqa_logits(q, kv_cache, problem.weights, problem.lens, table, schedule, 128, indices), 128)


def test_sglang_decode_with_a_strided_table(device):
    problem, q, kv_cache = decode("h32", device, [[199, 200], [63, 64]])
    table = problem.options["page_table"].repeat_interleave(2, 0)[::2]
    schedule = deep_gemm.get_paged_mqa_logits_metadata(problem.lens, 64, 132)
    logits = deep_gemm.fp8_paged_mqa_logits(q, kv_cache, problem.weights, problem.lens, table, schedule, 260, clean_logits=False)
    judge(problem, logits, 260)


def test_one_length_for_each_request(device):
    problem = Problem("h32", device, [200, 1], 2)
    arguments = problem.q.unflatten(0, (2, 2)), problem.cache.keys, problem.weights, problem.lens, problem.options["page_table"], None
    judge(problem, deep_gemm.fp8_paged_mqa_logits(*arguments, 256, True), 256, clean=True)


def test_the_schedule_has_deep_gemms_shape():
    schedule = deep_gemm.get_paged_mqa_logits_metadata(torch.ones(3, 4, dtype=torch.int32), 64, 66)
    assert schedule.shape == (67, 2) and schedule.dtype == torch.int32


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("MXFP4", lambda q, kv: {"q": (q.view(torch.int8)[..., :64], torch.zeros(q.shape[:2], dtype=torch.int32))}),
        ("^q must", lambda q, kv: {"q": q.to(BF16)}),
        ("^kv must", lambda q, kv: {"kv": kv[0]}),
        (r"^kv\[0\]", lambda q, kv: {"kv": (kv[0].to(BF16), kv[1])}),
        (r"^kv\[1\]", lambda q, kv: {"kv": (kv[0], kv[1].view(torch.int32))}),
        ("^weights", lambda q, kv: {"weights": None}),
        ("^cu_seq_len_k_end", lambda q, kv: {"cu_seq_len_k_end": None}),
        ("^max_seqlen_k", lambda q, kv: {"max_seqlen_k": False}),  # `clean_logits`, in the place that older builds have for it
        ("^logits_dtype", lambda q, kv: {"logits_dtype": BF16}),
    ],
)
def test_prefill_refusals(message, change):
    problem, rest = prefill("h32", "cpu")
    arguments = dict(zip(("q", "kv", "weights", "cu_seq_len_k_start", "cu_seq_len_k_end"), (problem.q, *rest), strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        deep_gemm.fp8_fp4_mqa_logits(**arguments | change(problem.q, rest[0]))


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("MXFP8", {"q": (torch.zeros(2, 1, 32, 128, dtype=FP8), torch.zeros(2, 1, 32, dtype=torch.int32))}),
        ("^q must", {"q": torch.zeros(2, 1, 32, 64, dtype=FP8)}),
        ("^kv_cache", {"kv_cache": torch.zeros(12, 64, 1, 68, dtype=torch.uint8)}),
        ("^block_table", {"block_table": torch.zeros(1, 1, dtype=torch.int32)}),
        ("^context_lens", {"context_lens": None}),
        ("^logits_dtype", {"logits_dtype": BF16}),
        ("^max_context_len", {"max_context_len": -1}),
        ("max_model_len.*both", {"max_model_len": 64}),
        ("max_model_len.*neither", {"max_context_len": None}),
    ],
)
def test_decode_refusals(message, change):
    problem, q, kv_cache = decode("h32", "cpu", [[9], [5]])
    arguments = {"q": q, "kv_cache": kv_cache, "weights": problem.weights, "context_lens": problem.lens, "schedule_meta": None}
    with pytest.raises((TypeError, ValueError), match=message):
        deep_gemm.fp8_fp4_paged_mqa_logits(**arguments | {"block_table": problem.options["page_table"], "max_context_len": 64} | change)
