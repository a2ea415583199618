"""What the roles of a block share: which work is the block's, where things are in shared memory, and how they hand tiles on."""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from ...common.paging import head_address
from ...contract import HeadTensor
from ...primitives.arithmetic import bfind, divide, divide_small, minimum, shift_right
from ...primitives.cluster import cluster_id, cluster_size, mbarrier_wait
from ...primitives.memory import load, load_words, smem_base
from ...primitives.threads import lane
from ..arguments import Arguments
from .layout import GRID_Y_BITS, SLOTS, TILE, DecodeConfig

BARRIERS_READY, QUERY_READY, GATHERERS, SCORERS, STAGERS, SHARES_READY = range(1, 7)  # named barriers
NO_MORE_TILES = -1  # in place of a stage's masks


class Task(NamedTuple):
    """A cluster's work: one token, and some of the query heads of one KV head."""

    token: Int32
    kv_head: Int32
    first_head: Int32
    heads: Int32  # the block's other heads repeat the last of these, and are not written


class Turn(NamedTuple):
    """Where the block's n-th tile is in a ring of buffers."""

    buffer: Int32
    parity: Int32  # of the barrier phase that ends when the buffer has been filled for this tile


@cute.jit
def find_token(arguments: Arguments) -> Int32:
    """With `find_task`, undoes `DecodeConfig.grid`. Clusters past the last token repeat it."""
    token = Int32(cute.arch.block_idx()[1])
    if arguments.tokens > 1 << GRID_Y_BITS:
        bits = _folded_bits(arguments)
        token = minimum(token << bits | cluster_id() & (Int32(1) << bits) - 1, arguments.tokens - 1)
    return token


def find_task(config: DecodeConfig, arguments: Arguments, token: Int32) -> Task:
    number, group = cluster_id() >> _folded_bits(arguments), divide_small(arguments.heads, arguments.first.kv_heads)
    blocks_per_group = divide(group + (config.heads - 1), config.heads)
    kv_head = divide_small(number, blocks_per_group)
    skipped = (number - kv_head * blocks_per_group) * config.heads
    return Task(token, kv_head, kv_head * group + skipped, minimum(group - skipped, config.heads))


def _folded_bits(arguments: Arguments) -> Int32:
    return bfind((arguments.tokens - 1) >> GRID_Y_BITS) + 1


def blocks_in_cluster(config: DecodeConfig) -> Int32:
    return cluster_size() if config.cluster is None else Int32(config.cluster)


def own_head_address(tensor: HeadTensor, task: Task, head: Any) -> Int64:
    """`head` counts from the block's first."""
    return head_address(tensor, task.token, task.first_head + head)


def shared(offset: Any) -> Int32:
    return smem_base() + offset


def warp_in_group() -> Int32:
    """0 to 3, known by the compiler to be the same in every lane."""
    return cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5 & 3)


def stage_of(config: DecodeConfig, tile: Int32) -> Turn:
    laps = divide(tile, config.stages)
    return Turn(tile - laps * config.stages, laps & 1)


def slot_of(tile: Int32) -> Turn:
    return Turn(tile & (SLOTS - 1), shift_right(tile, SLOTS.bit_length() - 1) & 1)


def barrier_at(first: int, turn: Turn) -> Int32:
    """Of a ring's barriers, which begin at the offset `first`."""
    return shared(first + turn.buffer * 8)


def await_tile(config: DecodeConfig, tile: Int32) -> Int32:
    """Returns which of 16 rows are present, those of this warp's number in its warpgroup, or `NO_MORE_TILES`."""
    stage = stage_of(config, tile)
    mbarrier_wait(barrier_at(config.offsets.landed, stage), stage.parity)
    return load(mask_at(config, stage))


def mask_at(config: DecodeConfig, stage: Turn) -> Int32:
    return shared(config.offsets.masks + stage.buffer * 16 + warp_in_group() * 4)


def row_at(config: DecodeConfig, stage: Turn, row: Any) -> Int32:
    return shared(config.offsets.rows + (stage.buffer * TILE + row) * config.row.stride)


def weights_at(config: DecodeConfig, slot: Turn) -> Int32:
    return shared(config.offsets.weights + slot.buffer * (len(config.row.values) * config.weight_bytes))


def ratios_at(config: DecodeConfig, slot: Turn, group: Any, pair: Any) -> Int32:
    """Rows 2 pair and 2 pair + 1 of every eight lie together, as one thread of a product wants them."""
    return shared(config.offsets.ratios + (slot.buffer * config.row.scale_count + group) * (TILE * 2) + pair * 32)


def factors_at(config: DecodeConfig, slot: Turn) -> Int32:
    return shared(config.offsets.factors + slot.buffer * (config.heads * 4))


def own_heads(config: DecodeConfig, table: Int32) -> list[Float32]:
    """A table's entries for the heads that this thread holds in an accumulator: two of every eight."""
    return [value for octet in range(config.octets) for value in load_words(table + (lane() & 3) * 8 + octet * 32, 2, Float32)]
