"""How each top-k peer is called."""

import functools
from typing import Any

import torch

from ..timing import Call
from . import Peers, gvr_key

CLUSTERS_PER_WAVE = ((16, 7), (8, 15), (4, 30), (3, 39), (2, 66))  # (size, how many fit), probed on an H100
PAGE_SIZE = 64
SMALL_WIDTH = 16384  # up to which SGLang uses its small kernel and no clusters
GVR_KS = (512, 1024, 2048)
GVR_WORKSPACE_BYTES = 20_973_568
VLLM_WORKSPACE_BYTES = 1 << 20
VLLM_COOPERATIVE_ROWS = 64  # the most for which vLLM takes that kernel
VLLM_PREFILL_ROWS = 256  # the fewest at which its prefill kernel, with one block a row, is tried


def topk_calls(peers: Peers, logits: torch.Tensor, lens: torch.Tensor, longest: int, out: torch.Tensor) -> dict[str, Call]:
    """Every peer that takes this problem. Each call fills `out` and returns it."""
    launches = _deep_select(peers, logits, lens, out) | _sglang(peers, logits, lens, out) | _gvr(peers, logits, lens, longest, out)
    return _returning(out, launches)


def vllm_calls(peers: Peers, logits: torch.Tensor, lens: torch.Tensor, out: torch.Tensor) -> dict[str, Call]:
    """vLLM's two kernels for decode and its one for prefill, on float32. Like `gvr`, they are told the width as the longest row."""
    rows, k = out.shape
    launches: dict[str, tuple[Any, ...]] = {}
    arguments = (logits, lens, out, lens.new_zeros(VLLM_WORKSPACE_BYTES, dtype=torch.uint8), k, logits.shape[1])
    if rows <= VLLM_COOPERATIVE_ROWS:
        launches["vllm_cooperative"] = (peers.vllm.cooperative_topk, *arguments)
    launches["vllm_persistent"] = (peers.vllm.persistent_topk, *arguments)
    if rows >= VLLM_PREFILL_ROWS:
        launches["vllm_per_row"] = (peers.vllm.top_k_per_row_prefill, logits, torch.zeros_like(lens), lens, out, rows, *logits.stride(), k)
    return _returning(out, launches)


def sglang_to_slots(peers: Peers, logits: torch.Tensor, lens: torch.Tensor, table: torch.Tensor, slots: torch.Tensor) -> Call:
    """`sglang_v2` maps its positions through a page table itself."""
    return _returning(slots, _sglang(peers, logits, lens, slots, table))["sglang_v2"]


def map_to_slots(peers: Peers, positions: torch.Tensor, table: torch.Tensor, slots: torch.Tensor) -> Call:
    """The launch that follows any other top-k in a layer."""
    return peers.launcher("slots.so", "to_slots", (positions, table, slots, *slots.shape, table.shape[1]), slots)


def _returning(out: torch.Tensor, launches: dict[str, tuple[Any, ...]]) -> dict[str, Call]:
    """A launch is a function followed by its arguments."""

    def run(function: Any, *arguments: Any) -> torch.Tensor:
        function(*arguments)
        return out

    return {name: functools.partial(run, *launch) for name, launch in launches.items()}


def _deep_select(peers: Peers, logits: torch.Tensor, lens: torch.Tensor, out: torch.Tensor) -> dict[str, tuple[Any, ...]]:
    module, (rows, k) = peers.module("deep_select.so"), out.shape
    arguments = (logits, None, out, None, lens, None, None, 0, k, logits.nbytes, -1, 0.0, False)
    bucket = next(bucket for bucket in (512, 1024, 4096) if k <= bucket)
    entries = {"deepselect": f"{str(logits.dtype).removeprefix('torch.')}_{bucket}"}
    if logits.dtype == torch.bfloat16 and k <= 1024 and logits.shape[1] > SMALL_WIDTH:
        if size := next((size for size, fit in CLUSTERS_PER_WAVE if rows <= fit), None):
            entries["deepselect"] = f"cluster{size}"
        elif rows <= 512:
            entries["deepselect_waves"] = "cluster2"
    return {name: (module[entry], *arguments) for name, entry in entries.items()}


def _sglang(
    peers: Peers, logits: torch.Tensor, lens: torch.Tensor, out: torch.Tensor, table: torch.Tensor | None = None
) -> dict[str, tuple[Any, ...]]:
    (rows, k), width = out.shape, logits.shape[1]
    launches: dict[str, tuple[Any, ...]] = {}
    if k <= 2048:
        module, plan = peers.module(f"sglang_v2_{str(logits.dtype).removeprefix('torch.')}.so"), lens.new_zeros(rows + 1, 2)
        module["plan"](lens, plan, -1)  # once per step, for all layers: not timed
        launches["sglang_v2"] = (module["paged"], logits, lens, table, out, PAGE_SIZE, plan, None)
    if logits.dtype == torch.bfloat16 and width <= SMALL_WIDTH:
        pages = torch.arange(width // PAGE_SIZE, dtype=torch.int32, device=logits.device).repeat(rows, 1)
        launches["sglang_small"] = (peers.module("sglang_small.so")["run"], logits, lens, pages, out, PAGE_SIZE)
    return launches


def _gvr(peers: Peers, logits: torch.Tensor, lens: torch.Tensor, longest: int, out: torch.Tensor) -> dict[str, tuple[Any, ...]]:
    """`gvr` knows the width, as under a CUDA graph. `gvr_told` also knows the longest row, and runs where it was built."""
    (rows, k), width = out.shape, logits.shape[1]
    if logits.dtype != torch.float32 or k not in GVR_KS:
        return {}
    plans = {"gvr": peers.gvr_plans[gvr_key(rows, width, k, width)]}
    if longest < width and (told := peers.gvr_plans.get(gvr_key(rows, width, k, longest))):
        plans["gvr_told"] = told
    launches: dict[str, tuple[Any, ...]] = {}
    for name, (family, file, constants) in plans.items():
        run = peers.module(file)["run"]
        if family == "main":
            workspace = lens.new_zeros(GVR_WORKSPACE_BYTES // 4)
            launches[name] = (run, logits, out, out, workspace, *constants[0], lens, *constants[1])
        else:
            launches[name] = (run, logits, out, lens, out, *(constants if family == "reg_clus" else constants[0]))
    return launches
