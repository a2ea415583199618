"""`block_max` against a row-by-row oracle, and the two-level selection that it is for."""

import math
import random

import pytest
import torch

import cute_topk
from cute_topk import jit

from .oracle import CANARY, Framed, assert_rows, integers, row_windows, verify
from .scores import KINDS, misplaced, scores, short_name
from .test_options import extremes
from .test_sweep import INTEGERS, draw_windows

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
BLOCK_SIZES = [4, 8, 16, 32, 64, 128]


def check(logits, lens, block_size, *, out=torch.float32, columns=None, out_lens=torch.int32, offset=0, spare=0, **options):
    rows, width = logits.shape
    columns = math.ceil(width / block_size) if columns is None else columns
    maxima, counts = Framed(rows, columns, out, logits.device, offset, spare), Framed(rows, 1, out_lens, logits.device, offset, spare)
    assert cute_topk.block_max(logits, lens, block_size, **options, out=maxima.view, out_lens=counts.view[:, 0]) is maxima.view

    expected, expected_counts = torch.full((rows, columns), CANARY, dtype=out, device=logits.device), []
    clean = logits.float().nan_to_num(nan=-math.inf, posinf=math.inf, neginf=-math.inf)
    for row, (first, length) in enumerate(zip(*row_windows(logits, lens, **options), strict=True)):
        count = min(math.ceil(length / block_size), columns)
        expected_counts.append(count)
        if count > options.get("skip_up_to", 0):
            window = torch.nn.functional.pad(clean[row, first : first + length], (0, count * block_size - length), value=-math.inf)
            expected[row, :count] = window.view(count, block_size).amax(1)
            if options.get("keep_last", True):
                expected[row, count - 1] = math.inf
    assert counts.view[:, 0].tolist() == expected_counts
    assert_rows(maxima.view == expected, "maxima")
    maxima.assert_frame_untouched()
    counts.assert_frame_untouched()


def test_a_written_case(device):
    nan, inf = math.nan, math.inf
    logits = torch.tensor([[1, nan, 3, 2, nan, nan, nan, nan, -5, -4]], device=device)
    assert cute_topk.block_max(logits, None, 4).tolist() == [[3, -inf, inf]]
    assert cute_topk.block_max(logits, None, 4, keep_last=False).tolist() == [[3, -inf, -4]]
    assert cute_topk.block_max(logits, None, 4, starts=integers([3], device), out=logits.new_zeros(1, 3)).tolist() == [[2, inf, 0]]
    assert cute_topk.block_max(logits, None, 4, out=logits.new_zeros(1, 2)).tolist() == [[3, inf]]
    assert cute_topk.block_max(logits, None, 4, skip_up_to=3, out=logits.new_zeros(1, 3)).tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("block_size", BLOCK_SIZES)
def test_every_block_size_and_alignment(device, dtype, block_size):
    starts = integers([0, 0, 0, 0, *range(9)], device)
    lens = integers([16383, 16384, 16385, 1, *range(17000, 17009)], device)
    for out in DTYPES:
        check(scores(13, 17024, device, "few_nans", dtype), lens, block_size, starts=starts, keep_last=False, out=out)


@pytest.mark.parametrize("seed", range(60))
def test_combinations_of_options(device, seed):
    rng = random.Random(seed)
    rows, block_size = rng.choice([1, 2, 3, 8, 33]), rng.choice(BLOCK_SIZES)
    width = rng.randint(0, rng.choice([300, 20_000, 600_000 // rows]))
    logits = scores(rows, width, device, rng.choice(["normal", rng.choice(list(KINDS))]), rng.choice(DTYPES), seed)
    lens, options = draw_windows(rng, rows, width, 16 * block_size, device)
    options |= {"keep_last": rng.random() < 0.5, "skip_up_to": rng.choice([0, 0, 16, 2048]), "out": rng.choice(DTYPES)}
    options |= {"columns": rng.choice([None, rng.randint(0, width // block_size + 9)]), "out_lens": rng.choice(INTEGERS)}
    logits = misplaced(logits, rng.choice([0, rng.randrange(8)]), rng.choice([-width % 8, 3]))
    check(logits, lens, block_size, offset=rng.randrange(4), spare=rng.randrange(3), **options)


@pytest.mark.parametrize("dtype", INTEGERS, ids=short_name)
def test_untrusted_values(device, dtype):
    values = integers(extremes(dtype), device, dtype)
    firsts, seconds = torch.cartesian_prod(values, values).unbind(1)
    logits = misplaced(scores(len(firsts), 9000, device), offset=3, spare=1)
    check(logits, firsts, 8, starts=seconds)
    check(logits, None, 8, starts=seconds, ends=firsts)
    check(logits, firsts[::2], 8, next_n=2, compress_ratio=1 << 20)


def test_empty_calls(device):
    assert cute_topk.block_max(scores(0, 100, device), None).shape == (0, 13)
    assert cute_topk.block_max(scores(3, 0, device), None).shape == (3, 0)
    check(scores(3, 0, device), None, 8)
    check(scores(3, 100, device), None, 8, columns=0)


def test_seventy_thousand_rows(device):
    logits = scores(70_000, 16, device)
    assert torch.equal(cute_topk.block_max(logits, None, keep_last=False), logits.view(-1, 2, 8).amax(2))


def test_thread_blocks_take_several_tiles_on_a_small_device(gpu):
    with jit.pretend(family="sm_80", sm_count=1):
        check(scores(2, 300_000, gpu), integers([300_000, 70_001], gpu), 16)


def two_level(logits, lens, block_size, kept, k):
    """The top k among the best `kept` blocks. In ascending order these are a page table, and the partial block comes last."""
    counts = torch.empty_like(lens)
    maxima = cute_topk.block_max(logits, lens, block_size, skip_up_to=kept, out_lens=counts)
    blocks = cute_topk.indexer_topk(maxima, counts, kept, order="index")
    columns = blocks[:, :, None].long() * block_size + torch.arange(block_size, device=logits.device)
    candidates = logits.gather(1, columns.flatten(1).clamp(0, logits.shape[1] - 1))
    return cute_topk.indexer_topk(candidates, lens - (counts - kept).clamp(min=0) * block_size, k, page_table=blocks, page_size=block_size)


def test_two_levels_as_in_deepseek_v41(device):
    logits, lens = scores(6, 200_000, device, dtype=torch.bfloat16), integers([200_000, 131_075, 16385, 16384, 300, 0], device)
    verify(logits, lens, 512, two_level(logits, lens, 8, 2048, 512))


@pytest.mark.large
def test_two_levels_over_a_billion_scores(gpu):
    logits = torch.randn(1, 1 << 30, device=gpu, dtype=torch.bfloat16, generator=torch.Generator(gpu).manual_seed(0))
    assert torch.equal(cute_topk.block_max(logits, None, 64, keep_last=False), logits.view(1, -1, 64).amax(2).float())
    [indices] = two_level(logits, integers([1 << 30], gpu), 64, 4096, 2048).long()
    assert indices.min() >= 0 and len(indices.unique()) == 2048
    expected = logits.view(1024, -1).topk(2048).values.flatten().topk(2048).values
    assert torch.equal(logits[0, indices].sort(descending=True).values, expected)


@pytest.mark.large
def test_the_widest_row_and_a_tensor_past_4_gib(gpu):
    width = (1 << 31) - 1
    logits = torch.zeros(2, width, device=gpu, dtype=torch.bfloat16)
    logits[:, -1], logits[1, 1 << 30] = 5, 7
    maxima = cute_topk.block_max(logits, None, 128, keep_last=False)
    assert maxima.nonzero().tolist() == [[0, (1 << 24) - 1], [1, 1 << 23], [1, (1 << 24) - 1]]
