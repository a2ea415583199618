"""The scoring kernels of a signature, their shared memory, and which of them a call takes. Imports no compiler."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from ..contract import KIB, Divisor, KernelConfig, Limits, SmemLayout
from ..formats import BITS
from .arguments import TALLY_ENTRIES, TILE, HopperArguments, PortableArguments, Schedule

DIMS, MOST_HEADS = (32, 64, 128, 256), 128
WARPGROUP = 128
SWIZZLE = 128  # bytes of a row that wgmma's operands are swizzled over; a longer key lies in several such panels
HEADERS = 2  # runs that the producer may have announced at once
PASS_COLUMNS = 128  # the N of one wgmma: 64 sums a thread, which leaves room for 64 weights


@dataclass(frozen=True)
class HopperConfig(KernelConfig):
    """The kernel for 128 channels and 9 to 64 heads, on wgmma and TMA."""

    program = "cute_topk.kernels.indexer.hopper:score_hopper"
    arguments = HopperArguments
    dim = 128

    query_kind: str  # e4m3 | bf16 | f16
    key_kind: str  # the same, or e4m3: the kernel then quantises the query
    heads: int  # padded to 16, 32 or 64
    rows: int  # that one warpgroup scores: 1, 2, 4 or 8
    warpgroups: int  # that score
    own_rows: bool  # each warpgroup has rows of its own and scores every tile; otherwise they share the rows and take turns
    stages: int
    in_flight: int  # tiles on their way at once

    @property
    def threads(self) -> int:
        return WARPGROUP * (1 + self.warpgroups)

    @property
    def use_pdl(self) -> bool:
        return True

    @property
    def smem_bytes(self) -> int:
        return self.smem.end

    @property
    def key_bytes(self) -> int:
        return self.dim * BITS[self.key_kind] // 8

    @property
    def readers(self) -> int:
        """How many warpgroups read each tile, which is also how many queries a block holds."""
        return self.warpgroups if self.own_rows else 1

    @property
    def group_rows(self) -> int:
        return self.rows * self.readers

    @property
    def columns(self) -> int:
        """The (row, head) pairs of one warpgroup."""
        return self.rows * self.heads

    @property
    def query_cost(self) -> int:
        return 3 if self.own_rows else 2

    @property
    def header_bytes(self) -> int:
        """Four words for the run, and each row's start and length."""
        return 16 + 8 * self.group_rows + 8 * (self.group_rows % 2)

    @cached_property
    def smem(self) -> Any:
        return SmemLayout(
            keys=self.stages * TILE * self.key_bytes,  # [stage][panel][key]
            query=self.readers * self.columns * self.key_bytes,  # [reader][panel][column]
            scales=self.stages * TILE * 4,
            weights=self.readers * self.columns * 4,
            query_scales=self.readers * self.columns * 4 * (self.query_kind != self.key_kind),
            headers=HEADERS * self.header_bytes,
            tally=TALLY_ENTRIES * 4,
            present=self.stages * 4,  # how many of a tile's keys exist
            full=(8 * (self.stages + HEADERS), 8),  # the mbarriers of the stages, and then of the headers
            empty=8 * (self.stages + HEADERS),
        )


@dataclass(frozen=True)
class PortableConfig(KernelConfig):
    """The kernel for every shape, alignment and GPU, on mma.sync."""

    program = "cute_topk.kernels.indexer.portable:score_portable"
    arguments = PortableArguments
    threads = 384  # as many as can have 168 registers, which two tiles of keys need
    query_cost = 4
    smem = SmemLayout(query=64 * KIB, weights=4 * KIB, tally=TALLY_ENTRIES * 4)  # one row of the largest query fills the first

    query_kind: str
    key_kind: str
    dim: int
    row_lanes: int  # lanes of a quad that share one row's heads: 4, or with few heads 2 or 1
    access: int  # bytes that one load of keys may take: 16, 4 or 1
    has_fp8: bool  # otherwise e4m3 is converted with integer instructions
    pdl: bool

    @property
    def use_pdl(self) -> bool:
        return self.pdl

    @property
    def smem_bytes(self) -> int:
        return self.smem.end

    @property
    def key_bytes(self) -> int:
        return self.dim * BITS[self.key_kind] // 8

    def head_tiles(self, heads: int) -> int:
        return -(-heads // (2 * self.row_lanes))

    def group_rows(self, heads: int) -> int:
        """As many as fit in shared memory, and in a warp's lanes."""
        passes = (self.smem.weights - self.smem.query) // (self.head_tiles(heads) * 8 * self.dim * 2)
        return min(passes * 4 // self.row_lanes, 32)


def _hopper(query_kind: str, key_kind: str, heads: int, rows: int, warpgroups: int, own_rows: bool) -> HopperConfig:
    """A stage must always come to the same warpgroup, or a wait could mistake its lap. So turns need a multiple of their number."""
    narrow = key_kind == "e4m3"
    stages = 6 if own_rows and narrow else 5 if own_rows else 12 if narrow else 9
    # 64 KiB on their way saturate the memory; more only delay the first tile, by up to 0.6 µs.
    return HopperConfig(query_kind, key_kind, heads, rows, warpgroups, own_rows, stages, stages if own_rows else 8 if narrow else 4)


@lru_cache(maxsize=256)
def hopper_variants(query_kind: str, key_kind: str, heads: int, dim: int, limits: Limits) -> tuple[HopperConfig, ...]:
    """In the order of their rows per group."""
    if not (limits.wgmma and dim == HopperConfig.dim and 8 < heads <= 64):
        return ()
    padded = 1 << (heads - 1).bit_length()
    most = min(2 * PASS_COLUMNS // padded, 8)
    in_turn = [(rows, 3, False) for rows in (1, 2, 4, 8) if rows <= most]
    own_rows = [(most, 2, True), (most, 3, True)]
    configs = (_hopper(query_kind, key_kind, padded, *shape) for shape in in_turn + own_rows)
    return tuple(config for config in configs if config.smem_bytes <= limits.block_smem_bytes)


def portable_variants(query_kind: str, key_kind: str, heads: int, dim: int, limits: Limits) -> tuple[PortableConfig, ...]:
    """In the order of their loads, widest first."""
    row_lanes = 4 if heads > 4 else 2 if heads > 2 else 1
    return tuple(PortableConfig(query_kind, key_kind, dim, row_lanes, access, limits.fp8, limits.clusters) for access in (16, 4, 1))


def schedule(span_rows: int, group_rows: int, groups: range, blocks: int, query_cost: int) -> Schedule:
    lane_bits = (group_rows - 1).bit_length()
    chunks = -(-(len(groups) << lane_bits) // 32)
    return Schedule(
        span_rows=span_rows,
        span_groups=Divisor.of(-(-span_rows // group_rows)),
        group_rows=group_rows,
        lane_bits=lane_bits,
        first_group=groups.start,
        end_group=groups.stop,
        chunks=chunks,
        chunks_per_entry=-(-chunks // TALLY_ENTRIES),
        blocks=Divisor.of(blocks),
        query_cost=query_cost,
    )
