"""Moves `acc_o` between the orders in which the types of values leave their channels.

ldmatrix moves 16-bit elements, so which channels a thread gets depends on how many of them fit in one. A block whose second source has
values of another width than the first's reorders its accumulators once, between the two.
"""

from typing import Any

from cutlass import Float32, Int32, cute

from ...primitives.arithmetic import shift_right, where
from ...primitives.threads import lane, shfl

QUADS = range(8)


def _channel(bits: int, column: int, half: int, quad: int) -> int:
    """Return the channel, among a warp's, of the product's row `quad + 8 * half` in one of its columns."""
    if bits == 4:
        return column // 2 * 32 + 4 * quad + column % 2 + 2 * half
    return column * 16 + (2 * quad + half if bits == 8 else quad + 8 * half)


def _look_up(table: list[int]) -> Int32:
    """Return the thread's own entry of a table that has a number below 8 for each quad."""
    return shift_right(Int32(sum(entry << 3 * quad for quad, entry in enumerate(table))), 3 * (lane() >> 2)) & 7


def reorder_channels(acc_o: Any, before: list[int], after: list[int]) -> None:
    """Reorder the accumulators of a warp's columns, whose values had so many bits each and will have so many."""
    changed = [(column, half) for column in range(len(before)) if before[column] != after[column] for half in (0, 1)]
    holders = {_channel(before[place[0]], *place, quad): (place, quad) for place in changed for quad in QUADS}
    size = cute.size(acc_o) // len(before)
    for head in (4 * octet + i for octet in range(size // 4) for i in (0, 1)):
        old = {(column, half): acc_o[column * size + 2 * half + head] for column, half in changed}
        for column, half in changed:
            places, quads = zip(*(holders[_channel(after[column], column, half, quad)] for quad in QUADS), strict=True)
            candidates = sorted(set(places))  # lanes may want different registers, so each of those is shuffled
            source, choice = _look_up(list(quads)) * 4 + (lane() & 3), _look_up([candidates.index(place) for place in places])
            value: Float32 = shfl(old[candidates[0]], source)
            for number, place in enumerate(candidates[1:], 1):
                value = where(choice == number, shfl(old[place], source), value)
            acc_o[column * size + 2 * half + head] = value
