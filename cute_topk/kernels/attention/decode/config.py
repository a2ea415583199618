"""Which decode kernels are built for a shape, and how long each would take. Imports no compiler."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from ...contract import Device, Limits
from ..arguments import Shape
from ..plans import Plan, Work
from .formats import FORMATS
from .layout import TILE, DecodeConfig
from .tuning import GENERATIONS, Generation

DIMS, VALUE_DIMS = (64, 128, 192, 256, 512, 576), (64, 128, 256, 512)  # eight warps share the values evenly, 16 channels at a time
STAGES = range(6, 1, -1)  # as many as fit; two let a copy overlap the arithmetic


def _applies(shape: Shape) -> bool:
    storage = shape.sources[0]
    if shape.dim not in DIMS or shape.value_dim not in VALUE_DIMS or any(source != storage for source in shape.sources):
        return False
    # The query takes in the keys' channel scales, so it can meet only one cache that has them.
    return len(shape.sources) == 1 or not FORMATS[storage.format](storage, shape.dim, shape.value_dim).has_channel_scales


@lru_cache(maxsize=256)
def variants(shape: Shape, limits: Limits) -> tuple[DecodeConfig, ...]:
    """One kernel for each number of heads per block, up to the first that holds all the query heads of a KV head."""
    if limits.arch not in GENERATIONS or not _applies(shape):
        return ()
    storage, kind = replace(shape.sources[0], kv_heads=1), {"float16": "f16", "bfloat16": "bf16"}[shape.dtype]
    found = []
    for heads, (schedule, _) in GENERATIONS[limits.arch].blocks.items():
        depths = (DecodeConfig(kind, storage, shape.dim, shape.value_dim, len(shape.sources), heads, n, schedule) for n in STAGES)
        found += [config for config in depths if config.shared_bytes <= limits.block_shared_bytes][:1]
        if heads >= shape.heads // shape.sources[0].kv_heads:
            break
    return tuple(found)


def plans(shape: Shape, device: Device, work: Work) -> Iterator[Plan]:
    """Every kernel at every cluster size."""
    if not work.aligned:
        return
    for config in variants(shape, device.limits):
        for cluster, at_once in device.waves:
            if cluster <= config.largest_cluster:
                yield Plan(_estimate(GENERATIONS[device.limits.arch], config, shape, work, cluster, at_once), config, cluster)


def _estimate(generation: Generation, config: DecodeConfig, shape: Shape, work: Work, cluster: int, at_once: int) -> float:
    _, costs = generation.blocks[config.heads]
    tiles = sum(max(1, round(count / TILE)) for count in work.positions)
    tile_bytes, clusters = TILE * sum(config.row.pieces), work.tokens * config.blocks_per_token(shape)
    tile = max(costs.tile * (config.dim + config.value_dim) / 1088, tile_bytes / generation.sm_bytes_per_us)
    return -(-clusters // at_once) * (costs.start + -(-tiles // cluster) * tile + costs.merge * (cluster > 1))
