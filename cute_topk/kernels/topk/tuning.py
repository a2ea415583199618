"""The measured parameters of the top-k kernels, in one table for each GPU generation.

`python -m bench tune` measures a new table. This module imports no compiler.
"""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tier:
    """A tier holds the parameters of one kernel, which serves up to `blocks_per_sm` rows on every SM."""

    # These are compiled in.
    blocks_per_sm: int
    threads: int
    vectors: int  # 16-byte vectors that a thread takes from each chunk of a row
    stages: int  # chunks that a warp has in flight, if shared memory allows
    capacity: int  # entries in a block's list of survivors, if shared memory allows

    # These become arguments of the launch, in `config.WorkLimits`.
    max_resident_len: int  # up to this many scores, copying a row to shared memory is faster than sampling it
    single_block_bytes: int  # up to this size of row, one block is faster than several
    samples_in_top: int  # how many sampled scores should be in the top k, if one block ends up with all the survivors
    cluster_samples_in_top: int  # the same for a cluster, in which extra survivors cost less; 0: use `samples_in_top`
    prefetched_bytes: int  # how much of its row a block prefetches before it knows the row's length
    saturating_blocks: int  # this many blocks together use all of the memory's bandwidth
    split_cost_bytes: int  # what a block could read in the time that merging a split row through the workspace adds
    min_split_bytes: int  # the smallest part of a split row that is worth another block


Table = tuple[Tier, ...]

SM_90 = (
    Tier(
        blocks_per_sm=1,
        threads=512,
        vectors=4,
        stages=3,
        capacity=12288,
        max_resident_len=13312,
        single_block_bytes=16384,
        samples_in_top=16,
        cluster_samples_in_top=8,
        prefetched_bytes=16384,
        saturating_blocks=72,
        split_cost_bytes=229376,
        min_split_bytes=16384,
    ),
    Tier(
        blocks_per_sm=2,
        threads=384,
        vectors=4,
        stages=2,
        capacity=7168,
        max_resident_len=10240,
        single_block_bytes=65536,
        samples_in_top=16,
        cluster_samples_in_top=0,
        prefetched_bytes=16384,
        saturating_blocks=80,
        split_cost_bytes=98304,
        min_split_bytes=32768,
    ),
    Tier(
        blocks_per_sm=3,
        threads=256,
        vectors=2,
        stages=3,
        capacity=5376,
        max_resident_len=8192,
        single_block_bytes=65536,
        samples_in_top=16,
        cluster_samples_in_top=0,
        prefetched_bytes=16384,
        saturating_blocks=200,
        split_cost_bytes=49152,
        min_split_bytes=32768,
    ),
)

_TABLES = {"sm_90a": SM_90}


def table(arch: str) -> Table:
    """Return an architecture's table. One without its own takes Hopper's, which `config.variants` cuts to fit."""
    return _TABLES.get(arch, SM_90)
