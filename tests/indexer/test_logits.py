"""`indexer_logits` against the float64 oracle: every cache, kernel and way to give a row its keys."""

import itertools

import pytest
import torch

from cute_topk import IndexCache, indexer_logits, jit

from .problems import BF16, CANARY, F16, MODELS, TUNED, Problem, integers

# One model for each kernel.
BOTH = pytest.mark.parametrize("model", ["h64", "h8"])


@pytest.fixture(params=[None, 3], ids=["all SMs", "3 SMs"])
def blocks(request):
    """With few blocks, each goes round its rings and takes several runs."""
    with jit.pretend(sm_count=request.param):
        yield


@pytest.mark.parametrize("next_n", [1, 2, 3, 4, 6, 8, 13, 29])
@pytest.mark.parametrize("model", MODELS)
def test_every_model_at_each_number_of_rows(device, model, next_n):
    with jit.pretend(sm_count=2):
        Problem(model, device, [1400, 0, 65, 7, 700], next_n).check()


@pytest.mark.parametrize("model", MODELS)
def test_every_model_on_the_whole_gpu(device, model):
    Problem(model, device, [9000, 333]).check()


@pytest.mark.parametrize("next_n", [1, 2, 3, 4])
@pytest.mark.parametrize(("model", "page_size"), [("h64", 64), ("h64", 192), ("bf16_h64", 64), ("bf16_query_h32", 64)])
def test_a_lone_request_has_its_tiles_dealt_in_turn(device, blocks, model, page_size, next_n):
    for length in (0, 2, 65, 13_000):
        problem = Problem(model, device, [length], next_n, page_size=page_size)
        problem.check()
    problem.options["page_table"][0, 1::7] = -1
    problem.check(width=12_345)


@BOTH
@pytest.mark.parametrize(("requests", "next_n"), [(33, 1), (70, 3), (1100, 1), pytest.param(2, 900, marks=pytest.mark.large)])
def test_batches_that_need_a_tally(device, blocks, model, requests, next_n):
    lens = [(row * 7919 % 211) * (row % 5 != 0) + next_n for row in range(requests)]
    Problem(model, device, lens, next_n).check()


@BOTH
@pytest.mark.parametrize("table_rows", [4, 200])
def test_a_packed_batch_gives_each_row_its_length_and_request(device, blocks, model, table_rows):
    chunks = {2: range(500, 531), 0: range(1, 6), 3: [640], 1: range(60, 80), 9999: [70], -1: [3]}
    problem = Problem(model, device, [length for chunk in chunks.values() for length in chunk])
    problem.options["page_table"] = torch.randint(12, (table_rows, 10), device=device, dtype=torch.int32)
    problem.options["requests"] = integers([request for request, chunk in chunks.items() for _ in chunk], device, torch.int64)
    problem.check()


@BOTH
@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("bounds", ["sliding", "ragged", "scattered", "lens"])
def test_starts(device, blocks, model, bounds, paged):
    problem, rows = Problem(model, device, [768], 30), torch.arange(30, device=device)
    starts = {"sliding": rows * 3, "ragged": rows // 7 * 150, "scattered": rows * 331 % 800 - 20, "lens": rows * 20}[bounds]
    problem.lens = rows * 9 if bounds == "lens" else None
    problem.options = {"starts": starts, "ends": None if bounds == "lens" else starts + 100 + rows % 7 * 8 - 120 * (rows % 11 == 5)} | (
        {"page_table": problem.options["page_table"]} if paged else {}
    )
    problem.check()
    problem.check(width=90)


@pytest.mark.parametrize("model", ["h24_apart", "bf16_h64", "h1_f16_scaled"])
@pytest.mark.parametrize("page_size", [1, 100, 333])
def test_keys_in_one_run_or_a_page_for_each_request(device, model, page_size):
    problem = Problem(model, device, [page_size, 70, 999], 2, page_size=page_size, pages=3, table_width=1)
    problem.check(width=page_size + 70)
    problem.keys, problem.scales = problem.keys[1:2], None if problem.scales is None else problem.scales[:1]
    problem.store()
    problem.lens, problem.options = None, {}
    problem.check()


@pytest.mark.parametrize("model", ["h64", "h1_f16_scaled"])
@pytest.mark.parametrize("weights", [None, BF16, F16])
def test_weights_of_each_type_and_no_relu(device, model, weights):
    problem = Problem(model, device, [200, 90], 3)
    problem.weights = weights and problem.weights.to(weights)
    problem.check()
    problem.options["relu"] = False
    problem.check()


def shifted(tensor, elements, padding):
    """The same values, so many elements into a buffer and with so many more between the entries of the first dimension."""
    rows = tensor.new_zeros(len(tensor), tensor[0].numel() + elements + padding)[:, elements : elements + tensor[0].numel()]
    return rows.view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(("elements", "padding"), [(1, 0), (4, 8), (16, 32)])
@pytest.mark.parametrize("model", ["h64", "h24_apart", "bf16_h64", "bf16_query_h32"])
def test_any_strides_and_alignment(device, model, elements, padding):
    problem = Problem(model, device, [300, 129], 2)
    expected = problem.check()
    problem.q, problem.weights = (shifted(tensor, elements, padding) for tensor in (problem.q, problem.weights))
    problem.cache = IndexCache(
        *(tensor if tensor is None else shifted(tensor, elements, padding) for tensor in vars(problem.cache).values())
    )
    problem.lens, problem.options["page_table"] = (
        problem.lens.long().repeat_interleave(2)[::2],
        shifted(problem.options["page_table"], 1, 1),
    )
    problem.judge(problem.run(out=shifted(expected.fill_(CANARY), elements, padding)))


@BOTH
def test_heads_that_are_not_contiguous(device, model):
    problem = Problem(model, device, [300], 5)
    problem.q = problem.q.transpose(0, 1).contiguous().transpose(0, 1)
    problem.check()


@BOTH
def test_hostile_values(device, blocks, model):
    extremes = [-(2**63), -(2**31), -1, 0, 5, 2**31 - 1, 2**31, 2**63 - 1]
    lens, starts, requests = zip(*itertools.product(extremes, extremes, [0, 1, -(2**40), 2**32]), strict=True)
    problem = Problem(model, device, [0] * len(lens))
    table = integers([[0, -1, 12, 3], [2**31 - 1, -(2**31), 11, 4]], device)
    problem.lens, starts, requests = (integers(values, device, torch.int64) for values in (lens, starts, requests))
    problem.options = {"starts": starts, "requests": requests, "page_table": table}
    problem.check(width=300)


@pytest.mark.parametrize(("pages", "page_size", "table_width"), [(0, 64, 2), (3, 0, 2), (3, 64, 0)])
def test_nothing_to_read(device, pages, page_size, table_width):
    problem = Problem("h64", device, [100, 3])
    cache, table = IndexCache(problem.cache.keys[:pages, :page_size]), problem.options["page_table"][:, :table_width]
    out = indexer_logits(problem.q, None, cache, problem.lens, page_table=table, out=torch.zeros(2, 5, device=device))
    assert out.tolist() == [[-torch.inf] * 5, [-torch.inf] * 3 + [0, 0]]
    assert indexer_logits(problem.q[:0], None, cache, problem.lens[:0], page_table=table[:0]).shape == (0, table_width * page_size)


@pytest.mark.parametrize("model", TUNED)
def test_a_long_row_is_within_half_a_percent(device, model):
    problem = Problem(model, device, [4096])
    [(scores, _)] = problem.expected(4096)
    assert (problem.run()[0] - scores).norm() < 0.005 * scores.norm()


@pytest.mark.parametrize("family", ["sm_80", "sm_89", "sm_120"])
@pytest.mark.parametrize("model", ["h64", "bf16_query_h32"])
def test_the_kernels_of_other_gpus(gpu, model, family):
    with jit.pretend(family=family, sm_count=20):
        Problem(model, gpu, [1000, 0, 65], 3).check()


def test_every_e4m3_value_is_widened_exactly_without_the_instruction(gpu):
    problem = Problem("h64", gpu, [256], pages=4)
    problem.keys = torch.zeros(4, 64, 128, dtype=torch.uint8, device=gpu)
    codes = torch.arange(256, device=gpu, dtype=torch.uint8)
    problem.keys.view(256, 128)[codes.long(), codes.long() % 128] = codes
    problem.keys, problem.scales, problem.weights = problem.keys.view(problem.q.dtype), torch.ones_like(problem.scales), None
    problem.q, problem.options = torch.ones(1, 64, 128, device=gpu).to(problem.q.dtype), {"relu": False}
    problem.store()
    with jit.pretend(family="sm_80"):
        torch.testing.assert_close(problem.run()[0], codes.view(problem.q.dtype).float() * 64, rtol=0, atol=0, equal_nan=True)
