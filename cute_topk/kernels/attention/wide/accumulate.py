"""The accumulators: two warpgroups add each tile's weighted rows to their sums, each for one half of the channels."""

from cutlass import Float32, Int32, const_expr, cute

from ...formats import KINDS
from ...primitives.asm import pin
from ...primitives.memory import load, load_words
from ...primitives.mma import fence_proxy_async, scale_rows, smem_descriptor, wgmma, wgmma_commit, wgmma_fence, wgmma_wait
from ...primitives.threads import shfl, vote_any
from ..arguments import Arguments
from .config import CHUNK, CHUNK_BYTES, STEP, TILE, WideConfig
from .results import CHANNELS, merge_parts, stage_sums, write_out
from .ring import (
    FREED,
    SCORED,
    WORD,
    Slot,
    advance,
    await_opening,
    await_slot,
    count_items,
    factors_of,
    find_item,
    first_slot,
    hand_on,
    note_of,
    rows_of,
    weights_of,
)

WIDEST = 128  # channels in one product: ptxas refuses 256 in a kernel that is launched with 128 registers


@cute.jit
def accumulate(config: WideConfig, arguments: Arguments, warp: Int32, half: Int32) -> None:
    slot = first_slot()
    await_opening(config, slot, SCORED)
    for turn in range(count_items(config, arguments)):
        tiles = shfl(load(note_of(config, slot) + WORD), 0)
        hand_on(config, slot, FREED)
        hand_on(config, advance(slot), FREED)
        slot = advance(slot, 2)
        sums = [Float32(0)] * (CHANNELS // 2)
        for _ in range(tiles):
            sums = add_tile(config, sums, slot, warp, half)
            slot = advance(slot)
        await_opening(config, slot, SCORED)
        staged = stage_sums(config, scale_rows(sums, load_words(factors_of(config, slot, warp), 2, Float32)), slot, warp, half)
        if const_expr(config.split):
            merge_parts(config, arguments, find_item(config, arguments, turn), staged, slot, warp, half)
        else:
            write_out(arguments, find_item(config, arguments, turn), staged, warp, half)


@cute.jit
def decay_sums(sums: list[Float32], decays: list[Float32]) -> list[Float32]:
    if vote_any((decays[0] != 1.0) | (decays[1] != 1.0)):
        sums = scale_rows(sums, decays)
    return sums


def add_tile(config: WideConfig, sums: list[Float32], slot: Slot, warp: Int32, half: Int32) -> list[Float32]:
    weights = smem_descriptor(weights_of(config, slot), 128, 512)
    values = smem_descriptor(rows_of(config, slot) + half * (CHANNELS // CHUNK * CHUNK_BYTES), CHUNK_BYTES, 1024, swizzle=128)
    await_slot(config, slot, SCORED)
    decays = load_words(factors_of(config, slot, warp), 2, Float32)
    fence_proxy_async()  # on behalf of the scorers, who have no time to spare
    sums = decay_sums(sums, decays)
    parts = [sums[first : first + WIDEST // 2] for first in range(0, len(sums), WIDEST // 2)]
    wgmma_fence()
    for step in range(TILE // STEP):
        for i, part in enumerate(parts):
            b = values + (i * WIDEST // CHUNK * CHUNK_BYTES + step * STEP * CHUNK * 2) // 16
            parts[i] = wgmma(KINDS[config.dtype], part, weights + step * 256 // 16, b, transposed=True)
    wgmma_commit()
    wgmma_wait()
    hand_on(config, slot, FREED)
    return pin([value for part in parts for value in part])
