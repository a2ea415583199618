"""Every measured choice of the decode kernel, in one table per GPU generation. Imports no compiler."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Schedule:
    """How a block with some number of heads does its arithmetic."""

    registers: tuple[int, int, int]  # for a thread that gathers, scores, and sums values; with the last twice they make 512
    score_batch: int  # loads of keys whose wgmma products are started together; 0: mma.sync, with the query in registers
    value_batch: int  # the same for values
    chains: int  # accumulators that the groups of a key's channels take turns on
    lags: bool = False  # if the next tile is there, the value warps are held back until its dot products are done


@dataclass(frozen=True)
class Costs:
    """Microseconds that such a block takes when memory keeps up, for 576 key and 512 value channels."""

    start: float  # from the launch until the first tile has landed, and writing the result
    tile: float
    merge: float  # more for each doubling of the cluster


@dataclass(frozen=True)
class Generation:
    blocks: dict[int, tuple[Schedule, Costs]]  # by heads per block
    sm_bytes_per_us: float  # what one SM can gather
    group_bytes_per_us: float  # what the SMs of one GPC can, together
    memory_bytes_per_us: float


HOPPER = Generation(
    blocks={
        8: (Schedule((56, 200, 128), score_batch=0, value_batch=0, chains=5), Costs(3.7, 0.9, 0.05)),
        16: (Schedule((32, 208, 136), score_batch=0, value_batch=0, chains=4), Costs(4.0, 1.2, 0.15)),
        32: (Schedule((56, 200, 128), score_batch=4, value_batch=2, chains=2, lags=True), Costs(5.0, 1.55, 0.3)),
        64: (Schedule((32, 128, 176), score_batch=2, value_batch=1, chains=1, lags=True), Costs(7.0, 2.1, 0.4)),
    },
    sm_bytes_per_us=50e3,
    group_bytes_per_us=650e3,
    memory_bytes_per_us=3.7e6,
)
# Not measured: Hopper's blocks that need no wgmma, with the memory rate of a B200.
BLACKWELL = replace(HOPPER, blocks={heads: HOPPER.blocks[heads] for heads in (8, 16)}, memory_bytes_per_us=7e6)

GENERATIONS = {"sm_90a": HOPPER, "sm_100a": BLACKWELL, "sm_103a": BLACKWELL}
