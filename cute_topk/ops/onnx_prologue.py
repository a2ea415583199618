"""The launch of the ONNX Runtime adapter's prologue. The adapter has checked all but the cache."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ..kernels.contract import Device
from ..kernels.onnx_prologue.config import Arguments, Batch, Portion, Redirection, Transform, Visibility, blocks_per_token
from ..reference import onnx_prologue as reference
from ..reference.onnx_prologue import Operands, Settings
from ..signatures import OnnxPrologue
from .append_kv import check_writable, parts_of
from .caches import checked_cache, paging
from .plans import pitch
from .prepared import KernelCall, heads_of, integers, nothing, prepare

__all__ = ["Operands", "Settings", "prepare_prologue"]


def prepare_prologue(operands: Operands, settings: Settings) -> Callable[[], Any]:
    """Checked and compiled, but not yet run."""
    return prepare(_plan, operands, settings)


def _arguments(operands: Operands, settings: Settings) -> Arguments:
    (tokens, heads, _), table = operands.query.shape, operands.block_table
    positions, half = (0, 0) if operands.cos is None else operands.cos.shape
    pages, page_size = paging(operands.cache)
    key, value = parts_of(operands.cache, operands.key, operands.value)
    return Arguments(
        query=heads_of(operands.query),
        new_query=heads_of(operands.new_query),
        key=key,
        value=value,
        heads=heads,
        kv_heads=operands.key.shape[1],
        batch=Batch(
            tokens=tokens,
            requests=len(table),
            cumulative=integers(operands.cumulative),
            past=integers(operands.past),
            slot_mapping=integers(operands.slot_mapping),
            table=table,
            table_stride=pitch(table),
            capacity=table.shape[1] * operands.key_cache.shape[1],
            pages=pages,
            page_size=page_size,
        ),
        portion=Portion(settings.first_token, len(operands.new_query)),
        transform=Transform(
            query_weight=operands.q_weight,
            key_weight=operands.k_weight,
            epsilon=settings.epsilon,
            cos=operands.cos,
            cos_stride=pitch(operands.cos),
            sin=operands.sin,
            sin_stride=pitch(operands.sin),
            positions=positions,
            half=half,
            offset=settings.rotary_offset,
            interleaved=int(settings.interleaved),
        ),
        visibility=Visibility(int(settings.causal), settings.window, integers(operands.auxiliary_lengths), operands.bounds),
        redirection=Redirection(
            indices=operands.indices,
            index_stride=pitch(operands.indices),
            counts=integers(operands.counts),
            k=operands.indices.shape[1],
            selected_slots=operands.selected_slots,
            window_slots=operands.window_slots,
            history=settings.history,
        ),
        sink=operands.sink,
        new_sink=operands.new_sink,
    )


def _plan(device: Device | None, tensors: Sequence[Any], options: Sequence[Any]) -> KernelCall | Callable[[], Any]:
    operands, settings = Operands(*tensors), Settings(*options)
    checked_cache(operands.cache, operands.query.dtype, operands.query.device)
    check_writable(operands.cache)
    tokens, heads, _ = operands.query.shape
    if tokens == 0:
        return nothing
    if device is None:
        return partial(reference.onnx_prologue, operands, settings)
    signature = OnnxPrologue(dtype=operands.query.dtype, int8_cache=operands.key_cache.dtype == torch.int8)
    [config] = signature._variants(device.limits)
    slots = max(settings.history, 0 if operands.selected_slots is None else operands.selected_slots.shape[1])
    turns = blocks_per_token(heads + 2 * operands.key.shape[1], slots)
    return KernelCall(
        signature, config, len(operands.new_query) if settings.first_token else tokens, turns, 1, _arguments(operands, settings)
    )
