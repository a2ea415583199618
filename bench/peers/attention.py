"""How each attention peer is called. Whatever an engine would prepare once per step is prepared here, outside the timing."""

import ctypes
import importlib
import math

import torch
from torch.nn.functional import pad

from .. import packing
from ..timing import Call
from . import Peers

FLASH_MLA_HEADS = 64  # it takes 64 or 128 heads
QSA_TILE = {torch.float8_e4m3fn: 64, torch.bfloat16: 32}  # rows that FlashInfer's GQA kernel takes at a time


def _pad_heads(q: torch.Tensor) -> torch.Tensor:
    return pad(q, (0, 0, 0, -q.shape[1] % FLASH_MLA_HEADS))


def flash_mla_prefill(q: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, scale: float) -> Call:
    """FlashMLA's only sparse kernel for a bfloat16 cache."""
    forward = importlib.import_module("flash_mla").flash_mla_sparse_fwd
    heads, padded, rows = q.shape[1], _pad_heads(q), cache.flatten(0, 1)
    return lambda: forward(padded, rows, slots[:, None], scale, use_legacy=True, return_log2_lse=False)[0][:, :heads]


def flash_mla_fp8_prefill(q: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, scale: float) -> Call:
    """That kernel, after PyTorch has dequantised the whole of a DeepSeek V3.2 cache."""
    every_slot = torch.arange(cache.shape[0] * cache.shape[1], device=cache.device).view(cache.shape[:3])
    rows = packing.read_v32(cache, every_slot)
    forward = flash_mla_prefill(q, rows, slots, scale)
    return lambda: (rows.copy_(packing.read_v32(cache, every_slot)), forward())[1]


def flash_mla_decode(
    q: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    scale: float,
    extra: tuple[torch.Tensor, torch.Tensor] | None = None,
    sink: torch.Tensor | None = None,
) -> Call:
    """Over an FP8 cache, and for DeepSeek V4 a second cache with its slots."""
    flash_mla = importlib.import_module("flash_mla")
    heads, padded = q.shape[1], _pad_heads(q)[:, None]
    options = {"indices": slots[:, None], "softmax_scale": scale, "is_fp8_kvcache": True, "use_legacy": True}
    if extra is not None:
        options |= {"extra_k_cache": extra[0], "extra_indices_in_kvcache": extra[1][:, None]}
    if sink is not None:
        options["attn_sink"] = pad(sink, (0, -heads % FLASH_MLA_HEADS))
    schedule, _ = flash_mla.get_mla_metadata()  # filled by the first call, which is not timed
    return lambda: flash_mla.flash_mla_with_kvcache(padded, cache, None, None, 512, schedule, **options)[0][:, 0, :heads]


def flashinfer_mla(peers: Peers, q: torch.Tensor, cache: torch.Tensor, slots: torch.Tensor, scale: float, context: int) -> Call:
    """FlashInfer's kernel for 8 heads and up to 64 tokens."""
    module, tokens = peers.module("mla_h8.so"), len(q)
    workspace = cache.new_zeros(max(16, module["get_workspace_bytes"](tokens)))
    lens, out = slots.new_full((tokens,), context), q.new_empty(tokens, 1, 8, 512)
    arguments = (q.view(tokens, 1, 8, 576), cache[:, :, 0], slots.view(tokens, 1, -1), lens, workspace, out, scale)
    return lambda: (module["run"](*arguments), out[:, 0])[1]


def flashinfer_gqa(
    peers: Peers, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, positions: torch.Tensor, count: int, table: torch.Tensor
) -> Call:
    """FlashInfer's kernel for Qwen's sparse attention. The first `count` positions of each token are valid."""
    library, (tokens, heads, dim), kv_heads, k = peers.library("qsa.so"), q.shape, keys.shape[2], positions.shape[1]
    fp8 = keys.dtype == torch.float8_e4m3fn

    # The number of splits that its own wrapper would choose.
    tiles, sm_count = math.ceil(k / QSA_TILE[keys.dtype]), torch.cuda.get_device_properties(q.device).multi_processor_count
    blocks_per_sm = (1, library.qsa_blocks_per_sm(ctypes.c_int64(fp8)))
    one_wave, full = (min(tiles, max(1, blocks * sm_count // (tokens * kv_heads))) for blocks in blocks_per_sm)
    splits = one_wave if not fp8 and math.ceil(tiles / one_wave) < 8 else full
    splits = math.ceil(tiles / math.ceil(tiles / splits))

    counted = pad(positions, (0, 1), value=count)  # it reads the count from a last column
    requests = torch.arange(tokens, dtype=torch.int32, device=q.device)
    gate, out = torch.full_like(q, 30), torch.empty_like(q)  # it multiplies by sigmoid(gate)
    partial_out, partial_lse = torch.empty(splits, tokens, heads, dim, device=q.device), torch.empty(splits, tokens, heads, device=q.device)
    tensors = (q, keys, values, counted, table, requests, gate, out, partial_out, partial_lse)
    sizes = (tokens, heads, kv_heads, len(keys), k, splits, fp8)
    return peers.launcher("qsa.so", "qsa_run", (*tensors, *sizes), out)
