"""The indexer's scores on mma.sync, for any heads, channels, page size, alignment and GPU.

    dots [16 keys, 8 (row, head) pairs] = keys [16, dim] @ query^T

All warps walk the block's runs (`schedule.py`) and put each run's query in shared memory. Each warp then takes every twelfth *strip* of
16 or 32 keys, straight from global memory into its registers and one strip ahead, and meets all the run's rows with it.

In the result, lane 4 g + t holds keys g and g + 8, and columns 2 t and 2 t + 1. `row_lanes` lanes of a quad share a row, so a *pass*
over the heads serves 4 / row_lanes rows.
"""

from functools import partial
from operator import add
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, cute

from ..common.paging import Place, head_address, key_address, key_scale_address
from ..common.vectors import CHANNELS, group_amax, load_vector, scale_by_power_of_two
from ..primitives.arithmetic import divide, fast_divmod, fma, in_range, minimum, to_u64, where
from ..primitives.asm import as_float
from ..primitives.convert import narrow_to_e4m3, unpack, widen_e4m3
from ..primitives.memory import LINE_BYTES, load_unaligned, load_words, prefetch, smem_base, store
from ..primitives.mma import mma_sync
from ..primitives.threads import lane, pdl_trigger, pdl_wait, reduce_lanes, shfl, sync_block, thread, warp
from .arguments import TILE, PortableArguments
from .config import PortableConfig
from .operands import finish_score, first_column, load_page, load_weight, prefetch_lens_and_table, prefetch_weight, relu
from .schedule import Run, for_each_run, tally

FRAGMENT_BYTES = 32 * 16  # 32 channels of 8 columns, 16 bytes for each lane


class _Strip(NamedTuple):
    """The loads of a strip, for each of the lane's keys."""

    words: list[list[Int32]]
    scales: list[Int32]
    present: list[Boolean]


def _strip_keys(config: PortableConfig) -> int:
    """Twice the keys halve the reads of the query, where the registers allow it."""
    return 32 if config.key_bytes <= 128 else 16


def _lane_bytes(config: PortableConfig) -> int:
    """A quad loads neighbouring pieces of a key, each of this size. The query's channels are put in the same order."""
    return min(16, config.key_bytes // 4)


def score_portable(config: PortableConfig, arguments: PortableArguments) -> None:
    smem = config.smem.at(smem_base())
    prefetch_lens_and_table(arguments.problem, arguments.table_lines, thread())
    if config.use_pdl:
        pdl_wait()
        pdl_trigger()
    tally(arguments.problem, arguments.schedule, smem.tally, config.threads // 32)
    sync_block()
    for_each_run(arguments.problem, arguments.schedule, smem.tally, partial(_score_run, config, arguments, smem), Int32(0))


@cute.jit
def _score_run(config: PortableConfig, arguments: PortableArguments, smem: Any, state: Int32, run: Run) -> Int32:
    """Pages are looked up three strips ahead. Keys are prefetched to L2 two ahead, and loaded one."""
    step = config.threads // 32 * _strip_keys(config)
    first, keys = warp() * _strip_keys(config), run.tiles * TILE
    _prefetch_query(arguments, run)
    place, next_place, later_place = _first_places(arguments, run, first, step)
    strip = _load_strip(config, arguments, place)
    _prefetch_strip(config, arguments, next_place)
    passes = divide(run.rows * config.row_lanes + 3, 4)
    for number in cutlass.range(thread(), passes * arguments.head_tiles.value * config.dim, config.threads, unroll=1):
        _load_query_vector(config, arguments, smem, run, number)
    sync_block()

    for key in cutlass.range(first, keys, step, unroll=1):
        current = strip._replace(words=_as_pairs(config, strip.words))
        strip = _load_strip(config, arguments, next_place)
        _prefetch_strip(config, arguments, later_place)
        next_place, later_place = later_place, _load_place(arguments, run, key + 3 * step)
        for number in cutlass.range(passes, unroll=1):
            totals = _sum_heads(config, arguments, smem, current.words, number)
            _store_scores(config, arguments, run, current, totals, number, run.first_tile * TILE + key)
    sync_block()  # the next query takes this one's place
    return state


# The keys


def _load_place(arguments: PortableArguments, run: Run, first: Int32) -> Place:
    """Where the lane's key of a strip lies. `first` counts from the run's first tile."""
    page, row = fast_divmod(run.first_tile * TILE + first + lane(), arguments.page_size)
    return Place(load_page(arguments.problem, run.table, run.table_width, where(in_range(first, run.tiles * TILE), page, -1)), row)


def _first_places(arguments: PortableArguments, run: Run, first: Int32, step: int) -> list[Place]:
    return [_load_place(arguments, run, first + number * step) for number in range(3)]


def _prefetch_strip(config: PortableConfig, arguments: PortableArguments, place: Place) -> None:
    keys = arguments.problem.keys
    present = in_range(place.page, keys.pages) & (lane() < _strip_keys(config))
    for byte in range(0, config.key_bytes, LINE_BYTES):
        prefetch(key_address(keys, place) + byte, when=present)
    prefetch(key_scale_address(keys, place), when=present & (keys.scales != 0) & (lane() & 15 == 0))


def _load_strip(config: PortableConfig, arguments: PortableArguments, places: Place) -> _Strip:
    keys, size, strip = arguments.problem.keys, _lane_bytes(config), _Strip([], [], [])
    for skip in range(0, _strip_keys(config), 8):
        place = Place(*(shfl(part, (lane() >> 2) + skip) for part in places))
        present, source = in_range(place.page, keys.pages), key_address(keys, place) + to_u64((lane() & 3) * size)
        pieces = [load_unaligned(present, source + byte, size // 4, config.access) for byte in range(0, config.key_bytes, 4 * size)]
        strip.words.append([word for piece in pieces for word in piece])
        strip.scales.extend(load_unaligned(present & (keys.scales != 0), key_scale_address(keys, place), 1, config.access))
        strip.present.append(present)
    return strip


def _as_pairs(config: PortableConfig, words: list[list[Int32]]) -> list[list[Int32]]:
    """e4m3 is widened to f16, which is exact."""
    return [[pair for word in own for pair in widen_e4m3(word, config.has_fp8)] for own in words] if config.key_kind == "e4m3" else words


# The query


def _prefetch_query(arguments: PortableArguments, run: Run) -> None:
    """Start the first heads and their weights on their way, so that their loads do not wait for the memory one after another."""
    row = divide(thread(), arguments.problem.heads)
    head = thread() - row * arguments.problem.heads
    prefetch(head_address(arguments.problem.query, run.first_row + row, head), when=row < run.rows)
    prefetch_weight(arguments.problem, run.first_row + row, head, row < run.rows)


def _load_query_vector(config: PortableConfig, arguments: PortableArguments, smem: Any, run: Run, number: Int32) -> None:
    """Store eight channels of one column as a lane's B operand of two products, and the column's weight."""
    problem, vectors = arguments.problem, config.dim // CHANNELS
    column, vector = divide(number, vectors), number & vectors - 1
    row_pass, head_tile = fast_divmod(column >> 3, arguments.head_tiles)
    row = row_pass * (4 // config.row_lanes) + divide(column & 7, 2 * config.row_lanes)
    head = head_tile * (2 * config.row_lanes) + (column & 2 * config.row_lanes - 1)
    exists = (row < run.rows) & (head < problem.heads)
    weight = load_weight(problem, run.first_row + row, head, exists)
    source = head_address(problem.query, run.first_row + minimum(row, run.rows - 1), minimum(head, problem.heads - 1))
    if config.query_kind == "e4m3":
        words = _load_bytes(source + to_u64(vector * CHANNELS))
    else:
        words = load_vector(source + to_u64(vector * (2 * CHANNELS)))
    if config.query_kind != config.key_kind:
        values = [value for word in words for value in unpack(config.query_kind, word)]
        values, scale = scale_by_power_of_two(values, group_amax(values, vectors))
        words, weight = [narrow_to_e4m3(values[first : first + 4], config.has_fp8) for first in (0, 4)], weight * scale

    per_lane = _lane_bytes(config) * vectors // config.key_bytes  # vectors in a lane's piece of a key: 1 or 2
    fragment = (column >> 3) * (vectors // 4) + divide(vector, 4 * per_lane) * per_lane + (vector & per_lane - 1)
    target = smem.query + fragment * FRAGMENT_BYTES + ((column & 7) * 4 + (divide(vector, per_lane) & 3)) * 16
    store(target, *(where(exists, pair, 0) for pair in _as_pairs(config, [words])[0]))
    store(smem.weights + column * 4, weight, when=vector == 0)


@cute.jit
def _load_bytes(address: Int64) -> list[Int32]:
    """Eight, at any address."""
    words = [Int32(0)] * 2
    if Int32(address) & 7 == 0:  # noqa: SIM108 (only a statement becomes a branch)
        words = load_words(address, 2)
    else:
        words = load_unaligned(True, address, 2, access=1)
    return words


# The scores


@cute.jit
def _sum_heads(config: PortableConfig, arguments: PortableArguments, smem: Any, keys: list[list[Int32]], row_pass: Int32) -> list[Float32]:
    """The sum over the lane's heads of its row, for each of its keys."""
    totals, first = [Float32(0)] * len(keys), row_pass * arguments.head_tiles.value
    for head_tile in cutlass.range(first, first + arguments.head_tiles.value, unroll=2):
        totals = _add_head_tile(config, arguments, smem, keys, head_tile, totals)
    return totals


def _add_head_tile(
    config: PortableConfig, arguments: PortableArguments, smem: Any, keys: list[list[Int32]], head_tile: Int32, totals: list[Float32]
) -> list[Float32]:
    kind, fragments = "f16" if config.key_kind == "e4m3" else config.key_kind, config.dim // 32
    query = smem.query + head_tile * (fragments * FRAGMENT_BYTES) + lane() * 16
    b = [word for fragment in range(fragments) for word in load_words(query + fragment * FRAGMENT_BYTES, 4)]
    weights = load_words(smem.weights + head_tile * 32 + (lane() & 3) * 8, 2, Float32)
    dots = [[Float32(0)] * 4 for _ in keys[::2]]
    for k in range(0, len(b), 2):
        for number, (upper, lower) in enumerate(zip(keys[::2], keys[1::2], strict=True)):
            dots[number] = mma_sync(kind, dots[number], [upper[k], lower[k], upper[k + 1], lower[k + 1]], b[k : k + 2])
    terms = [relu(arguments.problem, dot) for own in dots for dot in own]
    return [fma(terms[2 * key + 1], weights[1], fma(terms[2 * key], weights[0], total)) for key, total in enumerate(totals)]


def _store_scores(
    config: PortableConfig, arguments: PortableArguments, run: Run, strip: _Strip, totals: list[Float32], row_pass: Int32, first_key: Int32
) -> None:
    """The lanes that share a row add up their heads, and take turns at storing its keys."""
    problem, row = arguments.problem, row_pass * (4 // config.row_lanes) + divide(lane() & 3, config.row_lanes)
    start, length = shfl(run.start, run.first_lane + row), shfl(run.length, run.first_lane + row)
    column = first_key + (lane() >> 2) - start
    target = first_column(problem, run.first_row + row, start) + Int64(column) * 4
    for key, total in enumerate(totals):
        scale = where(problem.keys.scales != 0, as_float(strip.scales[key]), 1.0)
        wanted = (row < run.rows) & in_range(column + 8 * key, length) & ((lane() ^ key) & config.row_lanes - 1 == 0)
        store(target + 32 * key, finish_score(reduce_lanes(total, add, config.row_lanes), scale, strip.present[key]), when=wanted)
