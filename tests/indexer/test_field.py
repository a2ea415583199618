"""Faults that users of other scoring kernels have reported."""

import math

import pytest
import torch

import cute_topk
from cute_topk import IndexCache, append_index, indexer_logits, jit

from .problems import BF16, CANARY, FP8, INT32, Model, Problem, integers, pack

BOTH = pytest.mark.parametrize("model", ["h64", "h8"])


@BOTH
def test_the_relu_comes_before_the_weights_and_unused_bytes_have_no_effect(device, model):
    problem, results = Problem(model, device, [70], pages=4), []
    q, problem.weights = torch.zeros_like(problem.q, dtype=BF16), torch.zeros_like(problem.weights)
    q[0, :2, 0], problem.weights[0, :2] = torch.tensor([3, -5]), torch.tensor([-1, 2])
    problem.q, problem.options["page_table"] = q.to(FP8), integers([[2, 3, 0]], device)
    for unused in (0.0, math.nan):
        keys, problem.scales = torch.full((256, 128), unused, device=device), torch.full((4, 64), unused, device=device)
        keys[128:198], problem.scales.view(-1)[128:198] = 1.0, 0.5
        problem.keys = keys.view(4, 64, 128).to(FP8)
        problem.store()
        results.append(problem.run())
    assert results[0][0].tolist() == [-1.5] * 70 + [CANARY] * 122 and torch.equal(*results)


@BOTH
@pytest.mark.parametrize(("page_size", "padding"), [(64, 0), (64, 512), (1, 0), (2, 4)])
def test_one_layer_of_a_pool_whose_pages_hold_keys_and_then_scales(device, model, page_size, padding):
    problem = Problem(model, device, [200, 64], page_size=page_size)
    pool = pack(torch.cat([problem.keys.flip(0), problem.keys]), torch.cat([problem.scales * 3, problem.scales]), padding)
    problem.cache = IndexCache(pool[12:])
    problem.check()


@BOTH
def test_drafts_see_no_future_and_no_unfinished_block(device, model):
    problem = Problem(model, device, [8], 4)
    assert (problem.check() != CANARY).sum(1).tolist() == [5, 6, 7, 8]
    problem.lens, problem.options["compress_ratio"] = integers([13], device), 4
    assert (problem.check() != CANARY).sum(1).tolist() == [2, 2, 3, 3]
    problem.lens, problem.options["compress_ratio"] = integers([[0, 0, 9, 60, 2, 31, 0]], device)[:, 2:6], 1
    assert (problem.check() != CANARY).sum(1).tolist() == [9, 60, 2, 31]


@BOTH
def test_eight_tokens_over_six_requests(device, model):
    problem = Problem(model, device, [100, 101, 102, 7, 300, 64, 65, 1])
    problem.options |= {"page_table": problem.options["page_table"][:6], "requests": integers([0, 0, 0, 1, 2, 3, 4, 5], device)}
    problem.check()


@pytest.mark.parametrize("page_size", [1, 2, 16, 256])
@pytest.mark.parametrize("model", ["h4_dim256_bf16", "h8", "h16", "h24_apart", "h32", "h5_dim32_bare", "h1_f16_scaled"])
def test_heads_channels_and_pages_come_from_no_list(device, model, page_size):
    Problem(model, device, [600, 3], 2, page_size=page_size).check()


@BOTH
def test_a_dummy_run_whose_rows_are_all_empty(device, model):
    problem = Problem(model, device, [1] * 32)
    problem.options["compress_ratio"] = 4
    assert (problem.run() == CANARY).all()


@pytest.mark.cuda_only
@BOTH
def test_a_graph_replays_with_other_lengths(gpu, model):
    problem = Problem(model, gpu, [256], table_width=1600)
    out, graph = problem.run(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        problem.run(out=out)
    for length in (257, 0, 100_000):
        problem.lens.fill_(length), out.fill_(CANARY)
        graph.replay()
        problem.judge(out)


@pytest.mark.large
@pytest.mark.parametrize("rows", [8192, 32768, 70_000])
@pytest.mark.parametrize("model", ["h16", "h8"])
def test_very_many_rows(device, model, rows):
    """They repeat seven rows, whose scores the oracle checks."""
    problem = Problem(model, device, [130, 0, 64, 1, 77, 128, 5])
    expected, same = problem.check(), torch.arange(rows if device.type == "cuda" else rows // 16, device=device) % 7
    problem.q, problem.weights, problem.lens = problem.q[same], problem.weights[same], problem.lens[same]
    problem.options["page_table"] = problem.options["page_table"][same]
    assert torch.equal(problem.run(), expected[same])


def test_no_batch_size_needs_another_signature(recorder, monkeypatch):
    asked, build = set(), jit.kernels
    monkeypatch.setattr(jit, "kernels", lambda signature, device: (asked.add(signature), build(signature, device))[1])
    for requests, next_n, page_size in ((1, 1, 64), (33, 2, 1), (2, 500, 256), (900, 3, 16)):
        (problem := Problem("h64", "cpu", [10] * requests, next_n, page_size=page_size)).run()
    assert asked == {problem.model.signature}


@BOTH
@pytest.mark.parametrize("length", [257, 321])
def test_a_length_at_or_past_the_end_of_the_table_and_pages_that_do_not_exist(device, model, length):
    problem = Problem(model, device, [length], table_width=5)
    problem.check(width=400)
    problem.options["page_table"][0, 1:3] = integers([-1, 12], device)
    assert (problem.check(width=400)[0, 64:192] == -math.inf).all()


@BOTH
def test_an_output_that_ends_inside_a_page(device, model):
    problem, buffer = Problem(model, device, [4097, 4100] + [70] * 94), torch.full((96, 4200), CANARY, device=device)
    problem.judge(problem.run(out=buffer[:, :4097]))
    assert (buffer[:, 4097:] == CANARY).all()


@pytest.mark.large
@BOTH
def test_offsets_beyond_32_bits(gpu, model):
    problem, pages = Problem(model, gpu, [192] * 1024, pages=3), integers([2065, 2066, 4564], gpu)
    expected = problem.run()
    pool = torch.empty(4565, 1_039_680, dtype=torch.uint8, device=gpu)[:, : 64 * 132].view(4565, 64, 1, 132)
    pool[pages] = problem.cache.keys
    problem.cache, problem.options["page_table"] = IndexCache(pool), pages[problem.options["page_table"]]
    assert torch.equal(problem.run(out=torch.empty(1024, 1 << 20, device=gpu)[:, :192]), expected)


@pytest.mark.large
def test_a_long_prefill_selects_within_256_mib_as_its_context_grows(gpu):
    problem = Problem("h64", gpu, [200_000], 4096, pages=3125)
    out = problem.select(2048, order="index")
    for length in (50_000, 120_000, 200_000):
        problem.lens.fill_(length)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        problem.select(2048, order="index", out=out)
        assert torch.cuda.max_memory_allocated() - before <= 256 << 20
    for first in (0, 2040, 4084):  # twelve rows take the prefill's own kernel
        rows, lens = slice(first, first + 12), problem.lens - 4096 + first + 12
        logits = indexer_logits(problem.q[rows], problem.weights[rows], problem.cache, lens, **problem.options | {"next_n": 12})
        assert torch.equal(out[rows], cute_topk.indexer_topk(logits, lens, 2048, next_n=12, order="index"))


@pytest.mark.cuda_only
@pytest.mark.parametrize(("model", "next_n"), [("h64", 1), ("h64", 40), ("bf16_h64", 4), ("h8", 3)])
def test_the_same_bits_a_thousand_times_beside_a_busy_stream(gpu, model, next_n):
    problem, busy = Problem(model, gpu, [30_000, 5000, 70_000], next_n, pages=500), torch.cuda.Stream()
    expected, ballast, wrong = problem.check(), torch.ones(1 << 24, device=gpu), torch.zeros((), device=gpu)
    for _ in range(1000):
        with torch.cuda.stream(busy):
            ballast.mul_(1.0)
        wrong += (problem.run() != expected).sum()
    torch.cuda.synchronize()
    assert wrong == 0


def test_a_prompt_and_later_tokens_are_written_alike_and_bad_slots_are_skipped(device):
    keys = torch.randn(100, 128, device=device).to(BF16)
    keys[3] = 0
    at_once, one_by_one = (IndexCache(torch.zeros(2, 64, 1, 132, dtype=torch.uint8, device=device)) for _ in range(2))
    append_index(at_once, keys, torch.arange(100, device=device))
    for slot in (*range(100), -1, 128):
        append_index(one_by_one, keys[slot % 100][None], integers([slot], device))
    assert torch.equal(at_once.keys, one_by_one.keys)
    assert indexer_logits(keys[:64][None], None, at_once, None)[0, :100].isfinite().all()


def test_float32_weights_decide_a_near_tie(device):
    problem = Problem(Model(2, 64, torch.float16, scales=None), device, [16], page_size=16, pages=1)
    problem.keys.zero_(), problem.q.zero_()
    problem.keys[0, 3, 0] = problem.keys[0, 9, 1] = problem.keys[0, 12, 1] = problem.q[0, 0, 0] = problem.q[0, 1, 1] = 1
    problem.weights = torch.tensor([[1.0, 1.0 + 2**-12]], device=device)
    assert problem.select(2, order="index").tolist() == [[9, 12]]


def test_a_page_moved_whole_takes_its_scales_along(device):
    problem = Problem("h64", device, [300, 100])
    expected, order = problem.run(), torch.randperm(12, device=device)
    problem.cache, problem.options["page_table"] = (
        IndexCache(problem.cache.keys[order]),
        order.argsort().to(INT32)[problem.options["page_table"]],
    )
    assert torch.equal(problem.run(), expected)
