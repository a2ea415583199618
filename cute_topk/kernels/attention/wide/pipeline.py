"""The ring of stages in shared memory that the warpgroups pass to each other, and the work tiles that a block takes.

A *work tile* is 64 heads of one token. It passes through the ring as two *q stages*, which hold 32 heads of its query each, and then
one stage for each tile of 32 cache rows. Once the query has been read, the q stages carry the previous work tile's output on its way
to global memory. So two q stages without a query follow a block's last work tile.

A stage holds its rows in chunks of 64 channels, swizzled for wgmma, and then their P. It goes through three mbarriers in each lap:

    FULL    gather warps -> score warps    the rows have landed
    P_FULL  score warps  -> value warps    P and the header's `acc_scales` are written
    EMPTY   value warps  -> gather warps   the stage may be overwritten
"""

from typing import Any, NamedTuple

from cutlass import Int32, cute

from ...primitives.arithmetic import divide, shift_right, where
from ...primitives.cluster import cluster_id, cluster_rank, cluster_size, mbarrier_arrive, mbarrier_init, mbarrier_wait
from ...primitives.memory import smem_base
from ...primitives.threads import lane, shfl, sync_warp
from ..arguments import Arguments
from .config import CHUNK, CHUNK_BYTES, HEADS, STAGE_HEADER, STAGES, WideConfig

FULL, P_FULL, EMPTY = STAGE_HEADER.full, STAGE_HEADER.p_full, STAGE_HEADER.empty
ARRIVALS = {
    FULL: 32,  # the lanes of one gather warp
    P_FULL: 4,  # the score warps
    EMPTY: 8,  # the value warps
}


class PipelineState(NamedTuple):
    """A position in the ring."""

    smem: Int32  # the address of the block's shared memory
    stage: Int32
    phase: Int32  # the parity of the lap


class WorkTile(NamedTuple):
    """64 heads of one token."""

    token: Int32
    first_head: Int32


def initial_state() -> PipelineState:
    """Return the start of the ring. The shuffle keeps the compiler from reading `smem` from a slow special register for every tile."""
    return PipelineState(smem=shfl(smem_base() + lane(), 0), stage=Int32(0), phase=Int32(0))


def advance(state: PipelineState, stages: int = 1) -> PipelineState:
    wraps = state.stage >= STAGES - stages
    return PipelineState(state.smem, state.stage + where(wraps, stages - STAGES, stages), state.phase ^ Int32(wraps))


# Addresses


def rows_at(config: WideConfig, state: PipelineState) -> Int32:
    return state.smem + state.stage * config.stage_bytes


def p_at(config: WideConfig, state: PipelineState) -> Int32:
    return rows_at(config, state) + config.chunks * CHUNK_BYTES


def q_stage_at(config: WideConfig, q_stages: PipelineState, which: Int32) -> Int32:
    """Return the address of the rows of q stage 0 or 1. `q_stages` is the position of the first."""
    return where(which == 0, rows_at(config, q_stages), rows_at(config, advance(q_stages)))


def swizzled(chunk: Int32, row: Int32, vector: Int32) -> Int32:
    """Return the address of a row's channels from 8 * `vector` on, under wgmma's 128-byte swizzle. `chunk` is an address."""
    return chunk + row * (CHUNK * 2) + ((vector ^ row) & 7) * 16


def stage_header(config: WideConfig, state: PipelineState) -> Int32:
    return state.smem + config.offsets.stage_headers + state.stage * STAGE_HEADER.end


def acc_scales_at(config: WideConfig, state: PipelineState, warp: Int32) -> Int32:
    """Return the address of the header's two floats for a lane's heads, 16 * warp + lane / 4 and the one 8 further on."""
    return stage_header(config, state) + STAGE_HEADER.acc_scales + warp * 64 + (lane() >> 2) * 8


# Barriers


def init_barriers(config: WideConfig) -> None:
    for stage in range(STAGES):
        for barrier, arrivals in ARRIVALS.items():
            mbarrier_init(smem_base() + (config.offsets.stage_headers + stage * STAGE_HEADER.end + barrier), arrivals)


def wait(config: WideConfig, state: PipelineState, barrier: int) -> None:
    """Wait for one of a stage's barriers. For EMPTY, the arrivals are those of the previous lap."""
    mbarrier_wait(stage_header(config, state) + barrier, state.phase ^ int(barrier == EMPTY))


def wait_q_stages(config: WideConfig, q_stages: PipelineState, barrier: int) -> None:
    for state in (q_stages, advance(q_stages)):
        wait(config, state, barrier)


def arrive(config: WideConfig, state: PipelineState, barrier: int, when: Any = True) -> None:
    """Arrive at one of a stage's barriers, once for the whole warp."""
    sync_warp()
    mbarrier_arrive(stage_header(config, state) + barrier, when=(lane() == 0) & when)


# Scheduling


def kv_split(config: WideConfig) -> tuple[Any, Any]:
    """Return how many blocks take a work tile's tiles round-robin, and this block's number among them."""
    return (cluster_size(), cluster_rank()) if config.split_kv else (1, 0)


def _work_tiles_per_token(arguments: Arguments) -> Int32:
    return shift_right(arguments.heads + (HEADS - 1), HEADS.bit_length() - 1)


def count_work_tiles(config: WideConfig, arguments: Arguments) -> Int32:
    """Return how many work tiles this block takes, which is at least one."""
    if config.split_kv:
        return Int32(1)
    return divide(arguments.tokens * _work_tiles_per_token(arguments) - 1 - cute.arch.block_idx()[0], cute.arch.grid_dim()[0]) + 1


def find_work_tile(config: WideConfig, arguments: Arguments, wave: Int32) -> WorkTile:
    """Return the block's work tile in a wave. Neighbouring blocks take the same token together, so its rows come from memory once."""
    index = cluster_id() if config.split_kv else cute.arch.block_idx()[0] + wave * cute.arch.grid_dim()[0]
    token = divide(index, _work_tiles_per_token(arguments))
    return WorkTile(arguments.first_token + token, first_head=(index - token * _work_tiles_per_token(arguments)) * HEADS)
