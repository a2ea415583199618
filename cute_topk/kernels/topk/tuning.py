"""The measured choices, one table per GPU generation. `python -m bench tune` measures a new one. Imports no compiler."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tier:
    """One kernel, for up to `blocks_per_sm` rows on every SM. The first five fields are compiled in."""

    blocks_per_sm: int
    threads: int
    vectors: int  # of 16 bytes, that a thread takes from each chunk
    stages: int  # chunks that a warp has in flight, where shared memory allows
    capacity: int  # survivors that a block can hold, likewise
    unsampled: int  # scores up to which ranking a whole row beats sampling it first
    alone_bytes: int  # up to which one block is faster than several
    samples_in_top: int  # how many sampled scores should belong to the top k, if one block ends up with the survivors
    team_samples_in_top: int  # the same for a cluster, to which spare survivors matter less
    prefetched_bytes: int
    readers: int  # blocks that together saturate the memory
    deal_cost_bytes: int  # what a block could read in the time that merging through the workspace adds
    share_bytes: int  # the least that is worth dealing a block for


Table = tuple[Tier, ...]

SM_90 = (
    Tier(1, 512, 4, 3, 12288, 13312, 16384, 16, 8, 16384, 72, 229376, 16384),
    Tier(2, 384, 4, 2, 7168, 10240, 65536, 16, 0, 16384, 80, 98304, 32768),
    Tier(3, 256, 2, 3, 5376, 8192, 65536, 16, 0, 16384, 200, 49152, 32768),
)

_TABLES = {"sm_90a": SM_90}


def table(arch: str) -> Table:
    """A generation that nobody has measured takes Hopper's table, cut to its shared memory."""
    return _TABLES.get(arch, SM_90)
