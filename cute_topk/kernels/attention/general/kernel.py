"""Attention on mma.sync for any shape and format, with heads on M.

Cache rows go from global memory straight into the tensor cores' fragments: a lane loads eight neighbouring channels of a row, and
the query is loaded in the same order. Each team of warps runs its own softmax over its share of the tiles, and the teams are
merged at the end.
"""

import functools
import itertools
import math
import operator
from typing import Any, NamedTuple

from cutlass import Float32, Int32, const_expr, cute

from ...common.lse import LOWEST
from ...common.paging import Place, head_address
from ...contract import PagedTensor
from ...formats import Storage
from ...primitives.arithmetic import exp2, fmax, mul_rn, rcp, to_u64, where
from ...primitives.convert import pack, unpack
from ...primitives.memory import load_words, load_words_if, store
from ...primitives.mma import mma_sync, movmatrix
from ...primitives.threads import ballot, bar_sync, lane, pdl_trigger, pdl_wait, shfl
from ..arguments import Arguments, Source
from ..positions import Entries, count_tiles, find_entries, is_present, load_index, load_place
from ..softmax import Logits, cap, describe_logits, reduce_quad
from .config import SCORE_BYTES, TILE, GeneralConfig
from .load import Piece, Row, decode, fetch
from .results import Running, deposit, merge_teams
from .seat import Seat, channel_scales, channels_of, find_seat

Words = list[list[list[Int32]]]  # a tile as it was fetched: [step][half of the rows][word]


class Reader(NamedTuple):
    """What stays the same while a warp works through one source."""

    config: GeneralConfig
    arguments: Arguments
    seat: Seat
    storage: Storage
    source: Source
    entries: Entries
    kv_head: Int32


class Query(NamedTuple):
    """The warp's channels of its heads, with the keys' channel scales folded in."""

    terms: list[Words]  # each [step][half of the heads][pair]; with scales, the second is what rounding took from the first
    factor: Float32 | None  # the largest of those scales, which is left out to keep the rest in range


class Lookahead(NamedTuple):
    """The loads that are under way when a tile's turn comes. Lane l follows the entry l % 16 of each tile."""

    keys: Words
    values: Words  # empty if they are the keys
    present: Int32  # a bit for each row
    next_place: Place
    later_index: Int32


def attend_general(config: GeneralConfig, arguments: Arguments) -> None:
    seat = find_seat(config, arguments)
    if config.use_pdl:
        pdl_wait()
        pdl_trigger()
    tops, totals = [Float32(LOWEST)] * 2, [Float32(0)] * 2
    for number, (storage, source) in enumerate(zip(config.sources, (arguments.first, arguments.second), strict=False)):
        kv_head = seat.first_head // (arguments.heads // source.kv_heads)
        reader = Reader(config, arguments, seat, storage, source, find_entries(source, seat.token), kv_head)
        running = attend_source(reader, Running(tops, totals, [[Float32(0)] * 4 for _ in range(4 * config.value_steps)]))
        scales = source.value_scale if storage.has_channel_scales else None
        deposit(config, arguments, seat, running, scales, kv_head, earlier_tops=tops if number else None)
        tops, totals = running.tops, running.totals
    merge_teams(config, arguments, seat, tops, totals)


@cute.jit
def attend_source(reader: Reader, running: Running) -> Running:
    """Fold the team's tiles of one source into the running softmax."""
    teams, first = count_teams(reader), reader.seat.turn
    query, logits = load_query(reader), describe_logits(reader.arguments)
    ahead = start_loads(reader, first)
    side = Int32(0)
    for tile in range(first, count_tiles(reader.entries, TILE), teams):
        running, ahead = attend_tile(reader, query, logits, running, ahead, tile, side)
        side = side ^ 1
    if const_expr(reader.config.team_warps > 1):
        sync_team(reader)  # the next source starts again with the first set of partial scores
    return running


def attend_tile(
    reader: Reader, query: Query, logits: Logits, running: Running, ahead: Lookahead, tile: Int32, side: Int32
) -> tuple[Running, Lookahead]:
    """Registers are refilled with the team's next tile as soon as they have been used."""
    teams, separate = count_teams(reader), reader.storage.separate_values
    keys = decode_tile(reader, ahead.keys)
    dots = score(reader, query, keys)
    next_keys, next_present = fetch_keys(reader, ahead.next_place), ballot(is_present(reader.entries, ahead.next_place))
    later_place = load_place(reader.entries, entry_of(tile + 2 * teams), ahead.later_index)
    last_index = load_index(reader.entries, entry_of(tile + 3 * teams))

    dots = add_up_team(reader, dots, side)
    running, weights = weigh(reader.seat.kind, running, to_logits(logits, dots), ahead.present)
    running = accumulate(reader, running, weights, decode_tile(reader, ahead.values) if separate else keys)
    return running, Lookahead(next_keys, fetch_values(reader, ahead.next_place), next_present, later_place, last_index)


# Loading


def count_teams(reader: Reader) -> Any:
    return reader.config.teams * reader.seat.blocks


def entry_of(tile: Int32) -> Int32:
    return tile * TILE + (lane() & (TILE - 1))


def start_loads(reader: Reader, tile: Int32) -> Lookahead:
    numbers = [entry_of(tile + i * count_teams(reader)) for i in range(3)]
    indices = [load_index(reader.entries, number) for number in numbers]
    place, next_place = (load_place(reader.entries, numbers[i], indices[i]) for i in range(2))
    present = ballot(is_present(reader.entries, place))
    return Lookahead(fetch_keys(reader, place), fetch_values(reader, place), present, next_place, indices[2])


def load_query(reader: Reader) -> Query:
    """Channels and heads that do not exist are zeros."""
    config, arguments, seat = reader.config, reader.arguments, reader.seat
    steps = [channels_of(config, seat, step).first for step in range(config.key_steps)]
    heads = [(head_address(arguments.query, seat.token, seat.heads[half]), seat.live[half]) for half in (0, 1)]
    pairs = [[load_words_if(live & (first < arguments.dim), head + to_u64(first * 2), 4) for head, live in heads] for first in steps]
    if not reader.storage.has_channel_scales:
        return Query([pairs], None)
    scales = [channel_scales(reader.source.key_scale, reader.kv_head, first, arguments.dim) for first in steps]
    largest = reduce_quad(functools.reduce(fmax, [fmax(x, -x) for step in scales for x in step], Float32(1e-30)), fmax)
    inverse = rcp(largest)

    def scaled(pair: Int32, factors: list[Float32], term: int) -> Int32:
        values = [x * (factor * inverse) for x, factor in zip(unpack(seat.kind, pair), factors, strict=True)]
        rounded = pack(seat.kind, *values)
        return pack(seat.kind, *map(operator.sub, values, unpack(seat.kind, rounded))) if term else rounded

    both = list(zip(pairs, scales, strict=True))
    terms = [[[[scaled(half[j], own[2 * j :][:2], term) for j in range(4)] for half in step] for step, own in both] for term in (0, 1)]
    return Query(terms, largest)


def fetch_keys(reader: Reader, place: Place) -> Words:
    return fetch_tile(reader, place, reader.source.keys, reader.config.key_steps, reader.arguments.dim)


def fetch_values(reader: Reader, place: Place) -> Words:
    if not reader.storage.separate_values:
        return []
    return fetch_tile(reader, place, reader.source.values, reader.config.value_steps, reader.arguments.value_dim)


def fetch_tile(reader: Reader, place: Place, tensor: PagedTensor, steps: int, width: Int32) -> Words:
    """Lane l loads from the rows l / 4 and l / 4 + 8."""
    places = [Place(*(shfl(part, (lane() >> 2) + 8 * half) for part in place)) for half in (0, 1)]

    def of_row(place: Place, step: int) -> list[Int32]:
        channels = channels_of(reader.config, reader.seat, step)
        present = is_present(reader.entries, place) & (channels.first < width)
        return fetch(reader.storage, Row(tensor, reader.source.page_size, reader.kv_head, place, present), channels)

    return [[of_row(place, step) for place in places] for step in range(steps)]


def decode_tile(reader: Reader, tile: Words) -> list[list[Piece]]:
    steps = [channels_of(reader.config, reader.seat, step) for step in range(len(tile))]
    return [
        [decode(reader.storage, reader.seat.kind, words, channels) for words in halves]
        for halves, channels in zip(tile, steps, strict=True)
    ]


# Scores. A lane's value 4 h + 2 m + i belongs to the head l / 4 + 8 m and the row 8 h + 2 (l % 4) + i.


def score(reader: Reader, query: Query, keys: list[list[Piece]]) -> list[Float32]:
    """Dot products over the warp's own channels."""
    zeros = [Float32(0)] * 4
    dots = [zeros, zeros]
    for step, pieces in enumerate(keys):
        for half, piece in enumerate(pieces):
            sums = dots[half] if piece.factor is None else zeros
            for (upper, lower), j in itertools.product((term[step] for term in query.terms), (0, 2)):
                sums = mma_sync(reader.seat.kind, sums, [upper[j], lower[j], upper[j + 1], lower[j + 1]], piece.pairs[j : j + 2])
            if piece.factor is not None:
                factors = [shfl(piece.factor, (lane() & 3) * 8 + 4 * i) for i in (0, 1)]
                sums = [old + new * factors[i % 2] for i, (old, new) in enumerate(zip(dots[half], sums, strict=True))]
            dots[half] = sums
    return [dot if query.factor is None else dot * query.factor for dot in dots[0] + dots[1]]


def sync_team(reader: Reader) -> None:
    bar_sync(1 + reader.seat.team, 32 * reader.config.team_warps)


def add_up_team(reader: Reader, dots: list[Float32], side: Int32) -> list[Float32]:
    """Every warp of the team adds the same parts in the same order, so they agree on the softmax to the bit."""
    config, seat = reader.config, reader.seat
    if config.team_warps == 1:
        return dots
    parts = seat.shared + (seat.team * 2 + side) * (config.team_warps * SCORE_BYTES) + lane() * 16
    for half in (0, 1):
        store(parts + seat.member * SCORE_BYTES + half * 512, *dots[4 * half : 4 * half + 4])
    sync_team(reader)
    halves = [
        [load_words(parts + (member * SCORE_BYTES + half * 512), 4, Float32) for member in range(config.team_warps)] for half in (0, 1)
    ]
    return [functools.reduce(operator.add, column) for half in halves for column in zip(*half, strict=True)]


@cute.jit
def to_logits(logits: Logits, dots: list[Float32]) -> list[Float32]:
    if logits.capped:
        dots = cap(logits, dots)
    return [mul_rn(dot, logits.outer) for dot in dots]


def weigh(kind: str, running: Running, logits: list[Float32], present: Int32) -> tuple[Running, list[Int32]]:
    """Move the softmax on to the tile's maxima. Gives the tile's weights as the A operand of mma.sync."""
    present = present >> 2 * (lane() & 3)
    logits = [where(present & 1 << (i // 4 * 8 + i % 2) != 0, logit, -math.inf) for i, logit in enumerate(logits)]
    heads = [logits[2 * m : 2 * m + 2] + logits[2 * m + 4 : 2 * m + 6] for m in (0, 1)]
    tops = [reduce_quad(functools.reduce(fmax, heads[m], running.tops[m]), fmax) for m in (0, 1)]
    decays = [exp2(running.tops[m] - tops[m]) for m in (0, 1)]
    weights = [[exp2(logit - tops[m]) for logit in heads[m]] for m in (0, 1)]
    totals = [functools.reduce(operator.add, weights[m], running.totals[m] * decays[m]) for m in (0, 1)]
    sums = [[value * decays[i // 2] for i, value in enumerate(fragment)] for fragment in running.sums]
    return Running(tops, totals, sums), [pack(kind, *weights[m][2 * half : 2 * half + 2]) for half in (0, 1) for m in (0, 1)]


def accumulate(reader: Reader, running: Running, weights: list[Int32], values: list[list[Piece]]) -> Running:
    """A transpose turns a lane's pair of channels into a pair of rows, and the product gives the lane the same channels back."""
    kind, sums = reader.seat.kind, list(running.sums)

    def pair_of_rows(piece: Piece, j: int) -> Int32:
        pair = piece.pairs[j]
        return movmatrix(pair if piece.factor is None else pack(kind, *(x * piece.factor for x in unpack(kind, pair))))

    for step, pieces in enumerate(values[: reader.config.value_steps]):
        for j in range(4):
            sums[4 * step + j] = mma_sync(kind, sums[4 * step + j], weights, [pair_of_rows(piece, j) for piece in pieces])
    return running._replace(sums=sums)
