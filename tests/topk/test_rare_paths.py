"""Inputs that send the kernel down each of its rare paths, with the kernel's own record that it went there."""

import math

import pytest
import torch

from bench.adversary import SEED, attacked
from bench.scores import make_scores
from cute_topk import indexer_topk, jit
from cute_topk.kernels.topk.config import Event
from cute_topk.ops.topk import overriding

from .oracle import integers, select
from .scores import misplaced, scores

K = 2048
KERNELS = [(torch.float32, None), (torch.bfloat16, "index"), (torch.float16, "value")]
each_kernel = pytest.mark.parametrize(("dtype", "order"), KERNELS, ids=str)
# Rows, their length, and the GPU to choose for: a large cluster, a small one, blocks on their own, and split rows.
LAUNCHES = {
    "cluster": (1, 300_000, {}),
    "pair": (2, 100_000, {"sm_count": 4, "largest_cluster": 2}),
    "alone": (7, 60_000, {"sm_count": 4}),
    "split": (1, 500_000, {"sm_count": 8, "largest_cluster": 1}),
}
each_launch = pytest.mark.parametrize("launch", LAUNCHES)


def traced(logits, lens, k=K, seed=SEED, **options):
    """Checks the selection, and returns the rare paths that it took."""
    trace = torch.zeros(1, dtype=torch.int32, device=logits.device)
    with overriding(seed=seed, trace=trace.data_ptr()):
        select(logits, lens, k, **options)
    return Event(trace.item())


def events(logits, launch, k=K, seed=SEED, **options):
    with jit.pretend(**LAUNCHES[launch][2]):
        taken = traced(logits, integers([logits.shape[1]] * len(logits), logits.device), k, seed, **options)
    assert (Event.SPLIT in taken) == (launch == "split")
    return taken & ~Event.SPLIT


def rows_for(launch, gpu, kind="normal", dtype=torch.float32):
    return scores(*LAUNCHES[launch][:2], gpu, kind, dtype)


def against_the_sample(launch, gpu, attack, dtype, kind="normal"):
    return attacked(rows_for(launch, gpu, kind), LAUNCHES[launch][1], dtype, attack, K).to(dtype)


@each_launch
def test_ordinary_scores_take_none(gpu, launch):
    assert not events(rows_for(launch, gpu), launch)


@each_launch
@each_kernel
def test_a_lower_bound_that_is_too_high_reads_the_row_again(gpu, launch, dtype, order):
    taken = events(against_the_sample(launch, gpu, "decoy", dtype), launch, order=order)
    assert Event.TOO_FEW_SURVIVORS | Event.LIST_FULL | Event.NARROWED in taken


@each_launch
@each_kernel
def test_a_lower_bound_that_is_too_low_fills_the_list(gpu, launch, dtype, order):
    taken = events(against_the_sample(launch, gpu, "blind", dtype), launch, order=order)
    assert Event.LIST_FULL in taken and Event.TOO_FEW_SURVIVORS not in taken
    assert (Event.MERGED_IN_BATCHES in taken) == (launch == "split")


@each_launch
@pytest.mark.parametrize("k", [1, 4096])
@pytest.mark.parametrize("value", [None, 0.0, math.inf, math.nan], ids=["ascending", "zero", "inf", "nan"])
def test_a_full_list_is_trimmed_whatever_it_holds(gpu, launch, k, value):
    slope = torch.arange(LAUNCHES[launch][1], device=gpu).float().expand(LAUNCHES[launch][0], -1)
    unsampled = attacked(torch.zeros_like(slope), slope.shape[1], torch.float32, "blind", k) == 0
    logits = torch.where(unsampled, slope if value is None else value, -1 - slope)
    assert Event.LIST_FULL in events(logits, launch, k, order="index")


@pytest.mark.parametrize(("attack", "launch"), [*(("decoy", launch) for launch in LAUNCHES), ("blind", "cluster"), ("blind", "split")])
def test_an_attack_fails_under_another_seed(gpu, launch, attack):
    """Of the shorter rows, blinding would lower most scores: that is another distribution, under any seed."""
    taken = events(against_the_sample(launch, gpu, attack, torch.float32), launch, seed=SEED + 1_000_003)
    assert not taken & (Event.TOO_FEW_SURVIVORS | Event.LIST_FULL)


@each_launch
@pytest.mark.parametrize("column", range(8))
def test_no_column_of_a_vector_misleads_the_sample(gpu, launch, column):
    logits = rows_for(launch, gpu)
    logits[:, column :: logits.shape[1] // 1500 // 8 * 8] += 8
    assert Event.TOO_FEW_SURVIVORS not in events(logits, launch)


@each_launch
def test_a_plateau_is_cut_by_position(gpu, launch):
    assert events(rows_for(launch, gpu, "constant"), launch) == Event.CROWDED_SAMPLE
    assert events(rows_for(launch, gpu, "constant"), launch, order="index") == Event.CROWDED_SAMPLE | Event.NARROWED


@each_launch
def test_scores_too_close_for_the_bins_are_narrowed(gpu, launch):
    assert Event.NARROWED_SAMPLE | Event.NARROWED in events(rows_for(launch, gpu, "narrow"), launch)


@pytest.mark.parametrize("kind", ["forced", "heavy_tails", "mostly_zero", "mostly_masked"])
@pytest.mark.parametrize(("length", "offset"), [(8192, 0), (7001, 3)])
@pytest.mark.parametrize("rows", [3, 270])
def test_outliers_and_plateaus_cost_a_short_row_one_more_histogram(gpu, kind, length, offset, rows):
    lens = integers([length] * rows, gpu)
    torch.manual_seed(0)
    assert traced(misplaced(make_scores(kind, lens, length), offset, 1), lens) == Event.REBINNED


@each_kernel
@pytest.mark.parametrize("k", [1, 1000, 4096])
@pytest.mark.parametrize("mask", [0.0, -0.0, -1e9, -math.inf, math.inf, math.nan])
def test_a_short_row_with_a_plateau_anywhere(gpu, dtype, order, k, mask):
    """Each row masks a larger share of its scores, so the last winner passes from above the plateau to within or below it."""
    logits = scores(40, 4200, gpu)
    logits.masked_fill_(torch.rand_like(logits) < torch.linspace(0, 1, 40, device=gpu)[:, None], mask)
    select(misplaced(logits.to(dtype), 1, 3), integers(list(range(4161, 4201)), gpu), k, order=order)


@pytest.mark.parametrize("launch", ["cluster", "pair"])
@pytest.mark.parametrize("mean", [0, -1.4, 5])
def test_outliers_in_the_sample_cost_one_more_histogram(gpu, launch, mean):
    """Zero is an edge even of the widest bins. If few scores lie above it, the bound's bin is too wide without being crowded."""
    logits = rows_for(launch, gpu) + mean
    logits[:, -logits.shape[1] // 128 :][:, ::2] = 1e9
    taken = events(logits, launch, k=4096)
    assert Event.REBINNED in taken and not taken & (Event.NARROWED_SAMPLE | Event.LIST_FULL | Event.TOO_FEW_SURVIVORS)


def assert_each_row_has_its_best(logits, lens, out):
    """Row by row, since these overlap in memory and would be too large to copy."""
    for row, length in enumerate(lens):
        chosen = out[row][out[row] >= 0].long()
        assert len(chosen.unique()) == min(length, K) and (chosen < length).all()
        assert torch.equal(logits[row, chosen].sort(descending=True).values, logits[row, :length].topk(min(length, K)).values)


@each_kernel
@pytest.mark.parametrize("rows", [16, 24, 25, 700])
def test_helpers_take_the_long_rows_of_a_batch_that_leaves_no_block_spare(gpu, dtype, order, rows):
    width = 3_000_000 if rows > 100 else 400_000
    logits, lens = scores(1, width + rows, gpu, dtype=dtype)[0].as_strided((rows, width), (1, 1)), [row * 97 % 6000 for row in range(rows)]
    lens[0], lens[5], lens[-1] = width // 2, width, width - 1
    with jit.pretend(sm_count=8 if rows < 100 else 32):
        trace = torch.zeros(1, dtype=torch.int32, device=gpu)
        with overriding(trace=trace.data_ptr()):
            out = indexer_topk(logits, integers(lens, gpu), K, order=order)
    assert Event.SPLIT in Event(trace.item())
    assert_each_row_has_its_best(logits, lens, out)


@pytest.mark.parametrize("rivals", [3, 7, 8, 9, 30])
@pytest.mark.parametrize("first", [0, 200, 400])
def test_rows_with_many_rivals_do_without_helpers(gpu, first, rivals):
    """Eight SMs have four helpers. From eight rivals on, a row's block decides alone, while the helpers go to a still longer row."""
    rows, width = 430, 16_000_000
    logits, lens = scores(1, width + rows, gpu)[0].as_strided((rows, width), (1, 1)), [row * 97 % 3000 for row in range(rows)]
    lens[first : first + rivals], lens[390] = [800_000 - row for row in range(rivals)], width
    with jit.pretend(sm_count=8):
        trace = torch.zeros(1, dtype=torch.int32, device=gpu)
        with overriding(trace=trace.data_ptr()):
            out = indexer_topk(logits, integers(lens, gpu).long(), K)
    assert Event.SPLIT in Event(trace.item())
    assert_each_row_has_its_best(logits, lens, out)
