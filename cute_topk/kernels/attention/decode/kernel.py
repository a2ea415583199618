"""The decode kernel: attention for one token per cluster, with cache rows on the M axis of the tensor cores and heads on N.

    acc_s [64 rows, heads]    = K   [64 rows, channels] @ Q^T
    acc_o [channels, heads]  += V^T [channels, 64 rows] @ P^T

Both are FlashAttention's products transposed. So eight heads already fill a product, and the cache is always the operand in registers,
where it can be dequantised. A block's four warpgroups form a pipeline over tiles of 64 rows:

    gather warps --KV stages--> score warps --P stages--> value warps (two warpgroups, half of the channels each)
    gather.py                   qk.py, softmax.py         query.py, pv.py

The blocks of a cluster take the token's tiles round-robin, and merge their results through distributed shared memory (epilogue.py).
"""

from dataclasses import replace

import cutlass
from cutlass import Int32, const_expr, cute

from ...primitives.asm import pin
from ...primitives.cluster import cluster_arrive, fence_mbarrier_init, mbarrier_init
from ...primitives.mma import fence_proxy_async
from ...primitives.threads import bar_arrive, pdl_wait, setmaxnreg, thread
from ..arguments import Arguments
from ..sharing import Team, await_share, find_share
from .config import VALUE_WARPS, WARPGROUP, DecodeConfig
from .gather import gather, prefetch_gate, prefetch_indices, prefetch_tables
from .pipeline import GATHER_SYNC, MBARRIERS_READY, SHARE_SYNC, blocks_in_cluster, find_work_tile, smem_at, wait_cluster_ready
from .pv import accumulate
from .query import prepare_query
from .softmax import score

REGISTERS_AT_LAUNCH = 128


@cute.jit
def decode_attention(config: DecodeConfig, arguments: Arguments) -> None:
    """In a launch that shares tokens out, find the block's share first. Then let the warpgroups take their roles."""
    warpgroup = cute.arch.make_warp_uniform(thread() >> 7)
    block, shares_out = Team(SHARE_SYNC, config.threads), arguments.sharing.spare != 0
    prefetch_indices(config, arguments)
    if const_expr(not config.shares_out_of_line):
        if config.shares and shares_out:
            _find_share(config, arguments, block, block)
        _take_role(config, arguments, warpgroup, gather_config=config)
    elif pin([warpgroup - Int32(shares_out)])[0] >= 0:  # all but a sharing launch's gather warps; the pin keeps the branches' order
        if shares_out:
            await_share(smem_at(config.offsets.sharing), block)
        _take_role(config, arguments, warpgroup, gather_config=replace(config, shares=False))
    else:
        _find_share(config, arguments, Team(GATHER_SYNC, WARPGROUP), block)
        _take_gather_role(config, arguments)


def _find_share(config: DecodeConfig, arguments: Arguments, team: Team, block: Team) -> None:
    pdl_wait()
    find_share(arguments, smem_at(config.offsets.sharing), smem_at(config.offsets.kv), cute.arch.block_idx()[1], team, config.sources)
    await_share(smem_at(config.offsets.sharing), block)
    fence_proxy_async()  # bulk copies will overwrite its table


@cute.jit
def _take_role(config: DecodeConfig, arguments: Arguments, warpgroup: Int32, gather_config: DecodeConfig) -> None:
    """Give each warpgroup its role and its registers. Each finds its own work, and does what it can before `wait_for_inputs`.

    Every thread arrives at the cluster barrier once, which therefore opens when every block's mbarriers exist.
    """
    registers = config.schedule.registers[config.sources - 1]
    if warpgroup == 0:
        _take_gather_role(gather_config, arguments)
    elif warpgroup == 1:
        _init_barriers(config)
        setmaxnreg(registers.score, REGISTERS_AT_LAUNCH)
        cluster_arrive()
        prefetch_tables(config, arguments)
        prefetch_gate(config, arguments)
        score(config, arguments)
    else:
        setmaxnreg(registers.value, REGISTERS_AT_LAUNCH)
        cluster_arrive()
        work = find_work_tile(config, arguments)
        prepare_query(config, arguments, work)
        accumulate(config, arguments, work)


def _take_gather_role(config: DecodeConfig, arguments: Arguments) -> None:
    setmaxnreg(config.schedule.registers[config.sources - 1].gather, REGISTERS_AT_LAUNCH)
    gather(config, arguments)
    wait_cluster_ready(config)


@cute.jit
def _init_barriers(config: DecodeConfig) -> None:
    """Initialise the mbarriers from the first score thread. The other warpgroups wait for them at MBARRIERS_READY."""
    if thread() == WARPGROUP:
        for barrier in cutlass.range_constexpr(config.offsets.kv_full, config.offsets.end, 8):
            mbarrier_init(smem_at(barrier), _arrivals(config, barrier))
        fence_mbarrier_init()
    bar_arrive(MBARRIERS_READY, config.threads)


def _arrivals(config: DecodeConfig, barrier: int) -> int | Int32:
    """Return the arrival count of the mbarrier at an offset. A warp arrives once for all its lanes."""
    offsets = config.offsets
    if barrier < offsets.stats_full:  # kv_full and p_full: one warpgroup
        return 4
    if barrier < offsets.recv_empty:  # these count bytes, after one thread's expect_tx
        return 1
    if barrier == offsets.recv_empty:
        return blocks_in_cluster(config)
    return VALUE_WARPS  # kv_empty and p_empty
