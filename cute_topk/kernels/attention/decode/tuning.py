"""The decode kernel's measured choices, in one table per GPU generation. Imports no compiler."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Registers(NamedTuple):
    """The registers of a thread in each role. There are two value warpgroups, so `gather + score + 2 * value` is 512."""

    gather: int
    score: int
    value: int


@dataclass(frozen=True)
class Schedule:
    """How a block with some number of heads does its arithmetic. tests/attention/test_machine_code.py tells whether it fits."""

    registers: tuple[Registers, Registers]  # with one source, and with two
    qk_batch: int  # loads of keys whose wgmmas are issued together
    pv_batch: int  # the same for values; 0: P @ V uses mma.sync
    merge_unroll: int  # blocks whose results the merge adds in one iteration of its loop
    qk_accumulators: int  # for wgmma, used round-robin by a key's scale groups; with fewer than groups, some are rescaled on the way


@dataclass(frozen=True)
class Costs:
    """The microseconds that such a block takes when memory keeps up, for 576 key and 512 value channels."""

    overhead: float  # until the first tile has landed, and after the last
    tile: float


@dataclass(frozen=True)
class Generation:
    """The schedules, costs and bandwidths of one generation of GPUs."""

    blocks: dict[int, tuple[Schedule, Costs]]  # by heads per block
    sm_bytes_per_us: float  # what one SM can gather
    gpc_bytes_per_us: float  # what the SMs of one GPC can, together
    memory_bytes_per_us: float


_USUAL = Registers(gather=56, score=200, value=128)

# Fitted to an H200, but for the memory rate, which is an H100's. There, over 2 to 200 tokens, 16 to 128 heads and five cache layouts,
# the estimates err by about 7%, and the plan that they choose is on average 1% slower than the best.
HOPPER = Generation(
    blocks={
        8: (
            Schedule(registers=(_USUAL, _USUAL), qk_batch=4, pv_batch=0, merge_unroll=4, qk_accumulators=5),
            Costs(overhead=3.9, tile=1.15),
        ),
        16: (
            Schedule(
                registers=(Registers(gather=64, score=160, value=144), _USUAL), qk_batch=4, pv_batch=0, merge_unroll=2, qk_accumulators=5
            ),
            Costs(overhead=4.4, tile=1.39),
        ),
        32: (
            Schedule(
                registers=(Registers(gather=64, score=192, value=128), _USUAL), qk_batch=4, pv_batch=2, merge_unroll=2, qk_accumulators=2
            ),
            Costs(overhead=6.6, tile=1.42),
        ),
        64: (
            Schedule(
                registers=(Registers(gather=24, score=120, value=184), Registers(gather=32, score=128, value=176)),
                qk_batch=2,
                pv_batch=1,
                merge_unroll=1,
                qk_accumulators=1,
            ),
            Costs(overhead=8.5, tile=2.07),
        ),
    },
    sm_bytes_per_us=48e3,
    gpc_bytes_per_us=1030e3,
    memory_bytes_per_us=3.0e6,
)
# Not measured: Hopper's table with the memory rate of a B200. Only the blocks that need no wgmma are built.
BLACKWELL = replace(HOPPER, memory_bytes_per_us=7e6)

GENERATIONS = {"sm_90a": HOPPER, "sm_100a": BLACKWELL, "sm_103a": BLACKWELL}
