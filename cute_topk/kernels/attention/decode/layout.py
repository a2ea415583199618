"""One decode kernel's configuration, and the shared memory that follows from it. Imports no compiler."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import ClassVar, NamedTuple

from ...formats import Storage
from ..arguments import Shape
from ..plans import AttentionConfig
from .row import Row, Span, describe_row
from .tuning import Schedule

TILE = 64  # rows: the M of one wgmma, or of one mma.sync in each of four warps
WARPGROUP, VALUE_WARPS = 128, 8
SLOTS = 2  # tiles whose weights exist at once: one being written, one being used
QUERY_REGISTERS = 80  # with more, mma.sync is no faster and ptxas is apt to spill
GRID_Y_BITS = 15  # grid_y must stay below 65536


class Offsets(NamedTuple):
    """The parts of shared memory, in order. The tables with an entry per head hold float32."""

    weights: int  # [slot][8 rows][head][8], once for each type among the values
    ratios: int  # [slot][scale group][row] in f16: a group's scale over its row's power of two
    rows: int  # [stage][row]
    query: int  # [8 channels][head][8]; once the scorers are done with it, the merge's inbox, statistics and shares
    key_scales: int  # [channel]
    units: int  # [head]: what turns a dot product into a base-2 logit
    tops: int  # [head]: the logit whose weight is 1
    shifts: int  # [head]: in exact mode, what is added to the top for that
    sinks: int  # [head]
    by_warp: int  # [head][scoring warp], for reductions
    factors: int  # [slot][head]: what the sums so far must be multiplied by
    masks: int  # [stage][warp]: which of 16 rows are present
    rescale: int  # [slot]: whether there are such factors
    exact: int  # whether the scorers have gone over to exact mode
    landed: int  # the barriers: [stage] gatherers to everyone
    weighed: int  # [slot] scorers to value warps
    merged: int  # [2] from the cluster: statistics, and partial results
    query_landed: int
    inboxes_free: int  # every block's scorers to the whole cluster
    stage_free: int  # [stage] value warps to gatherers
    slot_free: int  # [slot] value warps to scorers
    end: int


@dataclass(frozen=True)
class DecodeConfig(AttentionConfig):
    program: ClassVar[str] = "cute_topk.kernels.attention.decode.kernel:decode_attention"

    kind: str  # of the query and the output: f16 | bf16
    storage: Storage  # its kv_heads is always 1: the kernel is told the number at run time
    dim: int
    value_dim: int
    sources: int
    heads: int  # per block: 8, 16, 32 or 64
    stages: int
    schedule: Schedule
    cluster: int | None = None  # `largest_cluster`, if the kernel is compiled for that size alone; else each launch chooses

    @property
    def threads(self) -> int:
        return 4 * WARPGROUP

    @property
    def smem_bytes(self) -> int:
        return self.offsets.end

    @property
    def clustered(self) -> bool:
        return True

    @property
    def use_pdl(self) -> bool:
        return True

    def blocks_per_token(self, shape: Shape) -> int:
        """Not counting the cluster."""
        kv_heads = shape.sources[0].kv_heads
        return kv_heads * -(-shape.heads // kv_heads // self.heads)

    def grid(self, shape: Shape, tokens: int, cluster: int) -> tuple[int, int]:
        """Tokens lie along y, so blocks that read the same rows run together. If they are too many, their low bits go to x."""
        folded_bits = ((tokens - 1) >> GRID_Y_BITS).bit_length()
        return cluster * self.blocks_per_token(shape) << folded_bits, ((tokens - 1) >> folded_bits) + 1

    @cached_property
    def row(self) -> Row:
        return describe_row(self.storage, self.dim, self.value_dim)

    @property
    def octets(self) -> int:
        """Groups of 8 heads: the N of one mma.sync."""
        return self.heads // 8

    @property
    def has_few_heads(self) -> bool:
        """Whether the value warps have registers to spare."""
        return not self.schedule.value_batch

    @property
    def holds_query(self) -> bool:
        """Whether the scorers keep the query in registers and use mma.sync, which is quicker than wgmma to a tile's last product."""
        return self.has_few_heads and self.query_channels * self.heads // 64 <= QUERY_REGISTERS

    def needs_remainder(self, span: Span) -> bool:
        """Whether a float16 query would be rounded, to bfloat16 or by channel scales. What is lost then meets these keys as well."""
        return self.kind == "f16" and (span.kind == "bf16" or self.row.has_channel_scales)

    @property
    def query_channels(self) -> int:
        """Remainders follow the query itself."""
        return self.dim + sum(len(span.channels) for span in self.row.keys if self.needs_remainder(span))

    @property
    def query_pitch(self) -> int:
        """Bytes between groups of 8 channels. The padding keeps the stores of one head's channels in different banks."""
        return self.heads * 16 + 16

    @property
    def weight_bytes(self) -> int:
        """Of one tile, in one type."""
        return TILE * self.heads * 2

    @property
    def largest_cluster(self) -> int:
        """Many heads per block are for many tokens, which leave no SMs for large clusters."""
        return min(16, 512 // self.heads)

    @property
    def parcel_octets(self) -> int:
        """A partial result travels in parcels of 16 channels and this many octets of heads: up to 16 bytes from each lane of a warp."""
        return min(self.octets, 2)

    @property
    def parcel_bytes(self) -> int:
        return self.parcel_octets * 8 * 16 * 2

    @property
    def parcels(self) -> int:
        return self.value_dim // 16 * self.octets // self.parcel_octets

    @property
    def inbox_bytes(self) -> int:
        """Every block of a cluster sends the same number of parcels to each, rounded up."""
        return (self.parcels + self.largest_cluster - 1) * self.parcel_bytes

    @property
    def statistics_bytes(self) -> int:
        """Each block's top and total for every head, and a pair of padding against bank conflicts."""
        return self.largest_cluster * (self.heads + 1) * 8

    @cached_property
    def offsets(self) -> Offsets:
        row, per_head = self.row, self.heads * 4
        sizes = {
            "weights": SLOTS * len(row.values) * self.weight_bytes,
            "ratios": SLOTS * row.scale_count * TILE * 2,
            "rows": self.stages * TILE * row.stride,
            "query": max(
                self.query_channels // 8 * self.query_pitch, self.inbox_bytes + self.statistics_bytes + self.largest_cluster * per_head
            ),
            "key_scales": self.dim * 4 * row.has_channel_scales,
            "units": per_head,
            "tops": per_head,
            "shifts": per_head,
            "sinks": per_head,
            "by_warp": 4 * per_head,
            "factors": SLOTS * per_head,
            "masks": self.stages * 16,
            "rescale": SLOTS * 4,
            "exact": 8,
            "landed": self.stages * 8,
            "weighed": SLOTS * 8,
            "merged": 2 * 8,
            "query_landed": 8,
            "inboxes_free": 8,
            "stage_free": self.stages * 8,
            "slot_free": SLOTS * 8,
        }
        return Offsets(**dict(zip([*sizes, "end"], accumulate(sizes.values(), initial=0), strict=True)))
