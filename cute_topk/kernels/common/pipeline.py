"""A place in a ring of buffers in shared memory, which producers and consumers pass on through `full` and `empty` mbarriers."""

from typing import NamedTuple

from cutlass import Int32

from ..primitives.arithmetic import where


class PipelineState(NamedTuple):
    index: Int32  # type: ignore[assignment]
    phase: Int32  # the parity of the lap; a buffer is empty in one lap when it was released in the lap before

    def advance(self, steps: int, stages: int) -> "PipelineState":
        wraps = self.index >= stages - steps
        return PipelineState(self.index + where(wraps, steps - stages, steps), self.phase ^ Int32(wraps))
