"""This module has the block-maximum kernel's arguments, configuration and grid. It imports no compiler."""

from dataclasses import dataclass
from typing import NamedTuple

from ..common.arguments import RowBounds
from ..contract import I32, Device, KernelConfig, Limits, Matrix, PerRow

VECTOR_BYTES = 16
THREADS = 256
BLOCKS_PER_SM = 4  # leaves a thread 64 registers, enough to hold an unaligned tile score by score
VECTORS_PER_THREAD = 4  # 64 KiB in flight per SM, some three times an H100's bandwidth times its latency
WAVES = 2  # finding its rows' bounds costs a thread block as many instructions as a tile does, so each should take several
BAND = 32  # neighbouring rows whose tiles the same thread blocks take; each lane finds one's bounds
LEAST_BLOCKS_PER_BAND = 32  # so that one long row in a large batch is still shared


class Arguments(NamedTuple):
    logits: Matrix
    bounds: RowBounds
    block_shift: I32  # log2 of the block size
    keep_last: I32
    skip_up_to: I32
    out: Matrix
    out_dtype: I32  # its place in FLOAT_DTYPES
    longest: I32  # the most scores of a row that `out` has room for
    out_lens: PerRow


@dataclass(frozen=True)
class BlockMaxConfig(KernelConfig):
    program = "cute_topk.kernels.block_max.kernel:block_max"
    arguments = Arguments

    dtype: str
    pdl: bool

    @property
    def threads(self) -> int:
        return THREADS

    @property
    def blocks_per_sm(self) -> int:
        return BLOCKS_PER_SM

    @property
    def use_pdl(self) -> bool:
        return self.pdl

    @property
    def score_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def vector_scores(self) -> int:
        return VECTOR_BYTES // self.score_bytes

    @property
    def tile_scores(self) -> int:
        """Return the size of a tile, the scores that a thread block loads at once."""
        return THREADS * VECTORS_PER_THREAD * self.vector_scores

    def grid(self, device: Device, rows: int, longest: int) -> tuple[int, int]:
        """Return the number of bands, and of the thread blocks that take each band's tiles in turn."""
        bands = -(-rows // BAND)
        wanted = max(WAVES * BLOCKS_PER_SM * device.sm_count * min(rows, BAND) // rows, LEAST_BLOCKS_PER_BAND)
        return bands, max(min(wanted, min(rows, BAND) * -(-longest // self.tile_scores)), 1)


def variants(dtype: str, limits: Limits) -> tuple[BlockMaxConfig]:
    """List a signature's kernels. One serves every block size, alignment and output dtype."""
    return (BlockMaxConfig(dtype, pdl=limits.clusters),)
