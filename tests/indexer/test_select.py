"""`indexer_select`: the exact top-k of `indexer_logits`' scores, whatever the scratch holds at a time."""

import pytest
import torch

from cute_topk import indexer_select, jit
from cute_topk.ops import indexer

from .problems import CANARY, Problem, integers

K = 64


@pytest.fixture(params=[None, 7, 30], ids=lambda rows: f"{rows or 'all'} rows at a time")
def portions(request, monkeypatch, no_plans):
    if request.param:
        monkeypatch.setattr(indexer, "SCRATCH_BYTES", request.param * (640 * 4 + 12))


def shapes(device):
    packed = Problem("h64", device, [*range(600, 640), 3, 0, 64, 65])
    packed.options |= {"requests": integers([5] * 40 + [0, 1, 2, 9999], device)}
    sliding = Problem("h64", device, [640], 40)
    sliding.lens, starts = None, torch.arange(40, device=device) * 11
    sliding.options |= {"next_n": 1, "starts": starts, "ends": starts + 300}
    slots = Problem("h64", device, [300] * 9, pages=10)
    slots.options = {"starts": torch.arange(9, device=device) * 50}
    return {
        "decode": Problem("h64", device, [640, 0, 64, 65, 300] * 8),
        "drafts": Problem("h64", device, [640, 66, 300] * 4, 3),
        "lone": Problem("h64", device, [640], 3),
        "lone and short": Problem("h64", device, [66], 4, table_width=10),
        "prefill": Problem("h64", device, [640, 100], 45),
        "packed": packed,
        "sliding": sliding,
        "no table": slots,
        "portable": Problem("h64", device, [640, 100], 20, page_size=16),
    }


each_shape = pytest.mark.parametrize("shape", list(shapes("cpu")))


@each_shape
def test_the_selection_is_that_of_the_oracle(device, portions, shape):
    with jit.pretend(sm_count=8):
        shapes(device)[shape].check_selection(K, fill=-5)


@each_shape
def test_values_and_orders_are_those_of_the_logits_bit_for_bit(device, portions, shape):
    problem = shapes(device)[shape]
    with jit.pretend(sm_count=8):
        logits, values = problem.run(), torch.zeros(len(problem.q), K, device=device)
        by_value, by_index = problem.select(K, order="value", out_values=values), problem.select(K, order="index")
    written = logits != CANARY
    best, places = logits.where(written, -torch.inf).sort(descending=True, stable=True)
    assert torch.equal(values, best[:, :K]) and torch.equal(by_value, places.where(written.gather(1, places), -1)[:, :K].int())
    assert torch.equal(by_index, by_value.where(by_value >= 0, 1 << 30).sort().values.where(by_value >= 0, -1))


@each_shape
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_as_slots(device, portions, shape, dtype):
    problem = shapes(device)[shape]
    with jit.pretend(sm_count=8):
        positions, buffer = problem.select(K, order="index"), torch.full((len(problem.q), K + 3), 7, device=device, dtype=dtype)
        problem.select(K, order="index", as_slots=True, out=buffer[:, :K])
    for row, (_, slots) in enumerate(problem.rows(problem.capacity)):
        assert buffer[row].tolist() == [slots[position].item() if position >= 0 else -1 for position in positions[row].tolist()] + [7] * 3


def test_a_row_of_at_most_k_keys_is_not_scored_unless_it_must_be(recorder):
    problem = Problem("h64", "cpu", [640, 3])
    for options in ({}, {"order": "index"}, {"order": "value"}, {"out_values": torch.zeros(2, K)}):
        problem.select(K, **options)
    assert [launch.arguments["problem.skip_up_to"] for launch in recorder.launches[::2]] == [K, K, 0, 0]


@each_shape
def test_the_top_k_reads_early_only_the_bounds_that_the_scoring_does_not_write(recorder, portions, shape):
    problem = shapes("cpu")[shape]
    problem.select(K)
    scoring, *selections = (launch.arguments for launch in (recorder.launches[0], *recorder.launches[1::2]))
    for selection in selections:
        assert selection["bounds_ready"] == (len(selections) == 1 and "starts" not in problem.options)
        assert selection["bounds_ready"] == (selection["problem.bounds.lens.address"] != scoring["problem.resolved.address"])


@pytest.mark.cuda_only
@pytest.mark.parametrize("requests", [1, 5, 300])
def test_lengths_that_the_kernel_before_has_just_written(gpu, requests):
    problem, graph = Problem("h64", gpu, [20_000] * requests), torch.cuda.CUDAGraph()
    steps, expected, found = torch.randint(20_000, (30, requests), device=gpu, dtype=torch.int32), [], []
    for lens in steps:
        problem.lens.copy_(lens)
        torch.cuda.synchronize()
        expected.append(problem.select(K, order="index"))
    with torch.cuda.graph(graph):
        for lens in steps:
            torch.add(lens, 0, out=problem.lens)
            found.append(problem.select(K, order="index"))
    graph.replay()
    assert torch.equal(torch.stack(found), torch.stack(expected))


@pytest.mark.parametrize(("rows", "keys"), [(4096, 200_000), (32768, 8192), (3, 60_000_000)])
def test_the_scratch_is_bounded_and_every_row_is_selected_once(recorder, rows, keys):
    problem = Problem("h16", "cpu", [64], rows)
    problem.options["page_table"] = torch.zeros(1, keys // 64, dtype=torch.int32)
    out = problem.select(K)
    selections = [launch.arguments for launch in recorder.launches[1::2]]
    heights = [selection["problem.bounds.rows"] for selection in selections]
    assert max(heights) * selections[0]["problem.logits.pitch"] <= 244 << 20 and sum(heights) == rows
    targets = [selection["problem.outputs.indices.address"] for selection in selections]
    assert targets == [out[sum(heights[:number])].data_ptr() for number in range(len(heights))]


def test_a_row_that_the_scratch_cannot_hold_is_refused(device):
    problem = Problem("h64", device, [64])
    with pytest.raises(ValueError, match="page_table must have room for at most"):
        indexer_select(problem.q, None, problem.cache, problem.lens, K, page_table=problem.lens.new_zeros(1, 1 << 20))
