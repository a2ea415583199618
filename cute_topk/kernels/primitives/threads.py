"""These functions give a thread's indices, and wrap the barriers and collectives of a warp or a block."""

from collections.abc import Callable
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
    """Synchronise the block, and return whether the condition holds in any thread."""
    return statement("bar.red.or.pred $0, 0, $1;", Boolean(condition), results=[Boolean])[0]


def ballot(condition: Boolean) -> Int32:
    return Int32(cute.arch.vote_ballot_sync(condition))


def shfl(value: Any, source: Any) -> Any:
    return cute.arch.shuffle_sync(value, source)


def redux(value: Int32, operation: str) -> Int32:
    """Reduce over the warp by an operation such as `add.s32`, `max.s32` or `min.u32`. Every lane gets the result."""
    return statement(f"redux.sync.{operation} $0, $1, -1;", value, results=[Int32])[0]


def warp_scan(value: Int32) -> Int32:
    """Return the inclusive prefix sum over the warp's lanes."""
    for step in (1, 2, 4, 8, 16):
        text = f"{{ .reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, $0, {step}, 0, -1; @p add.s32 $0, $0, t; }}"
        [value] = statement(text, value, results=[Int32], tied=1)
    return value


def pdl_wait() -> None:
    """Wait, under programmatic dependent launch (PDL), until all that earlier kernels wrote is visible."""
    cute.arch.griddepcontrol_wait()


def pdl_wait_if(when: Any) -> None:
    statement("griddepcontrol.wait;", when=when)


def pdl_trigger() -> None:
    """Allow the next kernel to start, if it was launched with PDL."""
    cute.arch.griddepcontrol_launch_dependents()


def trap() -> None:
    statement("trap;")


def shfl_xor(value: Any, distance: int) -> Any:
    """Return the value of lane `lane() ^ distance`."""
    return cute.arch.shuffle_sync_bfly(value, distance)


def reduce_lanes(value: Any, combine: Callable[[Any, Any], Any], lanes: int) -> Any:
    """Reduce over each group of `lanes` neighbouring lanes, a power of two. Every lane gets its group's result."""
    for bit in range(lanes.bit_length() - 1):
        value = combine(value, shfl_xor(value, 1 << bit))
    return value


def vote_any(condition: Boolean) -> Boolean:
    return statement("vote.sync.any.pred $0, $1, -1;", Boolean(condition), results=[Boolean])[0]


def bar_sync(barrier: Any, threads: int) -> None:
    """Wait until `threads` threads have arrived at one of the block's named barriers, 1 to 15."""
    statement(f"bar.sync $0, {threads};", barrier)


def bar_arrive(barrier: Any, threads: int) -> None:
    """Arrive at a named barrier without waiting."""
    statement(f"bar.arrive $0, {threads};", barrier)


def setmaxnreg(count: int, at_launch: int) -> None:
    """Release or claim registers, so that each thread of the warpgroup has `count`. It needs sm_90a."""
    (cute.arch.setmaxregister_increase if count > at_launch else cute.arch.setmaxregister_decrease)(count)


def elect_one() -> Boolean:
    """Return true in exactly one lane of the warp, in a way that the compiler recognises. It needs sm_90 or later."""
    return statement("elect.sync _|$0, -1;", results=[Boolean])[0]


def bar_red_or(barrier: Any, threads: int, condition: Boolean) -> Boolean:
    """Wait as `bar_sync` does, and return whether the condition holds in any of those threads."""
    return statement(f"bar.red.or.pred $0, $1, {threads}, $2;", barrier, Boolean(condition), results=[Boolean])[0]


def count_in_block(condition: Boolean) -> Int32:
    """Synchronise the block, and return the number of threads in which the condition holds."""
    return statement("bar.red.popc.u32 $0, 0, $1;", Boolean(condition), results=[Int32])[0]
