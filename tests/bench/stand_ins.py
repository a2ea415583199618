"""Peers for the CPU. Each takes the arguments of the real one, and does its work in PyTorch."""

import functools
from collections import defaultdict
from types import SimpleNamespace

import torch

from bench import packing
from bench.attention import PAGE_SIZE, attend, slots_of
from bench.peers import Peers


def top_k(logits, lens, out, table=None):
    for row, length in enumerate(lens.tolist()):
        out[row] = logits[row, :length].topk(out.shape[1]).indices
    if table is not None:
        out.copy_(slots_of(out, table))


def score(q, weights, keys, scales):
    return weights @ (q.float() @ keys.float().T).relu() * scales


def flash_mla_with_kvcache(q, cache, _table, _lens, value_dim, _schedule, *, indices, softmax_scale, **_):
    keys = packing.read_v32(cache, indices).float()
    return attend(q[:, 0].float(), keys, keys[..., :value_dim], softmax_scale, None)[:, None], None


def flash_mla_sparse_fwd(q, rows, indices, scale, **_):
    keys = rows[:, 0][indices].float()
    return attend(q.float(), keys, keys[..., :512], scale, None), None


FLASH_MLA = SimpleNamespace(
    get_mla_metadata=lambda: (None, None), flash_mla_with_kvcache=flash_mla_with_kvcache, flash_mla_sparse_fwd=flash_mla_sparse_fwd
)


class StandIns(Peers):
    vllm = SimpleNamespace(
        cooperative_topk=lambda logits, lens, out, *_: top_k(logits, lens, out),
        persistent_topk=lambda logits, lens, out, *_: top_k(logits, lens, out),
    )

    def __init__(self):
        pass

    def module(self, name):
        if name == "deep_select.so":
            return defaultdict(lambda: lambda logits, _values, out, _starts, lens, *_: top_k(logits, lens, out))
        return {"plan": lambda *_: None, "paged": lambda logits, lens, table, out, *_: top_k(logits, lens, out, table)}

    def launcher(self, library, entry, arguments, out):
        """The C functions see only addresses, so they need contiguous tensors."""
        assert all(argument.is_contiguous() for argument in arguments if isinstance(argument, torch.Tensor))
        function = functools.partial(getattr(self, entry), *arguments)
        return lambda: (function(), out)[1]

    def deepgemm_schedule(self, lens, schedule, requests, next_n):
        assert len(lens) == requests * next_n

    def deepgemm_paged(self, q, weights, cache, lens, table, schedule, out, requests, next_n, heads, pages, width):
        assert (q.shape[:2], len(cache), table.shape, out.shape[1]) == ((requests * next_n, heads), pages, (requests, width // 64), width)
        for row, length in enumerate(lens.tolist()):
            out[row, :length] = score(q[row], weights[row], *packing.read_index(cache[table[row // next_n]]))[:length]

    def deepgemm_ragged(self, q, weights, keys, scales, starts, ends, out, rows, heads, length, width):
        assert (q.shape[:2], len(keys), out.shape[1]) == ((rows, heads), length, width)
        for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
            out[row, start:end] = score(q[row], weights[row], keys[start:end], scales[start:end])

    def to_slots(self, positions, table, slots, rows, k, pages):
        assert (positions.shape, table.shape[1]) == ((rows, k), pages)
        slots.copy_(table.gather(1, positions.long() // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE)
