"""How DeepGEMM's scoring kernels are called. Whatever an engine would prepare for them is prepared here, outside the timing."""

from torch import Tensor

from ..timing import Call
from . import SM_COUNT, Peers

SGLANG_COPY, VLLM_COPY = "deepgemm_sglang.so", "deepgemm_vllm.so"
ROW_GROUP = 4  # it writes whole groups of up to this many rows, so `out` must have memory for them


def deepgemm_decode(peers: Peers, q: Tensor, weights: Tensor, cache: Tensor, row_lens: Tensor, table: Tensor, out: Tensor) -> Call:
    """From the paged cache, for 1, 2 or 4 rows a request. `out` is as wide as the table has keys."""
    requests, next_n, schedule = len(table), len(q) // len(table), row_lens.new_zeros(SM_COUNT + 1, 2)
    peers.launcher(VLLM_COPY, "deepgemm_schedule", (row_lens, schedule, requests, next_n), schedule)()  # once per step: not timed
    arguments = (q, weights, cache, row_lens, table, schedule, out, requests, next_n, q.shape[1], len(cache), out.shape[1])
    return peers.launcher(VLLM_COPY if next_n == 4 else SGLANG_COPY, "deepgemm_paged", arguments, out)


def deepgemm_prefill(peers: Peers, q: Tensor, weights: Tensor, keys: Tensor, scales: Tensor, row_lens: Tensor, out: Tensor) -> Call:
    """For one request, whose keys and scales have been gathered from their pages."""
    starts = row_lens.new_zeros(len(q))
    arguments = (q, weights, keys, scales, starts, row_lens, out, len(q), q.shape[1], len(keys), out.shape[1])
    return peers.launcher(VLLM_COPY, "deepgemm_ragged", arguments, out)
