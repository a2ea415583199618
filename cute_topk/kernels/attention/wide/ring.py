"""The ring of slots in shared memory that the roles hand to each other, and the items that a block works through.

An *item* is 64 heads of one token. It passes through the ring as an *opening* of two slots, which hold 32 heads of its query each,
and then one slot for each tile of 32 cache rows. Once the query has been taken out, the opening carries the result of the item
before. So an empty opening follows a block's last item.

A slot goes round through three barriers: FILLED by the gatherers, SCORED by the scorers, FREED by the accumulators.
It holds its rows in chunks of 64 channels, swizzled for wgmma, and then their weights.
"""

from typing import Any, NamedTuple

from cutlass import Int32, cute

from ...primitives.arithmetic import divide, shift_right, where
from ...primitives.cluster import cluster_id, cluster_rank, cluster_size, mbarrier_arrive, mbarrier_init, mbarrier_wait
from ...primitives.memory import smem_base
from ...primitives.threads import lane, shfl, sync_warp
from ..arguments import Arguments
from .config import CHUNK, CHUNK_BYTES, HEADS, NOTE_BYTES, SLOTS, WideConfig

# A slot's note. Its FACTORS are what each head's sums must be multiplied by: a tile's decay, or a finished item's normaliser.
# Its WORD is a tile's mask of present rows, or in an opening the number of the item's tiles.
FACTORS = 0
FILLED, SCORED, FREED, WORD = range(HEADS * 4, NOTE_BYTES, 8)
ARRIVALS = {FILLED: 33, SCORED: 4, FREED: 8}  # each lane's copies, and the word; the scorers' warps; the accumulators' warps


class Slot(NamedTuple):
    base: Int32  # of shared memory
    number: Int32
    parity: Int32  # of the lap


class Item(NamedTuple):
    token: Int32
    first_head: Int32


def first_slot() -> Slot:
    """The shuffle keeps the compiler from deriving the base anew, from a slow special register, for every tile."""
    return Slot(shfl(smem_base() + lane(), 0), Int32(0), Int32(0))


def advance(slot: Slot, steps: int = 1) -> Slot:
    wraps = slot.number >= SLOTS - steps
    return Slot(slot.base, slot.number + where(wraps, steps - SLOTS, steps), slot.parity ^ Int32(wraps))


def rows_of(config: WideConfig, slot: Slot) -> Int32:
    return slot.base + slot.number * config.slot_bytes


def weights_of(config: WideConfig, slot: Slot) -> Int32:
    return rows_of(config, slot) + config.chunks * CHUNK_BYTES


def opening_at(config: WideConfig, first: Slot, which: Int32) -> Int32:
    """The rows of an opening's first or second slot."""
    return where(which == 0, rows_of(config, first), rows_of(config, advance(first)))


def unit_address(chunk: Int32, row: Int32, unit: Int32) -> Int32:
    """Of eight channels of a row, under wgmma's swizzle."""
    return chunk + row * (CHUNK * 2) + ((unit ^ row) & 7) * 16


def note_of(config: WideConfig, slot: Slot) -> Int32:
    return slot.base + config.notes_at + slot.number * NOTE_BYTES


def factors_of(config: WideConfig, slot: Slot, warp: Int32) -> Int32:
    """Where the two floats lie that belong to a lane's heads, 16 * warp + lane / 4 and the one 8 further on."""
    return note_of(config, slot) + FACTORS + warp * 64 + (lane() >> 2) * 8


def make_barriers(config: WideConfig) -> None:
    for number in range(SLOTS):
        for barrier, arrivals in ARRIVALS.items():
            mbarrier_init(smem_base() + (config.notes_at + number * NOTE_BYTES + barrier), arrivals)


def await_slot(config: WideConfig, slot: Slot, barrier: int) -> None:
    """A slot is free in one lap when it was freed in the lap before."""
    mbarrier_wait(note_of(config, slot) + barrier, slot.parity ^ int(barrier == FREED))


def await_opening(config: WideConfig, first: Slot, barrier: int) -> None:
    for slot in (first, advance(first)):
        await_slot(config, slot, barrier)


def hand_on(config: WideConfig, slot: Slot, barrier: int, when: Any = True) -> None:
    """The whole warp is done with the slot."""
    sync_warp()
    mbarrier_arrive(note_of(config, slot) + barrier, when=(lane() == 0) & when)


def share_of_tiles(config: WideConfig) -> tuple[Any, Any]:
    """The block takes one in every so many of an item's tiles, starting with this one."""
    return (cluster_size(), cluster_rank()) if config.split else (1, 0)


def _items_per_token(arguments: Arguments) -> Int32:
    return shift_right(arguments.heads + (HEADS - 1), HEADS.bit_length() - 1)


def count_items(config: WideConfig, arguments: Arguments) -> Int32:
    """How many this block works through: at least one."""
    if config.split:
        return Int32(1)
    return divide(arguments.tokens * _items_per_token(arguments) - 1 - cute.arch.block_idx()[0], cute.arch.grid_dim()[0]) + 1


def find_item(config: WideConfig, arguments: Arguments, turn: Int32) -> Item:
    """Neighbouring blocks work on the same token at the same time, so that its rows come from memory once."""
    number = cluster_id() if config.split else cute.arch.block_idx()[0] + turn * cute.arch.grid_dim()[0]
    token = divide(number, _items_per_token(arguments))
    return Item(token, (number - token * _items_per_token(arguments)) * HEADS)
