"""Other tests, run again under compute-sanitizer, which sees a stray read or a race that changes no result."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cute_topk
from cute_topk.signatures import TopK

from .attention.problems import MODELS, signature_of
from .indexer.problems import MODELS as INDEXERS
from .jit.tiny.config import Add
from .topk.scores import SIGNATURES

pytestmark = [pytest.mark.cuda_only, pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")]

# The decode kernel with the query in registers and in shared memory, the wide kernel, and the general one.
CHECKED = ["v32_h8", "v4_h64", "mla_h128", "gqa_fp8", "mixed_heads", "v41_fp4_h64", "pair_h64"]
STRAY_WRITE = """
import torch
from cute_topk import jit
from tests.jit.tiny.config import Add

out = torch.zeros(32, dtype=torch.int32).cuda()
(kernel,) = jit.kernels(Add(), jit.device_of(out)).values()
kernel.plan((2, 1), 1, [out.data_ptr(), 1]).start()
torch.cuda.synchronize()
"""

each_tool = pytest.mark.parametrize(("tool", "clean"), [("memcheck", "ERROR SUMMARY: 0 errors"), ("racecheck", "(0 errors, 0 warnings)")])


def sanitized(tool, *arguments):
    """Without PyTorch's caching allocator, so that each tensor has bounds of its own."""
    command = ["compute-sanitizer", "--tool", tool, "--kernel-name", "kns=cute_topk", "--report-api-errors", "no", "--print-limit", "3"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    run = subprocess.run(
        [*command, sys.executable, *arguments], cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True, timeout=300
    )
    if "Device not supported" in run.stdout:
        pytest.skip("compute-sanitizer does not support this GPU or sandbox")
    return run


def test_a_stray_access_is_reported(gpu):
    cute_topk.warmup(Add())
    assert "Invalid __global__" in sanitized("memcheck", "-c", STRAY_WRITE).stdout


def test_attention_with_invalid_indices_and_pages_stays_in_bounds(gpu):
    cute_topk.warmup(*(signature_of(MODELS[model]) for model in CHECKED))
    test = "tests/attention/test_field.py::test_invalid_indices_pages_counts_and_requests_are_ignored"
    run = sanitized("memcheck", "-m", "pytest", "-q", *(f"{test}[cuda-{model}]" for model in CHECKED))
    assert f"{len(CHECKED)} passed" in run.stdout and "ERROR SUMMARY: 0 errors" in run.stdout, run.stdout


def test_shared_tokens_stay_in_bounds(gpu):
    models = ("v32_h8", "v4_h64", "mixed_heads")
    cute_topk.warmup(*(signature_of(MODELS[model]) for model in models))
    test = "tests/attention/test_sharing.py::test_every_option_is_applied_once"
    out_of_line = "tests/attention/test_sharing.py::test_each_size_of_block_shares_tokens_out[v4_h64-32-20]"
    run = sanitized("memcheck", "-m", "pytest", "-q", *(f"{test}[{model}]" for model in models), out_of_line)
    assert f"{len(models) + 1} passed" in run.stdout and "ERROR SUMMARY: 0 errors" in run.stdout, run.stdout


@each_tool
def test_each_topk_kernel_is_clean(gpu, tool, clean):
    cute_topk.warmup(*(TopK(dtype=dtype, k=k, order=order) for dtype, k, order in SIGNATURES))
    plain = "tests/topk/test_sizes.py::test_each_kernel_on_a_small_case"
    paged = "tests/topk/test_options.py::test_a_leader_maps_its_winners_through_a_short_table_with_holes"
    rebinned = "tests/topk/test_rare_paths.py::test_outliers_and_plateaus_cost_a_short_row_one_more_histogram[3-7001-3-mostly_masked]"
    helped = "tests/topk/test_rare_paths.py::test_helpers_take_the_long_rows_of_a_batch_that_leaves_no_block_spare[16-torch.float32-None]"
    run = sanitized(tool, "-m", "pytest", "-q", plain, paged, rebinned, helped)
    assert f"{len(SIGNATURES) + 3} passed" in run.stdout and clean in run.stdout, run.stdout


@each_tool
def test_each_indexer_kernel_is_clean(gpu, tool, clean):
    models = ("h64", "bf16_h64", "bf16_query_h32", "h8")
    cute_topk.warmup(*(INDEXERS[model].signature for model in models))
    scoring = "tests/indexer/test_logits.py::test_every_model_at_each_number_of_rows"
    tests = [f"{scoring}[cuda-{model}-{next_n}]" for model in models for next_n in (1, 4, 29)]
    tests += ["tests/indexer/test_logits.py::test_a_lone_request_has_its_tiles_dealt_in_turn[cuda-3 SMs-h64-192-2]"]
    tests += ["tests/indexer/test_field.py::test_a_prompt_and_later_tokens_are_written_alike_and_bad_slots_are_skipped[cuda]"]
    run = sanitized(tool, "-m", "pytest", "-q", *tests)
    assert f"{len(tests)} passed" in run.stdout and clean in run.stdout, run.stdout
