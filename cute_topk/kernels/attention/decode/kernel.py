"""Attention for one token per cluster, with cache rows on the M axis of the tensor cores and heads on N:

    logits^T [64 rows, heads]    = K   [64 rows, channels] @ Q^T
    output^T [channels, heads]  += V^T [channels, 64 rows] @ P^T

So eight heads already fill a product, and the cache is always the operand in registers, where it can be dequantised.
A block's four warpgroups are a pipeline over tiles of 64 rows:

    gather --rows--> score --weights--> values (two warpgroups, half of the channels each)

The blocks of a cluster take turns on the token's tiles, and merge their results through each other's shared memory.
"""

import cutlass
from cutlass import Int32, cute

from ...primitives.cluster import cluster_arrive, fence_mbarrier_init, mbarrier_init
from ...primitives.threads import bar_arrive, setmaxnreg, thread
from ..arguments import Arguments
from .block import BARRIERS_READY, blocks_in_cluster, find_task, find_token, shared
from .gather import gather, prefetch_indices, prefetch_tables
from .layout import VALUE_WARPS, WARPGROUP, DecodeConfig
from .query import stage_query
from .shares import await_peers
from .softmax import score
from .values import sum_values

REGISTERS_AT_LAUNCH = 128


@cute.jit
def decode_attention(config: DecodeConfig, arguments: Arguments) -> None:
    """Each role finds its work for itself, and does what it can before it waits for the previous kernel.

    The cluster's barrier opens once every block's own barriers exist.
    """
    role = cute.arch.make_warp_uniform(thread() >> 7)
    registers = config.schedule.registers[config.sources - 1]
    prefetch_indices(config, arguments)
    if role == 0:
        setmaxnreg(registers[0], REGISTERS_AT_LAUNCH)
        gather(config, arguments, find_token(arguments))
        await_peers(config)
    elif role == 1:
        _make_barriers(config)
        setmaxnreg(registers[1], REGISTERS_AT_LAUNCH)
        cluster_arrive()
        prefetch_tables(config, arguments, find_token(arguments))
        score(config, arguments)
    else:
        setmaxnreg(registers[2], REGISTERS_AT_LAUNCH)
        cluster_arrive()
        task = find_task(config, arguments, find_token(arguments))
        stage_query(config, arguments, task)
        sum_values(config, arguments, task)


@cute.jit
def _make_barriers(config: DecodeConfig) -> None:
    """A warp arrives as one, so the counts are numbers of warps. Those of the query and the merge only count bytes."""
    offsets = config.offsets
    if thread() == WARPGROUP:
        for barrier in cutlass.range_constexpr(offsets.landed, offsets.end, 8):
            mbarrier_init(shared(barrier), _arrivals(config, barrier))
        fence_mbarrier_init()
    bar_arrive(BARRIERS_READY, config.threads)


def _arrivals(config: DecodeConfig, barrier: int) -> int | Int32:
    offsets = config.offsets
    if barrier == offsets.inboxes_free:
        return blocks_in_cluster(config)
    return 4 if barrier < offsets.merged else 1 if barrier < offsets.stage_free else VALUE_WARPS
