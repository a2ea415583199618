"""Each thread of the kernel merges a few channels of one head, by an online softmax over the parts' LSEs.

Here `row_max` is the greatest LSE so far, in base e.
"""

import math
from functools import reduce
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ..common.lse import LN_2, LOWEST, load_sink, normaliser
from ..common.paging import head_address
from ..common.vectors import to_floats, to_words
from ..primitives.arithmetic import LOG2_E, divide, exp2, fabs, fmax, log2, minimum, to_u64, where
from ..primitives.memory import load, load_words, store, store_narrow
from ..primitives.threads import pdl_trigger, pdl_wait, thread
from .config import THREADS, Arguments, MergeConfig

PARTS_IN_FLIGHT = 4  # loaded together, so that a typical merge waits for memory once or twice


@cute.jit
def merge_attention(config: MergeConfig, arguments: Arguments) -> None:
    if const_expr(config.use_pdl):
        pdl_wait()
        pdl_trigger()
    token, block_y, _ = cute.arch.block_idx()
    per_head = divide(arguments.value_dim, config.channels)
    for item in range(block_y * THREADS + thread(), arguments.heads * per_head, cute.arch.grid_dim()[1] * THREADS):
        head = divide(item, per_head)
        offset = to_u64(item - head * per_head) * (config.channels * config.element_bytes)
        outs = head_address(arguments.outs.first, token, head) + offset
        lses = head_address(arguments.lses.first, token, head)
        sink = load_sink(arguments.sink, head)
        row_max, row_sum, acc_o = Float32(LOWEST), Float32(0.0), [Float32(0.0)] * config.channels
        for first in range(0, arguments.parts, PARTS_IN_FLIGHT):
            row_max, row_sum, acc_o = _add_parts(config, arguments, outs, lses, first, row_max, row_sum, acc_o)
        factor = normaliser(row_sum, (sink - row_max) * LOG2_E)
        _store_channels(config, head_address(arguments.out, token, head) + offset, acc_o, factor)
        wanted = (arguments.lse.address != 0) & (offset == 0)
        store(head_address(arguments.lse, token, head), row_max + log2(row_sum) * LN_2, when=wanted)


def _load_channels(config: MergeConfig, address: Int64) -> list[Float32]:
    if config.dtype == "float32":
        return load_words(address, config.channels, Float32)
    return to_floats(config.dtype, load_words(address, 4) if config.vectors else [load(address, element="u16")])[: config.channels]


def _store_channels(config: MergeConfig, address: Int64, acc_o: list[Float32], factor: Float32) -> None:
    values = [value * factor for value in acc_o]
    if config.dtype == "float32":
        store(address, *values)
    elif config.vectors:
        store(address, *to_words(config.dtype, values))
    else:
        store_narrow(address, to_words(config.dtype, values * 2)[0], 16)


def _load_part(config: MergeConfig, arguments: Arguments, outs: Int64, lses: Int64, part: Int32) -> tuple[Boolean, Float32, list[Float32]]:
    """Load one part. Returns whether it is empty or past the last part, its LSE, and its channels."""
    existing = to_u64(minimum(part, arguments.parts - 1))
    lse = load(lses + existing * arguments.lses.stride, Float32)
    values = _load_channels(config, outs + existing * arguments.outs.stride)
    empty = (part >= arguments.parts) | (fabs(lse) == math.inf)
    return empty, where(empty, -math.inf, lse), values


def _add_parts(
    config: MergeConfig, arguments: Arguments, outs: Int64, lses: Int64, first: Int32, row_max: Float32, row_sum: Float32, acc_o: Any
) -> tuple[Float32, Float32, list[Float32]]:
    """Add PARTS_IN_FLIGHT parts from `first` on. `row_sum` and `acc_o` are relative to exp(`row_max`), before and after."""
    parts = [_load_part(config, arguments, outs, lses, first + i) for i in range(PARTS_IN_FLIGHT)]
    new_max = reduce(fmax, (lse for _, lse, _ in parts), row_max)
    rescale = exp2((row_max - new_max) * LOG2_E)
    row_sum, acc_o = row_sum * rescale, [value * rescale for value in acc_o]
    for empty, lse, values in parts:
        weight = exp2((lse - new_max) * LOG2_E)
        row_sum, acc_o = row_sum + weight, [old + weight * where(empty, 0.0, value) for old, value in zip(acc_o, values, strict=True)]
    return new_max, row_sum, acc_o
