"""Inputs that send the kernel down each of its rare paths, with the kernel's own record that it went there."""

import math

import pytest
import torch

from bench.adversary import SEED, attacked
from cute_topk import jit
from cute_topk.kernels.topk.config import Event
from cute_topk.ops.topk import overriding

from .oracle import integers, select
from .scores import scores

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


def events(logits, launch, k=K, seed=SEED, **options):
    """Checks the selection, and returns the rare paths that it took."""
    trace = torch.zeros(1, dtype=torch.int32, device=logits.device)
    with jit.pretend(**LAUNCHES[launch][2]), overriding(seed=seed, trace=trace.data_ptr()):
        select(logits, integers([logits.shape[1]] * len(logits), logits.device), k, **options)
    taken = Event(trace.item())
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
