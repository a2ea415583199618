"""Attention on wgmma for 16-bit MLA, with 64 heads on M.

    scores [64 heads, 32 rows]    = query (in registers) @ tile^T
    sums   [64 heads, 512]       += weights @ tile

Four warpgroups pass tiles round a ring (ring.py): gatherers, scorers, and two of accumulators with 256 channels each.
"""

from cutlass import cute

from ...primitives.threads import pdl_trigger, pdl_wait, setmaxnreg, shfl, sync_block, thread, warp
from ..arguments import Arguments
from .accumulate import accumulate
from .config import WideConfig
from .gather import gather
from .ring import make_barriers
from .score import score

REGISTERS_AT_LAUNCH = 128
# All 512 that a lane has. ptxas keeps wgmma's operands above the first 24 and reserves 2 more, so 128 sums take 160.
GATHER_REGISTERS, SCORE_REGISTERS, SUM_REGISTERS = 24, 168, 160


@cute.jit
def attend_wide(config: WideConfig, arguments: Arguments) -> None:
    if thread() == 0:
        make_barriers(config)
    number = shfl(warp(), 0)  # tells the compiler that the lanes agree
    sync_block()
    pdl_wait()
    pdl_trigger()
    if number < 4:
        setmaxnreg(GATHER_REGISTERS, REGISTERS_AT_LAUNCH)
        gather(config, arguments, number)
    elif number < 8:
        setmaxnreg(SCORE_REGISTERS, REGISTERS_AT_LAUNCH)
        score(config, arguments, number & 3)
    else:
        setmaxnreg(SUM_REGISTERS, REGISTERS_AT_LAUNCH)
        accumulate(config, arguments, number & 3, (number >> 2) & 1)
