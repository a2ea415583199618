"""The launch of the ONNX Runtime adapter's prologue. The adapter has checked all but the cache, and has the operator."""

from dataclasses import dataclass

import torch

from .. import jit
from ..kernels.contract import Limits
from ..kernels.onnx_prologue import config
from ..kernels.onnx_prologue.config import Arguments, Batch, Portion, Redirection, Transform, Visibility
from ..reference import onnx_prologue as reference
from ..reference.onnx_prologue import Operands, Settings
from . import checks, records
from .append_kv import check_writable, parts_of
from .caches import checked_cache, paging
from .op import op
from .plans import KernelCall, Work

__all__ = ["OnnxPrologue", "Operands", "Settings", "prologue"]


@dataclass(frozen=True, kw_only=True)
class OnnxPrologue:
    """The launch with which `compat.onnxruntime.sparse_paged_attention` begins. An `Attention` describes its other one."""

    dtype: torch.dtype
    int8_cache: bool = False

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.HALVES)
        checks.flag("int8_cache", self.int8_cache)

    def _variants(self, limits: Limits) -> tuple[config.PrologueConfig]:
        dtype = checks.dtype_name(self.dtype)
        return config.variants(dtype, "int8" if self.int8_cache else dtype, limits)


@op(
    writes=("operands.key_cache", "operands.value_cache"),
    reference=reference.onnx_prologue,
    reads_alignment=True,
    operator=lambda arguments: None,  # only ever prepared
)
def prologue(operands: Operands, settings: Settings) -> Work[None]:
    checked_cache(operands.cache, operands.query.dtype, operands.query.device)
    check_writable(operands.cache)
    tokens, heads, _ = operands.query.shape
    if tokens == 0:
        return Work(None, [])
    if (device := jit.device_of(operands.query)) is None:
        return Work(None, None)
    signature = OnnxPrologue(dtype=operands.query.dtype, int8_cache=operands.key_cache.dtype == torch.int8)
    [kernel] = signature._variants(device.limits)
    slots = max(settings.history, 0 if operands.selected_slots is None else operands.selected_slots.shape[1])
    grid = len(operands.new_query) if settings.first_token else tokens, config.blocks_per_token(heads + 2 * operands.key.shape[1], slots)
    return Work(None, [KernelCall(signature, kernel, grid, _arguments(operands, settings))])


def _arguments(operands: Operands, settings: Settings) -> Arguments:
    (tokens, heads, _), table = operands.query.shape, operands.block_table
    positions, half = (0, 0) if operands.cos is None else operands.cos.shape
    pages, page_size = paging(operands.cache)
    key, value = parts_of(operands.cache, operands.key, operands.value)
    return Arguments(
        query=records.head_tensor(operands.query),
        new_query=records.head_tensor(operands.new_query),
        key=key,
        value=value,
        heads=heads,
        kv_heads=operands.key.shape[1],
        batch=Batch(
            tokens=tokens,
            requests=len(table),
            cumulative=records.per_row(operands.cumulative),
            past=records.per_row(operands.past),
            slot_mapping=records.per_row(operands.slot_mapping),
            table=table,
            table_stride=records.pitch(table),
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
            cos_stride=records.pitch(operands.cos),
            sin=operands.sin,
            sin_stride=records.pitch(operands.sin),
            positions=positions,
            half=half,
            offset=settings.rotary_offset,
            interleaved=int(settings.interleaved),
        ),
        visibility=Visibility(int(settings.causal), settings.window, records.per_row(operands.auxiliary_lengths), operands.bounds),
        redirection=Redirection(
            indices=operands.indices,
            index_stride=records.pitch(operands.indices),
            counts=records.per_row(operands.counts),
            k=operands.indices.shape[1],
            selected_slots=operands.selected_slots,
            window_slots=operands.window_slots,
            history=settings.history,
        ),
    )
