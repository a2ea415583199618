"""What every phase needs to know of the block that runs it."""

from typing import Any

from cutlass import Int32, Int64, cute

from ..primitives.asm import Fixed
from ..primitives.memory import read_clock, red_or, smem_base, store
from ..primitives.threads import redux, thread
from .arguments import Arguments, Event
from .config import PHASES, Layout, TopKConfig


class Block(Fixed):
    def __init__(self, config: TopKConfig, arguments: Arguments) -> None:
        self.config, self.threads = config, config.threads
        self.problem, self.division, self.k = arguments.problem, arguments.division, arguments.problem.k
        self.output_form = arguments.output_form
        self.seed, self.headers, self.lists, self.trace = Int32(arguments.seed), arguments.headers, arguments.lists, arguments.trace
        self.index = cute.arch.block_idx()[0] + cute.arch.block_idx()[1] * cute.arch.grid_dim()[0]
        # The reduction hides the address from ptxas, which would rebuild it from a slow special register in every loop.
        base = redux(smem_base(), "max.u32")
        self.at: Any = Layout._make(base + offset for offset in config.layout)
        self.listed, self.list_end, self.placed, self.members_placed = (self.at.counters + 4 * i for i in range(4))
        self.winners: Int32 = self.at.ring if config.capacity else self.at.list

    def note(self, event: Event) -> None:
        red_or(self.trace, event.value, when=(self.trace != 0) & (thread() == 0))

    def mark(self, phase: str) -> None:
        if self.config.timed:
            store(self.trace + Int64(4 + 4 * (self.index * len(PHASES) + PHASES.index(phase))), read_clock(), when=thread() == 0)
