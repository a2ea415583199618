"""Which decode kernels are built for a shape, and how long each would take. Imports no compiler."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ...contract import Device, Limits
from ...formats import KINDS
from ..arguments import Shape
from ..plans import Plan, Work
from .layout import TILE, DecodeConfig
from .row import supports
from .tuning import GENERATIONS, Generation

DIMS, VALUE_DIMS = (64, 128, 192, 256, 512, 576), (64, 128, 256, 512)  # eight warps share the values evenly, 16 channels at a time
STAGES = range(6, 1, -1)  # as many as fit; two let a copy overlap the arithmetic
FEW_HEADS = 16  # up to here one token is all latency, which earns a kernel for the largest cluster alone
LARGEST_IN_WAVES = 4  # small clusters can even out a partial last wave; larger ones paid only where all ran at once
MLA_CHANNELS = 576 + 512  # what `Costs` are for; half of a tile's time goes with the channels
PER_BLOCK = 0.005  # microseconds: of two clusters that are otherwise as good, the smaller is faster
KNOWN_CLUSTER_GAIN = 0.3  # microseconds that a kernel compiled for its cluster size saves
SHARPNESS = 6  # of the soft maximum over the limits: where two are close, both are felt


def _applies(shape: Shape) -> bool:
    storage = shape.sources[0]
    if shape.dim not in DIMS or shape.value_dim not in VALUE_DIMS or any(source != storage for source in shape.sources):
        return False
    # The query takes in the keys' channel scales, so it can meet only one cache that has them.
    return supports(storage) and (len(shape.sources) == 1 or not storage.has_channel_scales)


@lru_cache(maxsize=256)
def variants(shape: Shape, limits: Limits) -> tuple[DecodeConfig, ...]:
    """One kernel for each number of heads per block, up to the first that holds all the query heads of a KV head."""
    if limits.arch not in GENERATIONS or not _applies(shape):
        return ()
    storage, kind = replace(shape.sources[0], kv_heads=1), KINDS[shape.dtype]
    found, group = [], shape.heads // shape.sources[0].kv_heads
    for heads, (schedule, _) in GENERATIONS[limits.arch].blocks.items():
        depths = (DecodeConfig(kind, storage, shape.dim, shape.value_dim, len(shape.sources), heads, n, schedule) for n in STAGES)
        found += [config for config in depths if config.smem_bytes <= limits.block_smem_bytes][:1]
        if heads >= group:
            break
    if found and group <= FEW_HEADS:
        found.append(replace(found[0], cluster=found[0].largest_cluster))
    return tuple(config for config in found if limits.wgmma or config.holds_query)


def plans(shape: Shape, device: Device, work: Work) -> Iterator[Plan]:
    """Every kernel at every cluster size that is worth estimating."""
    if not work.aligned:
        return
    for config in variants(shape, device.limits):
        clusters = work.tokens * config.blocks_per_token(shape)
        for cluster, at_once in device.waves:
            largest = config.largest_cluster if clusters <= at_once else LARGEST_IN_WAVES
            if cluster <= largest and config.cluster in (None, cluster):
                yield Plan(estimate(GENERATIONS[device.limits.arch], config, shape, device, work, cluster), config, cluster)


def estimate(generation: Generation, config: DecodeConfig, shape: Shape, device: Device, work: Work, cluster: int) -> float:
    """Microseconds. The tiles take as long as the slowest of three allows: a block, the link to a group of SMs, and the memory."""
    _, costs = generation.blocks[config.heads]
    tiles = sum(max(1, round(count / TILE)) for count in work.positions)  # a few positions past a whole tile are most often padding
    tile_bytes, clusters = TILE * sum(config.row.pieces), work.tokens * config.blocks_per_token(shape)
    tile = max(costs.tile * (1 + (config.dim + config.value_dim) / MLA_CHANNELS) / 2, tile_bytes / generation.sm_bytes_per_us)
    overhead = costs.overhead + PER_BLOCK * cluster - KNOWN_CLUSTER_GAIN * (config.cluster is not None)
    waves = math.ceil(clusters / dict(device.waves)[cluster])

    block = (waves - 1) * overhead + (waves * math.ceil(tiles / cluster) - 1) * tile
    group = _in_busiest_group(device, clusters, cluster) * tiles * tile_bytes / generation.group_bytes_per_us
    memory = work.tokens * shape.sources[0].kv_heads * tiles * tile_bytes / generation.memory_bytes_per_us
    return overhead + tile + sum(time**SHARPNESS for time in (block, group, memory)) ** (1 / SHARPNESS)


def _in_busiest_group(device: Device, clusters: int, size: int) -> float:
    """A cluster lies within one group of SMs (a GPC). The groups that can hold the largest cluster are full; one more may be partial."""
    at_once, (largest, full) = dict(device.waves), device.waves[0]
    half = max(1, largest // 2)
    in_partial = max(0, at_once.get(half, 0) - 2 * full) * half // size
    return math.ceil((clusters - min(in_partial, clusters // (full + 1))) / full)
