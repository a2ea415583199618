"""From an accumulator warp's 16 heads x 256 channels to the output, by way of an opening slot, so that stores are whole rows."""

import functools
import operator
from typing import Any

from cutlass import Float32, Int32, cute

from ...common.lse import LOWEST, load_sink
from ...common.paging import head_address
from ...formats import KINDS
from ...primitives.arithmetic import exp2, fmax, minimum, rcp, to_u64, where
from ...primitives.cluster import cluster_arrive, cluster_wait, ld_dsmem, mapa
from ...primitives.convert import pack, unpack
from ...primitives.memory import load_words, store
from ...primitives.mma import stmatrix
from ...primitives.threads import lane, shfl, sync_warp
from ..arguments import Arguments
from ..softmax import head_normaliser, store_lse
from .config import MOST_PARTS, VALUE_DIM, WideConfig
from .ring import FACTORS, Item, Slot, advance, note_of, opening_at, share_of_tiles

CHANNELS = VALUE_DIM // 2
PITCH = CHANNELS * 2 + 16  # an odd multiple of 16 bytes keeps stmatrix free of bank conflicts
HEADS_AT_ONCE = 4  # in a merge: enough loads under way to hide their latency, in 64 registers


def stage_sums(config: WideConfig, sums: list[Float32], opening: Slot, warp: Int32, half: Int32) -> Int32:
    """Gives the address of the lane's eight channels of the warp's first head."""
    rows = opening_at(config, opening, half) + warp * (16 * PITCH)
    for first in range(0, len(sums), 8):
        pairs = [pack(KINDS[config.dtype], *sums[i : i + 2]) for i in range(first, first + 8, 2)]
        stmatrix(rows + (lane() & 15) * PITCH + (lane() >> 4) * 16 + first * 4, *pairs)
    sync_warp()
    return rows + lane() * 16


def _store_head(arguments: Arguments, item: Item, head: Int32, half: Int32, pairs: list[Int32], when: Any = True) -> None:
    address = head_address(arguments.out, item.token, head) + to_u64(half * (CHANNELS * 2) + lane() * 16)
    store(address, *pairs, when=(head < arguments.heads) & when)


def write_out(arguments: Arguments, item: Item, staged: Int32, warp: Int32, half: Int32) -> None:
    heads = [load_words(staged + row * PITCH, 4) for row in range(16)]
    for row, pairs in enumerate(heads):
        _store_head(arguments, item, item.first_head + 16 * warp + row, half, pairs)


@cute.jit
def merge_parts(config: WideConfig, arguments: Arguments, item: Item, staged: Int32, opening: Slot, warp: Int32, half: Int32) -> None:
    """The blocks of the cluster take the warp's heads in turn, and read each other's parts of them."""
    parts, part = share_of_tiles(config)
    head = item.first_head + 16 * warp + (lane() & 15)
    sink = load_sink(arguments.sink, head, head < arguments.heads)
    cluster_arrive("release")
    cluster_wait()
    weights = _weigh_parts(config, arguments, item, opening, head, sink, warp, half)
    for row in range(part, 16, parts * HEADS_AT_ONCE):
        _merge_heads(config, arguments, item, staged, weights, [row + i * parts for i in range(HEADS_AT_ONCE)], warp, half)
    cluster_arrive("release")
    cluster_wait()  # a block's shared memory ends with it


def _weigh_parts(
    config: WideConfig, arguments: Arguments, item: Item, opening: Slot, head: Int32, sink: Float32, warp: Int32, half: Int32
) -> list[Float32]:
    """Lane l gets each part's weight in the warp's head l % 16. A total travels apart from its top, in which it could be lost."""
    parts, part = share_of_tiles(config)

    def of_each_part(slot: Slot, absent: float) -> list[Float32]:
        own = note_of(config, slot) + FACTORS + warp * 64 + (lane() & 7) * 8 + (lane() >> 3 & 1) * 4
        return [ld_dsmem(i < parts, mapa(own, minimum(i, parts - 1)), [Float32(absent)])[0] for i in range(MOST_PARTS)]

    inverses, tops = of_each_part(opening, 0.0), of_each_part(advance(opening), LOWEST)
    top = functools.reduce(fmax, tops)
    weights = [where(inverse == 0.0, 0.0, exp2(own - top) * rcp(inverse)) for inverse, own in zip(inverses, tops, strict=True)]
    total = functools.reduce(operator.add, weights)
    store_lse(arguments, item.token, head, top, total, (head < arguments.heads) & (part == 0) & (half == 0) & (lane() < 16))
    return [weight * head_normaliser(top, total, sink) for weight in weights]


def _merge_heads(
    config: WideConfig, arguments: Arguments, item: Item, staged: Int32, weights: list[Float32], rows: list[Int32], warp: Int32, half: Int32
) -> None:
    kind, (parts, _) = KINDS[config.dtype], share_of_tiles(config)
    blocks = [mapa(staged, minimum(i, parts - 1)) for i in range(MOST_PARTS)]
    loads = [[ld_dsmem((i < parts) & (row < 16), block + row * PITCH, [Int32(0)] * 4) for i, block in enumerate(blocks)] for row in rows]
    for row, loaded in zip(rows, loads, strict=True):
        merged = [Float32(0)] * 8
        for pairs, weight in zip(loaded, [shfl(weight, row & 15) for weight in weights], strict=True):
            values = [value for pair in pairs for value in unpack(kind, pair)]
            merged = [old + value * weight for old, value in zip(merged, values, strict=True)]
        pairs = [pack(kind, *merged[i : i + 2]) for i in range(0, 8, 2)]
        _store_head(arguments, item, item.first_head + 16 * warp + row, half, pairs, row < 16)
