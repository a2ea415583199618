"""From each team's running softmax to the block's output, through shared memory."""

import functools
import operator
from typing import NamedTuple

from cutlass import Float32, Int32

from ...primitives.arithmetic import exp2, fmax, widen
from ...primitives.asm import as_float
from ...primitives.memory import load_words, load_words_if, store
from ...primitives.mma import pack
from ...primitives.threads import lane, sync_block
from ..arguments import Arguments, Scales
from ..softmax import across_quad, load_sink, normaliser, store_lse
from .config import HEADS, STEP, STEP_BYTES, GeneralConfig
from .seat import Seat, channel_scales, channels_of, head_address


class Running(NamedTuple):
    """A lane's share of a team's softmax, for its two heads."""

    tops: list[Float32]
    totals: list[Float32]  # over the lane's own rows
    sums: list[list[Float32]]  # [4 * step + pair][2 * head + channel of the pair]


def _slots(config: GeneralConfig, seat: Seat, team: Int32 | int, step: Int32 | int, half: int) -> list[Int32]:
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


def merge_teams(config: GeneralConfig, arguments: Arguments, seat: Seat, tops: list[Float32], totals: list[Float32]) -> None:
    """Weigh the teams' deposits against each other and write the result. The teams take the steps in turn."""
    statistics = seat.shared + config.statistics_at + (lane() >> 2) * 8
    for half in (0, 1):
        total, writes = across_quad(totals[half], operator.add), (seat.member == 0) & (lane() & 3 == 0)
        store(statistics + (seat.team * HEADS + 8 * half) * 8, tops[half], total, when=writes)
    sinks = [load_sink(arguments, seat.heads[half], seat.live[half]) for half in (0, 1)]
    sync_block()
    for half in (0, 1):
        teams = [load_words(statistics + (team * HEADS + 8 * half) * 8, 2, Float32) for team in range(config.teams)]
        top = functools.reduce(fmax, [own_top for own_top, _ in teams])
        decays = [exp2(own_top - top) for own_top, _ in teams]
        total = functools.reduce(operator.add, [own_total * decay for (_, own_total), decay in zip(teams, decays, strict=True)])
        reports = seat.live[half] & (seat.team == 0) & (seat.member == 0) & (lane() & 3 == 0)
        store_lse(arguments, seat.token, seat.heads[half], top, total, reports)
        factor = normaliser(top, total, sinks[half])
        for first_step in range(0, config.value_steps, config.teams):
            _write_step(config, arguments, seat, first_step + seat.team, half, [decay * factor for decay in decays])


def _write_step(config: GeneralConfig, arguments: Arguments, seat: Seat, step: Int32, half: int, weights: list[Float32]) -> None:
    channel = channels_of(config, seat, 0).first + step * (config.team_warps * STEP)
    wanted = seat.live[half] & (channel < arguments.value_dim)
    merged = [Float32(0)] * 8
    for team, weight in enumerate(weights):
        sums = [as_float(word) for slot in _slots(config, seat, team, step, half) for word in load_words_if(wanted, slot, 4)]
        merged = [old + value * weight for old, value in zip(merged, sums, strict=True)]
    pairs = [pack(seat.kind, *merged[i : i + 2]) for i in range(0, 8, 2)]
    store(head_address(arguments.out, seat, half) + widen(channel * 2), *pairs, when=wanted)
