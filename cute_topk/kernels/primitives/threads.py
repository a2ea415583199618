"""Where a thread is, and what the threads of a warp or a block do together."""

from typing import Any

from cutlass import Boolean, Int32, cute

from .asm import statement


def thread() -> Int32:
    return cute.arch.thread_idx()[0]


def lane() -> Int32:
    return thread() & 31


def warp() -> Int32:
    return thread() >> 5


def sync_warp() -> None:
    cute.arch.sync_warp()


def sync_block() -> None:
    cute.arch.sync_threads()


def any_in_block(condition: Boolean) -> Boolean:
    """A block barrier that also tells whether any thread's condition holds."""
    return statement("bar.red.or.pred $0, 0, $1;", Boolean(condition), results=[Boolean])[0]


def ballot(condition: Boolean) -> Int32:
    return Int32(cute.arch.vote_ballot_sync(condition))


def from_lane(value: Any, source: Any) -> Any:
    return cute.arch.shuffle_sync(value, source)


def across_warp(value: Int32, operation: str) -> Int32:
    """A reduction such as `add.s32`, `max.s32` or `min.u32`, given to every lane."""
    return statement(f"redux.sync.{operation} $0, $1, -1;", value, results=[Int32])[0]


def running_sum(value: Int32) -> Int32:
    """The sum over this lane and those before it."""
    for step in (1, 2, 4, 8, 16):
        text = f"{{ .reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, $0, {step}, 0, -1; @p add.s32 $0, $0, t; }}"
        [value] = statement(text, value, results=[Int32], tied=1)
    return value


def await_previous_kernel() -> None:
    """After an early launch: wait until all that earlier kernels wrote can be seen."""
    cute.arch.griddepcontrol_wait()


def admit_next_kernel() -> None:
    """Let an early launch behind this kernel begin."""
    cute.arch.griddepcontrol_launch_dependents()


def trap() -> None:
    statement("trap;")
