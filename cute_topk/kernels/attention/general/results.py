"""From each team's running softmax to the output, through shared memory."""

import functools
import operator
from collections.abc import Iterable
from typing import NamedTuple

from cutlass import Float32, Int32, const_expr, cute, range_constexpr

from ...common.lse import LOWEST, load_sink
from ...common.paging import head_address
from ...contract import Scales
from ...primitives.arithmetic import exp2, fmax, to_u64, where
from ...primitives.cluster import cluster_arrive, cluster_wait, ld_dsmem, mapa
from ...primitives.convert import pack
from ...primitives.memory import load_words, store
from ...primitives.threads import lane, sync_block
from ..arguments import Arguments
from ..softmax import head_normaliser, reduce_quad, store_lse
from .config import HEADS, STEP, STEP_BYTES, GeneralConfig
from .seat import Seat, channel_scales, channels_of


class Running(NamedTuple):
    """A lane's share of a team's softmax, for its two heads."""

    tops: list[Float32]
    totals: list[Float32]  # over the lane's own rows
    sums: list[list[Float32]]  # [4 * step + pair][2 * head + channel of the pair]


def _slots(config: GeneralConfig, seat: Seat, team: Int32 | int, step: Int32 | int, half: Int32 | int) -> list[Int32]:
    """Where a team keeps the lane's eight channels of one step and head, four to a slot."""
    own = seat.shared + config.results_at + ((team * config.team_warps + seat.member) * config.value_steps + step) * STEP_BYTES
    return [own + (half * 64 + i * 32 + lane()) * 16 for i in (0, 1)]


def deposit(
    config: GeneralConfig,
    arguments: Arguments,
    seat: Seat,
    running: Running,
    scales: Scales | None,
    kv_head: Int32,
    earlier_tops: list[Float32] | None,
) -> None:
    """Put a source's sums into shared memory, times its value scales. An earlier source's sums there are decayed and added."""
    for step in range(config.value_steps):
        factors = scales and channel_scales(scales, kv_head, channels_of(config, seat, step).first, arguments.value_dim)
        for half in (0, 1):
            sums = [running.sums[4 * step + i // 2][2 * half + i % 2] for i in range(8)]
            if factors:
                sums = [value * factor for value, factor in zip(sums, factors, strict=True)]
            slots = _slots(config, seat, seat.team, step, half)
            if earlier_tops:
                decay = exp2(earlier_tops[half] - running.tops[half])
                earlier = [value for slot in slots for value in load_words(slot, 4, Float32)]
                sums = [value + old * decay for value, old in zip(sums, earlier, strict=True)]
            for i, slot in enumerate(slots):
                store(slot, *sums[4 * i : 4 * i + 4])


class Merged(NamedTuple):
    """Eight channels of one head, over some of the teams."""

    top: Float32
    total: Float32
    sums: list[Float32]


def _statistics(config: GeneralConfig, seat: Seat, team: Int32 | int, half: Int32 | int) -> Int32:
    """Where a team keeps the top and the total of one of the lane's heads."""
    return seat.shared + config.statistics_at + (team * HEADS + 8 * half + (lane() >> 2)) * 8


def _sync_teams(config: GeneralConfig) -> None:
    if config.clustered:
        cluster_arrive("release")
        cluster_wait()
    else:
        sync_block()


@cute.jit
def merge_teams(config: GeneralConfig, arguments: Arguments, seat: Seat, tops: list[Float32], totals: list[Float32]) -> None:
    """Weigh the teams' deposits against each other and write the result. The teams take the steps and halves of the heads in turn."""
    for half in range_constexpr(2):
        total = reduce_quad(totals[half], operator.add)
        store(_statistics(config, seat, seat.team, half), tops[half], total, when=(seat.member == 0) & (lane() & 3 == 0))
    _sync_teams(config)
    for piece in range(seat.turn, 2 * config.value_steps, config.teams * seat.blocks):
        merged = Merged(Float32(LOWEST), Float32(0), [Float32(0)] * 8)
        for block in range(seat.blocks):
            merged = _add_block(config, seat, merged, block, piece >> 1, piece & 1)
        _write(config, arguments, seat, merged, piece >> 1, piece & 1)
    if const_expr(config.clustered):
        _sync_teams(config)  # a block's shared memory ends with it


def _add_block(config: GeneralConfig, seat: Seat, merged: Merged, block: Int32, step: Int32, half: Int32) -> Merged:
    def read(address: Int32, count: int) -> list[Float32]:
        if config.clustered:
            return ld_dsmem(True, mapa(address, block), [Float32(0)] * count)
        return load_words(address, count, Float32)

    def deposited(team: int) -> Merged:
        top, total = read(_statistics(config, seat, team, half), 2)
        return Merged(top, total, [value for slot in _slots(config, seat, team, step, half) for value in read(slot, 4)])

    parts = [merged, *map(deposited, range(config.teams))]
    top = functools.reduce(fmax, [part.top for part in parts])
    decays = [exp2(part.top - top) for part in parts]

    def weighted(values: Iterable[Float32]) -> Float32:
        return functools.reduce(operator.add, map(operator.mul, values, decays))

    return Merged(top, weighted(part.total for part in parts), [weighted(part.sums[i] for part in parts) for i in range(8)])


def _write(config: GeneralConfig, arguments: Arguments, seat: Seat, merged: Merged, step: Int32, half: Int32) -> None:
    head, live = seat.heads[0] + 8 * half, where(half == 0, *seat.live)
    channel = channels_of(config, seat, 0).first + step * (config.team_warps * STEP)
    store_lse(arguments, seat.token, head, merged.top, merged.total, live & (channel == 0))
    factor = head_normaliser(merged.top, merged.total, load_sink(arguments.sink, head, live))
    pairs = [pack(seat.kind, merged.sums[i] * factor, merged.sums[i + 1] * factor) for i in range(0, 8, 2)]
    store(head_address(arguments.out, seat.token, head) + to_u64(channel * 2), *pairs, when=live & (channel < arguments.value_dim))
