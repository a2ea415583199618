"""The decode kernel's measured choices, in one table per GPU generation. Imports no compiler."""

from dataclasses import dataclass, replace

Registers = tuple[int, int, int]
"""For a thread that gathers, scores, and sums values. With the last counted twice they make 512."""


@dataclass(frozen=True)
class Schedule:
    """How a block with some number of heads does its arithmetic. tests/attention/test_machine_code.py tells whether it fits."""

    registers: tuple[Registers, Registers]  # with one source, and with two
    score_batch: int  # loads of keys whose wgmma products are started together
    value_batch: int  # the same for values; 0: mma.sync
    merge_batch: int  # blocks whose parts the merge adds in one turn of its loop
    chains: int  # wgmma accumulators that a key's scale groups take turns on; with fewer than groups, some are rescaled on the way


@dataclass(frozen=True)
class Costs:
    """The microseconds that such a block takes when memory keeps up, for 576 key and 512 value channels."""

    overhead: float  # until the first tile has landed, and after the last
    tile: float


@dataclass(frozen=True)
class Generation:
    blocks: dict[int, tuple[Schedule, Costs]]  # by heads per block
    sm_bytes_per_us: float  # what one SM can gather
    group_bytes_per_us: float  # what the SMs of one GPC can, together
    memory_bytes_per_us: float


# The costs and rates are fitted to an H200, over 1 to 128 tokens, 8 to 128 heads and five cache layouts. They err by about 6%.
HOPPER = Generation(
    blocks={
        8: (Schedule(((56, 200, 128), (56, 200, 128)), score_batch=4, value_batch=0, merge_batch=4, chains=5), Costs(3.9, 1.15)),
        16: (Schedule(((64, 160, 144), (56, 200, 128)), score_batch=4, value_batch=0, merge_batch=2, chains=5), Costs(4.4, 1.39)),
        32: (Schedule(((56, 200, 128), (56, 200, 128)), score_batch=4, value_batch=2, merge_batch=2, chains=2), Costs(6.6, 1.42)),
        64: (Schedule(((24, 120, 184), (32, 128, 176)), score_batch=2, value_batch=1, merge_batch=1, chains=1), Costs(8.5, 2.07)),
    },
    sm_bytes_per_us=48e3,
    group_bytes_per_us=1030e3,
    memory_bytes_per_us=3.9e6,
)
# Not measured: Hopper's table with the memory rate of a B200. Only the blocks that need no wgmma are built.
BLACKWELL = replace(HOPPER, memory_bytes_per_us=7e6)

GENERATIONS = {"sm_90a": HOPPER, "sm_100a": BLACKWELL, "sm_103a": BLACKWELL}
