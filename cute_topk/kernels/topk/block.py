"""The state that every phase of a block shares, and the block's histogram.

Bins are numbered from the top: bin 0 takes the highest scores. All bins are zero between one use and the next.
"""

from typing import Any, NamedTuple

from cutlass import Float32, Int32, Int64, cute

from ..primitives.arithmetic import INT_MAX, bfind, clamp_plainly, fabs, fma_rm, fmax, mad_lo, minimum, where
from ..primitives.asm import Fixed, as_bits, as_float
from ..primitives.memory import load, load_if, load_words, read_clock, red_or, red_shared, smem_base, store
from ..primitives.threads import lane, redux, sync_block, thread, warp, warp_scan
from .config import CLUSTER_BINS, PHASES, Arguments, Event, TopKConfig

_MAGIC = 1.5 * 2**23  # float32 steps by one on either side of this, so adding it leaves an integer in the low bits
_MAGIC_BITS = 0x4B400000
HUGE = 2.0**100  # scores beyond this are masks or accidents, and must not stretch the bins
_HUGE_BITS = 0x71800000
_MIN_RELATIVE_WIDTH = 2.0**-11  # of a bin to its edges: even after `refined`, the edges are small multiples of the width
_EXPONENT_ONE = 1 << 23  # the lowest bit of a float32's exponent


class Block(Fixed):
    """A `Block` holds the kernel's configuration and arguments, and the addresses of this block's shared memory."""

    def __init__(self, config: TopKConfig, arguments: Arguments) -> None:
        self.config = config
        self.threads = config.threads
        self.problem = arguments.problem
        self.k = arguments.problem.k
        self.work_limits = arguments.work_limits
        self.output_form = arguments.output_form
        self.seed = Int32(arguments.seed)
        self.headers = arguments.headers
        self.lists = arguments.lists
        self.trace = arguments.trace
        self.index = cute.arch.block_idx()[0] + cute.arch.block_idx()[1] * cute.arch.grid_dim()[0]
        # The reduction hides the address from ptxas, which would rebuild it from a slow special register in every loop.
        self.smem = config.layout.at(redux(smem_base(), "max.u32"))
        self.list_count = self.smem.counters  # entries claimed in the list, which may be more than it holds
        self.list_end = self.smem.counters + 4  # where the valid entries of an overflowed list end
        self.winners_placed = self.smem.counters + 8
        self.members_placed = self.smem.counters + 12
        self.winners: Int32 = self.smem.ring if config.capacity else self.smem.list  # an array of int32 positions

    def record_event(self, event: Event) -> None:
        """Record in the trace, if there is one, that the block took a rare path."""
        red_or(self.trace, event.value, when=(self.trace != 0) & (thread() == 0))

    def record_time(self, phase: str) -> None:
        """Write the clock to the trace at the end of a phase. Only a `timed` kernel does."""
        if self.config.timed:
            slot = self.index * len(PHASES) + PHASES.index(phase)
            store(self.trace + Int64(4 + 4 * slot), read_clock(), when=thread() == 0)


class Binning(NamedTuple):
    """A binning maps scores to bins of equal width. Bins 0 and `last_bin` are open-ended.

    The width is a power of two and divides every edge, so a score's bin and a bin's edges are both exact.
    """

    width: Float32
    inverse: Float32  # 1 / width
    origin: Float32  # score / width + origin, rounded down, has the bits _MAGIC_BITS minus the score's bin
    last_bin: int

    @staticmethod
    def covering(low: Float32, high: Float32, last_bin: int) -> "Binning":
        """Return the narrowest bins that put `low` in the last bin and `high` below bin 0."""
        min_width = fmax(fabs(low) * _MIN_RELATIVE_WIDTH, 1 / HUGE)
        width = fmax((high - low) * (1 / (last_bin - 2)), min_width)
        power_of_two = (as_bits(width) + (_EXPONENT_ONE - 1)) & 0x7F800000
        return Binning._from_width(low, power_of_two, last_bin)

    @staticmethod
    def refined(low: Float32, width: Float32, bins: Int32) -> "Binning":
        """Spread `bins` bins of another binning, from `low` up, over at least half of CLUSTER_BINS.

        The last of the CLUSTER_BINS is kept free for `threshold_of_survivors`.
        """
        halvings = CLUSTER_BINS.bit_length() - 2 - bfind(bins)
        return Binning._from_width(low, as_bits(width) - halvings * _EXPONENT_ONE, CLUSTER_BINS - 2)

    @staticmethod
    def _from_width(low: Float32, width_bits: Int32, last_bin: int) -> "Binning":
        inverse = as_float(0x7F000000 - width_bits)
        origin = _MAGIC_BITS - last_bin - (as_bits(fma_rm(low, inverse, _MAGIC)) - _MAGIC_BITS)
        return Binning(as_float(width_bits), inverse, as_float(origin), last_bin)

    def address(self, table: Int32, score: Float32) -> Int32:
        """Return the address of a score's bin in a table of words. NaN goes to bin 0."""
        bits = as_bits(fma_rm(score, self.inverse, self.origin))
        bits = clamp_plainly(bits, _MAGIC_BITS - self.last_bin, _MAGIC_BITS)
        return mad_lo(bits, -4, table + (4 * _MAGIC_BITS & 0xFFFFFFFF))

    def lower_edge(self, bin_index: Int32) -> Float32:
        """Return a bin's lower edge, as if the last bin were not open-ended."""
        return (as_float(_MAGIC_BITS - bin_index) - self.origin) * self.width


def clear_bins(block: Block) -> None:
    store(block.smem.bins + thread() * 4, 0)


def add_to_bin(block: Block, address: Int32, valid: Any = True, weight: int = 1) -> None:
    """Add to the bin at `address`. Unless `valid`, add to the spare bin: a predicated atomic would become a branch."""
    red_shared(address if valid is True else where(valid, address, block.smem.bins + block.threads * 4), Int32(weight))


def scan_bins(block: Block) -> tuple[Int32, Int32]:
    """Return the exclusive and the inclusive prefix sum at this thread's bin, and clear the bins.

    It includes two barriers, of which the first waits for the block's counts.
    """
    sync_block()
    own = load(block.smem.bins + thread() * 4)
    clear_bins(block)
    inclusive = block_scan(block, own)
    return inclusive - own, inclusive


def block_scan(block: Block, value: Int32) -> Int32:
    """Return the inclusive prefix sum over the threads. It includes a barrier, and needs another before its next use."""
    in_warp = warp_scan(value)
    store(block.smem.warp_sums + warp() * 4, in_warp, when=lane() == 31)
    sync_block()
    return in_warp + redux(load_if(lane() < warp(), block.smem.warp_sums + lane() * 4, 0), "add.s32")


def block_min_max(block: Block, least: Float32, greatest: Float32, warps: int, inner: bool = False) -> tuple[Float32, Float32]:
    """Return the minimum of `least` and the maximum of `greatest` over the first `warps` warps.

    With `inner`, return the greatest of the warps' minima and the least of their maxima, which a few outliers do not move.
    NaNs and magnitudes from HUGE up are ignored. It includes a barrier.
    """

    def sortable(bits: Int32) -> Int32:
        """Map a float's bits to an integer that sorts as the float does, or back."""
        return bits ^ ((bits >> 31) & INT_MAX)

    low = where(fabs(least) < HUGE, sortable(as_bits(least)), _HUGE_BITS)
    high = where(fabs(greatest) < HUGE, sortable(as_bits(greatest)), ~_HUGE_BITS)
    store(block.smem.warp_scores + warp() * 8, redux(low, "min.s32"), redux(high, "max.s32"), when=lane() == 0)
    sync_block()
    low, high = load_words(block.smem.warp_scores + minimum(lane(), warps - 1) * 8, 2)
    for_low, for_high = ("max.s32", "min.s32") if inner else ("min.s32", "max.s32")
    return as_float(sortable(redux(low, for_low))), as_float(sortable(redux(high, for_high)))
