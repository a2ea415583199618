"""Attention for one token per cluster, with cache rows on the M axis of the tensor cores and heads on N:

    logits^T [64 rows, heads]    = K   [64 rows, channels] @ Q^T
    output^T [channels, heads]  += V^T [channels, 64 rows] @ P^T

So eight heads already fill a product, and the cache is always the operand in registers, where it can be dequantised.
A block's four warpgroups are a pipeline over tiles of 64 rows:

    gather --rows--> score --weights--> values (two warpgroups, half of the channels each)

The blocks of a cluster take turns on the token's tiles, and merge their results through each other's shared memory.
"""

from cutlass import cute

from ...primitives.arithmetic import pick
from ...primitives.cluster import arrive_in_cluster, await_cluster, make_barrier, publish_barriers
from ...primitives.threads import admit_next_kernel, await_previous_kernel, set_registers, sync_block, thread
from ..arguments import Arguments
from .block import find_task, shared
from .gather import gather, prefetch_indices
from .layout import VALUE_WARPS, DecodeConfig
from .query import stage_query
from .softmax import score
from .values import sum_values

REGISTERS_AT_LAUNCH = 128


@cute.jit
def decode_attention(config: DecodeConfig, arguments: Arguments) -> None:
    task = find_task(config, arguments)
    prefetch_indices(config, arguments, task)
    _make_barriers(config)
    sync_block()
    await_previous_kernel()
    admit_next_kernel()

    # The cluster's barrier opens once every block can receive: its own barriers exist, and its scorers are done with the query.
    role = cute.arch.make_warp_uniform(thread() >> 7)
    if role == 0:
        set_registers(config.schedule.registers[0], REGISTERS_AT_LAUNCH)
        arrive_in_cluster()
        gather(config, arguments, task)
        await_cluster()
    elif role == 1:
        set_registers(config.schedule.registers[1], REGISTERS_AT_LAUNCH)
        score(config, arguments, task)
    else:
        set_registers(config.schedule.registers[2], REGISTERS_AT_LAUNCH)
        arrive_in_cluster()
        stage_query(config, arguments, task)
        sum_values(config, arguments, task)


def _make_barriers(config: DecodeConfig) -> None:
    """One thread for each. A warp arrives as one, so the counts are numbers of warps; a merge barrier only counts bytes."""
    offsets = config.offsets
    barrier = offsets.landed + thread() * 8
    arrivals = pick(barrier < offsets.merged, 4, pick(barrier < offsets.stage_free, 1, VALUE_WARPS))
    make_barrier(shared(barrier), arrivals, when=barrier < offsets.end)
    publish_barriers()
