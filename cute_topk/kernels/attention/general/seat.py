"""Which token, heads and channels a lane of the general kernel works on."""

from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ...contract import Scales
from ...formats import KINDS
from ...primitives.arithmetic import divide, to_u64, where
from ...primitives.cluster import cluster_id, cluster_rank, cluster_size
from ...primitives.memory import load_if, smem_base
from ...primitives.threads import lane, shfl, warp
from ..arguments import Arguments
from .config import HEADS, STEP, GeneralConfig
from .load import Channels


class Seat(NamedTuple):
    kind: str
    shared: Int32
    token: Int32
    first_head: Int32  # the block's
    heads: list[Int32]  # the lane's two, eight apart
    live: list[Boolean]  # whether they belong to the block's group
    team: Int32  # in the block
    blocks: Any  # in the cluster
    turn: Int32  # the team's number in the cluster
    member: Int32  # the warp's number in its team


def find_seat(config: GeneralConfig, arguments: Arguments) -> Seat:
    (block, group, _), (grid, groups, _) = cute.arch.block_idx(), cute.arch.grid_dim()
    cluster, blocks, rank = (cluster_id(), cluster_size(), cluster_rank()) if config.clustered else (block, 1, 0)
    group_heads, parts = divide(arguments.heads, groups), divide(grid, arguments.tokens * blocks)
    token = divide(cluster, parts)
    skipped = (cluster - token * parts) * HEADS
    within = [skipped + (lane() >> 2) + 8 * half for half in (0, 1)]
    number = shfl(warp(), 0)  # tells the compiler that the lanes agree
    return Seat(
        kind=KINDS[config.dtype],
        shared=smem_base(),
        token=token,
        first_head=group * group_heads + skipped,
        heads=[group * group_heads + head for head in within],
        live=[head < group_heads for head in within],
        team=divide(number, config.team_warps),
        blocks=blocks,
        turn=rank * config.teams + divide(number, config.team_warps),
        member=number & (config.team_warps - 1),
    )


def channels_of(config: GeneralConfig, seat: Seat, step: int) -> Channels:
    """The lane's channels in its warp's step."""
    among = range(step * config.team_warps * STEP, (step + 1) * config.team_warps * STEP)
    return Channels(among.start + seat.member * STEP + (lane() & 3) * 8, among)


def channel_scales(scales: Scales, kv_head: Int32, first: Int32, width: Int32) -> list[Float32]:
    """Of eight channels; zeros beyond the width."""
    address, inside = scales.address + to_u64(kv_head) * Int64(scales.head_stride), first < width
    places = [address + to_u64((first + i) * scales.channel_stride) for i in range(8)]
    return [load_if(inside & (scales.address != 0), place, where(inside, 1.0, 0.0), Float32) for place in places]
