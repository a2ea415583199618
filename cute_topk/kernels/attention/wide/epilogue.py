"""Writes a value warp's 16 heads x 256 channels to the output, by way of a q stage, so that each store covers a whole row.

With split KV, the blocks of a cluster first merge their results through distributed shared memory.
`half` says which half of the value channels the warpgroup has.
"""

import functools
import operator
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ...common.lse import LOWEST, load_sink
from ...common.paging import head_address
from ...formats import KINDS
from ...primitives.arithmetic import exp2, fmax, minimum, rcp, to_u64, where
from ...primitives.cluster import cluster_arrive, cluster_wait, ld_dsmem, mapa
from ...primitives.convert import pack_pairs, unpack
from ...primitives.memory import cp_async_commit, cp_async_wait, cp_async_zfill, load_words, store
from ...primitives.mma import ldmatrix, stmatrix
from ...primitives.threads import lane, shfl, sync_warp
from ..arguments import Arguments
from ..softmax import gated, output_scale, store_lse, store_max
from .config import MAX_SPLITS, STAGE_HEADER, VALUE_DIM, WideConfig
from .pipeline import PipelineState, WorkTile, advance, kv_split, q_stage_at, stage_header

CHANNELS = VALUE_DIM // 2  # per warpgroup
PITCH = CHANNELS * 2 + 16  # an odd multiple of 16 bytes keeps stmatrix free of bank conflicts
MERGE_HEADS = 4  # merged at once: enough loads in flight to hide their latency, in 64 registers


def find_smem_o(config: WideConfig, q_stages: PipelineState, warp: Int32, half: Int32) -> Int32:
    """Return the address of the warp's first head in its q stage."""
    return q_stage_at(config, q_stages, half) + warp * (16 * PITCH)


def _fragment_at(smem_o: Int32, first: int) -> Int32:
    """Return the lane's address for the ldmatrix or stmatrix of eight accumulators."""
    return smem_o + (lane() & 15) * PITCH + (lane() >> 4) * 16 + first * 4


def _lane_offset(half: Int32) -> Int64:
    """Return the offset of the lane's eight channels in a head of the output, in bytes."""
    return to_u64(half * (CHANNELS * 2) + lane() * 16)


@cute.jit
def apply_gate(
    config: WideConfig, arguments: Arguments, work: WorkTile, acc_o: list[Float32], smem_o: Int32, warp: Int32, half: Int32
) -> list[Float32]:
    """Multiply `acc_o` by the caller's gate, if there is one. The gate comes in the way that the output goes out."""
    if arguments.gate.address != 0:
        for row in cutlass.range(16, unroll=1):
            head = work.first_head + 16 * warp + row
            source = head_address(arguments.gate, work.token, head) + _lane_offset(half)
            cp_async_zfill(smem_o + row * PITCH + lane() * 16, source, head < arguments.heads)
        cp_async_commit()
        cp_async_wait()
        sync_warp()
        acc_o = _times_gate(KINDS[config.dtype], acc_o, smem_o)
    return acc_o


def _times_gate(kind: str, acc_o: list[Float32], smem_o: Int32) -> list[Float32]:
    result = []
    for first in range(0, len(acc_o), 8):
        result += gated(kind, acc_o[first : first + 8], ldmatrix(_fragment_at(smem_o, first)))
        sync_warp()  # the stores will follow; and ptxas has no registers to start the loads early
    return result


def store_o_to_smem(config: WideConfig, acc_o: list[Float32], smem_o: Int32) -> None:
    """Round the normalised `acc_o` into shared memory."""
    for first in range(0, len(acc_o), 8):
        stmatrix(_fragment_at(smem_o, first), *pack_pairs(KINDS[config.dtype], acc_o[first : first + 8]))
    sync_warp()


def store_output(arguments: Arguments, work: WorkTile, smem_o: Int32, warp: Int32, half: Int32) -> None:
    """Copy the warp's 16 heads from shared memory to the output."""
    heads = [load_words(smem_o + lane() * 16 + row * PITCH, 4) for row in range(16)]
    for row, pairs in enumerate(heads):
        _store_head(arguments, work, work.first_head + 16 * warp + row, half, pairs)


def _store_head(arguments: Arguments, work: WorkTile, head: Int32, half: Int32, pairs: list[Int32], when: Any = True) -> None:
    address = head_address(arguments.out, work.token, head) + _lane_offset(half)
    store(address, *pairs, when=(head < arguments.heads) & when)


@cute.jit
def merge_splits(
    config: WideConfig, arguments: Arguments, work: WorkTile, smem_o: Int32, q_stages: PipelineState, warp: Int32, half: Int32
) -> None:
    """Merge the cluster's results and write them. The blocks take the warp's 16 heads round-robin, and read each other's `smem_o`."""
    splits, split = kv_split(config)
    head = work.first_head + 16 * warp + (lane() & 15)
    sink = load_sink(arguments.sink, head, head < arguments.heads)
    cluster_arrive("release")
    cluster_wait()
    weights = _merge_weights(config, arguments, work, q_stages, head, sink, warp, half)
    for row in range(split, 16, splits * MERGE_HEADS):
        _merge_heads(config, arguments, work, smem_o, weights, [row + i * splits for i in range(MERGE_HEADS)], warp, half)
    cluster_arrive("release")
    cluster_wait()  # no block may exit while another reads its shared memory


def _merge_weights(
    config: WideConfig, arguments: Arguments, work: WorkTile, q_stages: PipelineState, head: Int32, sink: Float32, warp: Int32, half: Int32
) -> list[Float32]:
    """Give lane l each split's weight in the warp's head l % 16, and write that head's lse.

    The splits publish 1 / `row_sum` and `row_max` separately. In an lse, a large `row_max` could round the sum away.
    """
    splits, split = kv_split(config)

    def load_from_splits(state: PipelineState, absent: float) -> list[Float32]:
        address = stage_header(config, state) + STAGE_HEADER.acc_scales + warp * 64 + (lane() & 7) * 8 + (lane() >> 3 & 1) * 4
        return [ld_dsmem(i < splits, mapa(address, minimum(i, splits - 1)), [Float32(absent)])[0] for i in range(MAX_SPLITS)]

    inverses = load_from_splits(q_stages, 0.0)
    maxima = load_from_splits(advance(q_stages), LOWEST)
    row_max = functools.reduce(fmax, maxima)
    sums = [where(inverse == 0.0, 0.0, exp2(own - row_max) * rcp(inverse)) for inverse, own in zip(inverses, maxima, strict=True)]
    row_sum = functools.reduce(operator.add, sums)
    writes = (head < arguments.heads) & (split == 0) & (half == 0) & (lane() < 16)
    store_lse(arguments, work.token, head, row_max, row_sum, writes)
    store_max(arguments, work.token, head, row_max, writes)
    return [split_sum * output_scale(row_max, row_sum, sink) for split_sum in sums]


def _merge_heads(
    config: WideConfig,
    arguments: Arguments,
    work: WorkTile,
    smem_o: Int32,
    weights: list[Float32],
    rows: list[Int32],
    warp: Int32,
    half: Int32,
) -> None:
    """Add up the splits' weighted results for some of the warp's heads, and write them. Rows from 16 on are skipped."""
    kind = KINDS[config.dtype]
    splits, _ = kv_split(config)
    peers = [mapa(smem_o + lane() * 16, minimum(i, splits - 1)) for i in range(MAX_SPLITS)]
    loads = [[ld_dsmem((i < splits) & (row < 16), peer + row * PITCH, [Int32(0)] * 4) for i, peer in enumerate(peers)] for row in rows]
    for row, loaded in zip(rows, loads, strict=True):
        merged = [Float32(0)] * 8
        for pairs, weight in zip(loaded, [shfl(weight, row & 15) for weight in weights], strict=True):
            values = [value for pair in pairs for value in unpack(kind, pair)]
            merged = [old + value * weight for old, value in zip(merged, values, strict=True)]
        head = work.first_head + 16 * warp + row
        _store_head(arguments, work, head, half, pack_pairs(kind, merged), row < 16)
