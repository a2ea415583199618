"""The kernel computes block maxima at the memory's bandwidth. "Block" alone means a block of scores here.

The tiles of a *band* of neighbouring rows form one list, so padding costs nothing. A thread block takes one tile at a
time. Each thread loads a few 16-byte vectors, coalesced across the warp, and reduces each *group* of four scores, which
is the smallest block size. Neighbouring lanes then combine their groups into blocks.
"""

import math
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute, range_constexpr

from ..common.row_bounds import row_bounds
from ..contract import FLOAT_DTYPES
from ..formats import KINDS
from ..primitives.arithmetic import divide, fmax, minimum, popc, where
from ..primitives.convert import pack, unpack
from ..primitives.memory import load_if, load_words, store, store_narrow
from ..primitives.threads import ballot, lane, pdl_trigger, pdl_wait, shfl, shfl_xor, thread, warp_scan
from .config import BAND, THREADS, VECTOR_BYTES, VECTORS_PER_THREAD, Arguments, BlockMaxConfig

GROUP = 4  # scores in the smallest block
LARGEST_BLOCK = 128
NAN_BITS = 0x7FFF  # a NaN in both 16-bit types


@cute.jit
def block_max(config: BlockMaxConfig, arguments: Arguments) -> None:
    """Run one thread block: the grid's x is the band, and its y the first of the band's tiles that it takes."""
    if const_expr(config.use_pdl):
        pdl_wait()
        pdl_trigger()
    band, first_tile, _ = cute.arch.block_idx()
    lane_row = band * BAND + lane()
    exists = lane_row < arguments.bounds.rows
    lane_start, lane_len = row_bounds(arguments.bounds, where(exists, lane_row, 0))
    lane_len = where(exists, minimum(lane_len, arguments.longest), 0)
    _write_count(arguments, lane_row, _count_blocks(arguments, lane_len), when=(first_tile == 0) & (thread() < BAND) & exists)

    lane_tiles = where(_count_blocks(arguments, lane_len) > arguments.skip_up_to, divide(lane_len - 1, config.tile_scores) + 1, 0)
    through = warp_scan(lane_tiles)
    for tile in cutlass.range(first_tile, shfl(through, BAND - 1), cute.arch.grid_dim()[1], unroll=1):
        owner = popc(ballot(through <= tile))
        first = (tile - shfl(through - lane_tiles, owner)) * config.tile_scores
        _reduce_tile(config, arguments, band * BAND + owner, shfl(lane_start, owner), shfl(lane_len, owner), first)


def _count_blocks(arguments: Arguments, row_len: Int32) -> Int32:
    return ((row_len - 1) >> arguments.block_shift) + 1


def _reduce_tile(config: BlockMaxConfig, arguments: Arguments, row: Int32, start: Int32, row_len: Int32, first: Int32) -> None:
    """Write the block maxima of the tile that begins at a row's position `first`."""
    tile = arguments.logits.address + Int64(row) * arguments.logits.pitch + Int64(start + first) * config.score_bytes
    maxima = _load_groups(config, tile, row_len - first, aligned=(Int32(tile) & (VECTOR_BYTES - 1)) == 0)
    maxima = _join_groups(config, maxima, Int32(1) << arguments.block_shift)
    _write_blocks(config, arguments, maxima, row, first, _count_blocks(arguments, row_len))


def _write_count(arguments: Arguments, row: Int32, blocks: Int32, when: Boolean) -> None:
    """Write a row's number of blocks to `out_lens`, as int32 or int64, if the caller asked for it."""
    address, step = arguments.out_lens
    target, wanted = address + Int64(row) * (step & -2), when & (address != 0)
    store(target, blocks, when=wanted)
    store(target + 4, 0, when=wanted & ((step & 1) != 0))


def _group_offsets(config: BlockMaxConfig) -> list[int]:
    """Return the offset of each of a thread's groups from its first, in scores."""
    vectors = range(0, config.tile_scores, THREADS * config.vector_scores)
    return [vector + group for vector in vectors for group in range(0, config.vector_scores, GROUP)]


@cute.jit
def _load_groups(config: BlockMaxConfig, tile: Int64, remaining: Int32, aligned: Boolean) -> list[Float32]:
    """Load a tile and return the maxima of this thread's groups, never NaN. Nothing past `remaining` scores is read."""
    own = tile + Int64(thread() * VECTOR_BYTES)
    maxima = [Float32(0.0)] * len(_group_offsets(config))
    if aligned & (remaining >= config.tile_scores):
        maxima = _group_maxima(_load_vectors(config, own))
    else:
        maxima = _group_maxima(_load_singly(config, own, remaining - thread() * config.vector_scores))
    return maxima


def _load_vectors(config: BlockMaxConfig, own: Int64) -> list[Float32]:
    """Load this thread's scores of a whole, aligned tile."""
    kind = Float32 if config.dtype == "float32" else Int32
    words = [word for vector in range(VECTORS_PER_THREAD) for word in load_words(own + vector * THREADS * VECTOR_BYTES, 4, kind)]
    return words if kind is Float32 else [score for pair in words for score in unpack(KINDS[config.dtype], pair)]


def _load_singly(config: BlockMaxConfig, own: Int64, remaining: Int32) -> list[Float32]:
    """Load the same scores one by one, at any alignment. The L1 cache merges the loads, so each line is fetched once."""
    offsets = [group + i for group in _group_offsets(config) for i in range(GROUP)]
    if config.dtype == "float32":
        return [load_if(remaining > offset, own + 4 * offset, -math.inf, Float32) for offset in offsets]
    halves = [load_if(remaining > offset, own + 2 * offset, NAN_BITS, element="u16") for offset in offsets]
    return [unpack(KINDS[config.dtype], half)[0] for half in halves]


def _group_maxima(scores: list[Float32]) -> list[Float32]:
    groups = (scores[i : i + GROUP] for i in range(0, len(scores), GROUP))
    return [fmax(fmax(fmax(a, b), fmax(c, d)), -math.inf) for a, b, c, d in groups]


@cute.jit
def _join_groups(config: BlockMaxConfig, maxima: Any, block_size: Int32) -> list[Float32]:
    """Combine the groups' maxima, so that each group that begins a block holds that block's maximum."""
    per_vector = config.vector_scores // GROUP
    if const_expr(per_vector == 2):
        maxima = _join_within_vectors(maxima, block_size > GROUP)
    for step in range_constexpr((LARGEST_BLOCK // config.vector_scores).bit_length() - 1):
        if block_size > config.vector_scores << step:
            maxima = _join_across_lanes(maxima, per_vector, 1 << step)
    return maxima


def _join_within_vectors(maxima: list[Float32], wanted: Boolean) -> list[Float32]:
    return [value if i % 2 else where(wanted, fmax(value, maxima[i + 1]), value) for i, value in enumerate(maxima)]


def _join_across_lanes(maxima: list[Float32], per_vector: int, distance: int) -> list[Float32]:
    return [value if i % per_vector else fmax(value, shfl_xor(value, distance)) for i, value in enumerate(maxima)]


@cute.jit
def _write_blocks(config: BlockMaxConfig, arguments: Arguments, maxima: Any, row: Int32, first: Int32, blocks: Int32) -> None:
    """Write a tile's block maxima. `first` is the position of its first score.

    Only a block of the smallest size can begin in the middle of a vector.
    """
    per_vector = config.vector_scores // GROUP
    position = first + thread() * config.vector_scores
    _write_groups(config, arguments, maxima[::per_vector], row, position, blocks)
    if const_expr(per_vector == 2):  # noqa: SIM102 (decided when compiling)
        if Int32(1) << arguments.block_shift == GROUP:
            _write_groups(config, arguments, maxima[1::2], row, position + GROUP, blocks)


@cute.jit
def _write_groups(config: BlockMaxConfig, arguments: Arguments, maxima: Any, row: Int32, position: Int32, blocks: Int32) -> None:
    """Write one group of each of the thread's vectors, the first at `position`, if they begin blocks.

    The groups are whole blocks apart, so either all of them begin a block or none does.
    """
    block = position >> arguments.block_shift
    left = where(block << arguments.block_shift == position, blocks - block, 0)
    forced = where(arguments.keep_last != 0, left - 1, -1)
    step = Int32(THREADS * config.vector_scores) >> arguments.block_shift
    values = [where(step * vector == forced, math.inf, value) for vector, value in enumerate(maxima)]
    target = arguments.out.address + Int64(row) * arguments.out.pitch
    for number in range_constexpr(len(FLOAT_DTYPES)):
        if arguments.out_dtype == number:
            _store_as(FLOAT_DTYPES[number], values, target, block, step, left)


def _store_as(dtype: str, values: list[Float32], row: Int64, block: Int32, step: Int32, left: Int32) -> None:
    for vector, value in enumerate(values):
        column, wanted = Int64(block + step * vector), step * vector < left
        if dtype == "float32":
            store(row + column * 4, value, when=wanted)
        else:
            store_narrow(row + column * 2, pack(KINDS[dtype], value, value), 16, when=wanted)
