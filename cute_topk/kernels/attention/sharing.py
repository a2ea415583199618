"""Shares long tokens out among spare blocks, by the lengths on the device. The decode and general kernels use it.

The grid then has a *place* for each token and some spare ones, a place being all the blocks that one token takes. A token with far
more entries than the others is cut into *parts*: its own place takes the first, and spare places the rest. The parts take its tiles
round-robin, as the blocks of a cluster do. Each leaves its normalised result in a *slot* of the workspace, and the last block to
finish merges them. So no block waits for another.

Only spare places and those of long tokens read every length, and all reach the same decision.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import cutlass
from cutlass import Float32, Int32, Int64, cute

from ..common.lse import LOWEST, load_sink
from ..common.paging import head_address
from ..contract import HeadTensor
from ..primitives.arithmetic import clamp, divide, exp2, fmax, in_range, maximum, minimum, to_u64, where, where_record
from ..primitives.asm import statement
from ..primitives.convert import pack_pairs, unpack
from ..primitives.memory import atomic_add_global, load, load_if, load_words, load_words_if, store
from ..primitives.threads import bar_sync, lane, reduce_lanes, redux, shfl, thread, warp, warp_scan
from .arguments import MAX_PARTS, SHARING_SMEM, SLOT_STATS_BYTES, TOKEN_COST, UNIT, Arguments
from .positions import load_entry_count
from .softmax import gated_if_set, output_scale, store_lse, store_max

MAX_UNITS = 1 << 18  # longer tokens count as this long, which keeps the sum over all within 32 bits
PARTS_AT_ONCE = 8  # whose loads the merge has in flight


class Share(NamedTuple):
    """The work of a block's place."""

    token: Int32
    part: Int32
    parts: Int32
    first_slot: Int32  # the token's, if it has several parts


class Team(NamedTuple):
    """Some warps of a block that work together."""

    barrier: int  # a named barrier for them
    threads: int  # a power of two, and aligned to it in the block

    def sync(self) -> None:
        bar_sync(self.barrier, self.threads)


# Who takes what


@cute.jit
def find_share(arguments: Arguments, smem: Int32, table: Int32, place: Int32, team: Team, sources: int) -> None:
    """Leave the place's `Share` in shared memory. A team of the block's first warps calls it, after `pdl_wait`.

    `smem` is the address of a SHARING_SMEM, and `table` that of a word for each token, which is needed only during this call.
    """
    is_spare = place >= arguments.tokens
    store(smem + SHARING_SMEM.share, place, 0, Int32(~is_spare), 0, when=thread() == 0)
    if is_spare | (_units(arguments, sources, minimum(place, arguments.tokens - 1)) >= 2 * arguments.sharing.least_units):
        _share_out(arguments, smem, table, place, team, sources)


def await_share(smem: Int32, block: Team) -> None:
    """Wait in the whole block until `find_share` has ended, and exit if the place has no work."""
    block.sync()
    statement("exit;", when=load_share(smem).parts == 0)


def load_share(smem: Int32) -> Share:
    return Share(*load_words(smem + SHARING_SMEM.share, 4))


def load_share_field(arguments: Arguments, smem: Int32, field: str, otherwise: Any) -> Int32:
    """Load one field of the `Share`, or return `otherwise` in a launch that shares nothing out."""
    return load_if(arguments.sharing.spare != 0, smem + (SHARING_SMEM.share + 4 * Share._fields.index(field)), otherwise)


def _units(arguments: Arguments, sources: int, token: Int32) -> Int32:
    counts = [load_entry_count(source, token) for source in (arguments.first, arguments.second)[:sources]]
    return minimum(sum(divide(count, UNIT) for count in counts), MAX_UNITS)


def _scan(sums: Int32, value: Int32, team: Team) -> tuple[Int32, Int32]:
    """Return the sum of a value over the team's threads before this one, and over all. It includes a barrier."""
    in_warp = warp_scan(value)
    store(sums + warp() * 4, in_warp, when=lane() == 31)
    team.sync()
    by_warp = load_if(lane() < team.threads // 32, sums + lane() * 4, 0)
    return in_warp - value + redux(where(lane() < warp(), by_warp, 0), "add.s32"), redux(by_warp, "add.s32")


@cute.jit
def _map_and_scan(arguments: Arguments, table: Int32, sums: Int32, team: Team, step: Callable[..., Int32]) -> tuple[Int32, Int32]:
    """Replace each token's word of the table by `step(token, its address)`, and return `_scan` of the new words."""
    own = Int32(0)
    for token in cutlass.range(thread(), arguments.tokens, team.threads, unroll=1):
        word = step(token, table + token * 4)
        store(table + token * 4, word)
        own += word
    return _scan(sums, own, team)


def _share_out(arguments: Arguments, smem: Int32, table: Int32, place: Int32, team: Team, sources: int) -> None:
    """Turn each token's cost into the spare places that it wants, and those into its claim."""
    sharing = arguments.sharing

    def cost(token: Int32, word: Int32) -> Int32:
        return _units(arguments, sources, token) + TOKEN_COST

    def wish(token: Int32, word: Int32) -> Int32:
        """With its own place, a token's share of a wave, rounded down."""
        own = load(word)
        return clamp(minimum(divide(own * sharing.slots, total), divide(own - TOKEN_COST, sharing.least_units)), 1, MAX_PARTS) - 1

    def claim(token: Int32, word: Int32) -> Int32:
        """The spare places that it gets in the low 16 bits, and its slots in the high ones."""
        places = divide(load(word) * sharing.spare, maximum(wished, sharing.spare))
        return where(places > 0, places * 0x10001 + 0x10000, 0)

    _, total = _map_and_scan(arguments, table, smem + SHARING_SMEM.costs, team, cost)
    _, wished = _map_and_scan(arguments, table, smem + SHARING_SMEM.wishes, team, wish)
    before, _ = _map_and_scan(arguments, table, smem + SHARING_SMEM.claims, team, claim)
    _store_own_share(arguments, smem, table, place, before, team.threads)


@cute.jit
def _store_own_share(arguments: Arguments, smem: Int32, claims: Int32, place: Int32, before: Int32, threads: int) -> None:
    """`before` is the sum of the claims of the earlier threads' tokens."""
    for token in cutlass.range(thread(), arguments.tokens, threads, unroll=1):
        claim = load(claims + token * 4)
        spare = place - arguments.tokens - (before & 0xFFFF)
        share = Share(token, where(token == place, 0, spare + 1), (claim & 0xFFFF) + 1, before >> 16)
        store(smem + SHARING_SMEM.share, *share, when=(token == place) | in_range(spare, claim & 0xFFFF))
        before += claim


# The parts' results


def _slot(arguments: Arguments, slot: Int32) -> HeadTensor:
    """Describe a slot as an output. Each head's channels are followed by its `row_max` and `row_sum`."""
    pitch = arguments.value_dim * 2 + SLOT_STATS_BYTES
    return HeadTensor(arguments.sharing.partials + to_u64(slot * arguments.heads * pitch), Int64(0), to_u64(pitch))


def _stats_address(arguments: Arguments, slot: Int32, head: Int32) -> Int64:
    return head_address(_slot(arguments, slot), Int32(0), head) + to_u64(arguments.value_dim * 2)


def for_part(arguments: Arguments, share: Share) -> Arguments:
    """Return the arguments as one of several parts must see them: with its slot for an output, and the options left to the merge."""
    is_part = share.parts > 1
    options = {name: getattr(arguments, name) for name in ("sink", "gate", "lse", "max")}
    absent = {name: own._replace(address=where(is_part, 0, own.address)) for name, own in options.items()}
    return arguments._replace(out=where_record(is_part, _slot(arguments, share.first_slot + share.part), arguments.out), **absent)


def store_part_stats(arguments: Arguments, share: Share, head: Int32, row_max: Float32, row_sum: Float32, when: Any) -> None:
    store(_stats_address(arguments, share.first_slot + share.part, head), row_max, row_sum, when=(share.parts > 1) & when)


class Merger(NamedTuple):
    """The threads of a block that merge the parts of its work tile, should it be the last to finish."""

    kind: str  # of the output: f16 | bf16
    team: Team
    work_tile: Int32  # its number among the token's
    first_head: Int32
    heads: Int32
    blocks: Any  # in each part


@cute.jit
def merge_if_last(arguments: Arguments, smem: Int32, merger: Merger) -> None:
    """Count this block as finished. A barrier must come between all its stores to the slot and this call."""
    share, own = load_share(smem), thread() & merger.team.threads - 1
    counter = arguments.sharing.counters + to_u64(((share.first_slot >> 1) * arguments.sharing.work_tiles + merger.work_tile) * 8)
    if own == 0:
        store(smem + SHARING_SMEM.finished, Int32(atomic_add_global(counter, Int64(1), "acq_rel")) + 1)
    merger.team.sync()
    if load(smem + SHARING_SMEM.finished) == share.parts * merger.blocks:
        store(counter, 0, 0, when=own == 0)
        for head in cutlass.range(own >> 5, merger.heads, merger.team.threads // 32, unroll=1):
            _merge_head(merger.kind, arguments, share, merger.first_head + head)


@cute.jit
def _merge_head(kind: str, arguments: Arguments, share: Share, head: Int32) -> None:
    """Merge one head in a warp. Lane p has the weight of part p."""
    stats, exists = _stats_address(arguments, share.first_slot + lane(), head), lane() < share.parts
    part_max, part_sum = load_if(exists, stats, LOWEST, Float32), load_if(exists, stats + 4, 0.0, Float32)
    sink = load_sink(arguments.sink, head)
    row_max = reduce_lanes(part_max, fmax, 32)
    part_sum *= exp2(part_max - row_max)
    row_sum = reduce_lanes(part_sum, operator.add, 32)
    weight = part_sum * output_scale(row_max, row_sum, sink)
    store_lse(arguments, share.token, head, row_max, row_sum, lane() == 0)
    store_max(arguments, share.token, head, row_max, lane() == 0)
    for first_channel in cutlass.range(0, arguments.value_dim, 256, unroll=1):
        channel = first_channel + lane() * 8
        offset, wanted = to_u64(channel * 2), channel < arguments.value_dim
        out = [Float32(0)] * 8
        for first in cutlass.range(0, share.parts, PARTS_AT_ONCE, unroll=1):
            out = _add_parts(kind, arguments, share, head, offset, wanted, weight, first, out)
        out = gated_if_set(kind, arguments, share.token, head, offset, out, wanted)
        store(head_address(arguments.out, share.token, head) + offset, *pack_pairs(kind, out), when=wanted)


def _add_parts(
    kind: str, arguments: Arguments, share: Share, head: Int32, offset: Int64, when: Any, weight: Float32, first: Int32, out: list[Float32]
) -> list[Float32]:
    """Add eight channels of some parts to `out`, in order."""
    parts = [first + i for i in range(PARTS_AT_ONCE)]
    addresses = [head_address(_slot(arguments, share.first_slot + part), Int32(0), head) + offset for part in parts]
    loaded = [load_words_if(when & (part < share.parts), address, 4) for part, address in zip(parts, addresses, strict=True)]
    for part, pairs in zip(parts, loaded, strict=True):
        own, values = shfl(weight, part), [value for pair in pairs for value in unpack(kind, pair)]
        out = [old + value * own for old, value in zip(out, values, strict=True)]
    return out
