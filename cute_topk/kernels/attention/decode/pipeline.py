"""What the warpgroups of a block share: its work tile, the two rings of stages, and addresses in shared memory.

The block numbers its tiles from 0. Tile n's cache rows lie in a ring of KV stages, guarded by the mbarriers `kv_full` and `kv_empty`,
and its P in a ring of P stages, guarded by `p_full` and `p_empty`. A KV stage whose masks are `NO_MORE_TILES` ends the main loops.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ...common.paging import head_address
from ...contract import HeadTensor
from ...primitives.arithmetic import divide, fast_divmod, minimum, shift_right
from ...primitives.asm import statement
from ...primitives.cluster import cluster_size, cluster_wait, mbarrier_wait
from ...primitives.memory import load, load_words, smem_base
from ...primitives.threads import lane, pdl_wait_if
from ..arguments import Arguments
from ..sharing import load_share_field
from .config import P_STAGES, DecodeConfig

# Named barriers.
MBARRIERS_READY = 1  # score warps -> all others
Q_READY = 2  # value warps -> score warps
GATHER_SYNC, SCORE_SYNC, VALUE_SYNC = 3, 4, 5  # within one role
MERGE_WEIGHTS_READY = 6  # score warps -> value warps
PART_WRITTEN = 7  # value warps -> score warps
SHARE_SYNC = 8  # the whole block

NO_MORE_TILES = -1
SOURCE_SHIFT = 16  # where two sources are stored differently, a mask has its source's number above its 16 rows


class WorkTile(NamedTuple):
    """A cluster's work: one token, and some of the query heads of one KV head."""

    token: Int32
    kv_head: Int32
    first_head: Int32
    heads: Int32  # the block's other heads repeat the last of these, and are not written


class PipelineState(NamedTuple):
    """A tile's position in a ring of stages."""

    stage: Int32
    phase: Int32  # the parity of the full barrier's phase that ends when the stage holds this tile


# The block's work


def find_work_tile(config: DecodeConfig, arguments: Arguments) -> WorkTile:
    """Find the cluster's work, by inverting `DecodeConfig.grid`. Clusters past the last token repeat it."""
    tiling, bits = arguments.tiling, arguments.tiling.token_bits_in_x
    x, y = (statement(f"mov.u32 $0, %ctaid.{axis};", results=[Int32])[0] for axis in "xy")  # read anew: ptxas would spill a kept value
    cluster = divide(x, config.cluster) if config.cluster else fast_divmod(x, tiling.cluster)[0]
    kv_head, within = fast_divmod(cluster >> bits, tiling.clusters_per_group)
    token = arguments.first_token + minimum(y << bits | cluster & (Int32(1) << bits) - 1, arguments.tokens - 1)
    return WorkTile(
        token=own_share(config, arguments, "token", token),
        kv_head=kv_head,
        first_head=kv_head * tiling.group_heads + within * config.heads,
        heads=minimum(tiling.group_heads - within * config.heads, config.heads),
    )


def wait_for_inputs(arguments: Arguments) -> None:
    """Wait for the kernel before, unless that is the call's first launch: it has waited for the inputs, and writes other tokens."""
    pdl_wait_if(arguments.first_token == 0)


def own_share(config: DecodeConfig, arguments: Arguments, field: str, otherwise: Any) -> Int32:
    """Load a field of the block's `Share`, or return `otherwise` if the launch shares no tokens out."""
    return load_share_field(arguments, smem_at(config.offsets.sharing), field, otherwise) if config.shares else Int32(otherwise)


def is_part(config: DecodeConfig, arguments: Arguments) -> Boolean:
    """Tell whether the block's token is cut into several parts."""
    return own_share(config, arguments, "parts", 1) > 1


def work_head_address(tensor: HeadTensor, work: WorkTile, head: Any) -> Int64:
    """Return the global address of a head that is counted from the work tile's first."""
    return head_address(tensor, work.token, work.first_head + head)


def blocks_in_cluster(config: DecodeConfig) -> Int32:
    return cluster_size() if config.cluster is None else Int32(config.cluster)


def warp_in_group() -> Int32:
    """Return the warp's number in its warpgroup, marked as warp-uniform for the compiler."""
    return cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5 & 3)


# Stages and barriers


def kv_state(config: DecodeConfig, tile: Int32) -> PipelineState:
    laps = divide(tile, config.kv_stages)
    return PipelineState(stage=tile - laps * config.kv_stages, phase=laps & 1)


def p_state(tile: Int32) -> PipelineState:
    return PipelineState(stage=tile & (P_STAGES - 1), phase=shift_right(tile, P_STAGES.bit_length() - 1) & 1)


def wait_kv_full(config: DecodeConfig, tile: Int32) -> Int32:
    """Wait for a tile's rows. Returns `NO_MORE_TILES`, or a mask of the present ones among the 16 from 16 * `warp_in_group()` on."""
    kv = kv_state(config, tile)
    mbarrier_wait(barrier_at(config.offsets.kv_full, kv), kv.phase)
    return load(mask_at(config, kv))


def is_own_tile(config: DecodeConfig, mask: Int32) -> Boolean:
    """Tell whether a mask is that of a tile for this view's main loop."""
    return mask != NO_MORE_TILES if len(config.views) == 1 else mask >> SOURCE_SHIFT == config.source


@cute.jit
def wait_cluster_ready(config: DecodeConfig) -> None:
    """Wait until the other blocks' mbarriers exist. Each thread calls it once."""
    if blocks_in_cluster(config) > 1:
        cluster_wait()


# Addresses in shared memory


def smem_at(offset: Any) -> Int32:
    return smem_base() + offset


def barrier_at(first: int, state: PipelineState) -> Int32:
    """Return the address of a stage's mbarrier, in the array that begins at the offset `first`."""
    return smem_at(first + state.stage * 8)


def mask_at(config: DecodeConfig, kv: PipelineState) -> Int32:
    return smem_at(config.offsets.masks + kv.stage * 16 + warp_in_group() * 4)


def row_at(config: DecodeConfig, kv: PipelineState, row: Any) -> Int32:
    return smem_at(config.offsets.kv + kv.stage * config.kv_stage_bytes + row * config.row.stride)


def p_at(config: DecodeConfig, state: PipelineState) -> Int32:
    return smem_at(config.offsets.p + state.stage * config.p_stage_bytes)


def scale_ratios_at(config: DecodeConfig, state: PipelineState, group: Any, pair: Any) -> Int32:
    """Return the address of a group's ratios for rows 2 pair and 2 pair + 1 of every eight. One thread of P @ V needs just these."""
    return smem_at(config.offsets.scale_ratios + state.stage * config.ratio_stage_bytes + group * config.row.ratio_pitch + pair * 32)


def acc_scales_at(config: DecodeConfig, state: PipelineState) -> Int32:
    return smem_at(config.offsets.acc_scales + state.stage * (config.heads * 4))


def load_per_head(config: DecodeConfig, table: Int32) -> list[Float32]:
    """Load a table's floats for the heads that this thread holds in an accumulator: two of every eight."""
    return [value for octet in range(config.octets) for value in load_words(table + (lane() & 3) * 8 + octet * 32, 2, Float32)]
