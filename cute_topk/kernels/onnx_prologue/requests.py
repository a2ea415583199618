"""These functions find a token's request, and map that request's positions to slots.

Positions are 64-bit, so that no length can make them overflow.
"""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from ..primitives.arithmetic import clamp, divide, in_range, maximum, minimum, popc, shift_right, to_u64, where
from ..primitives.memory import load_if, load_per_row
from ..primitives.threads import ballot, lane
from .config import Batch


class Request(NamedTuple):
    """A `Request` is one sequence of the batch: `length` new tokens after `past` cached positions."""

    number: Int32
    exists: Boolean  # otherwise the token is padding, which writes nothing and attends to nothing
    first: Int32  # the index of its first token
    length: Int32
    past: Int64

    def position(self, token: Int32) -> Int64:
        return self.past + Int64(token - self.first)


@cute.jit
def _search(batch: Batch, token: Int32) -> Int32:
    """Return the last request that begins at or before the token, by a 32-way search with one probe a lane."""
    low, size = Int32(0), batch.requests
    while size > 1:
        step = shift_right(size + 31, 5)
        probed = in_range(lane() * step, size)
        reached = probed & (load_per_row(batch.cumulative, low + lane() * step, when=probed) <= token)
        skipped = maximum(popc(ballot(reached)) - 1, 0) * step
        low, size = low + skipped, minimum(step, size - skipped)
    return low


def find_request(batch: Batch, token: Int32) -> Request:
    """Find a token's request. The whole warp must call it."""
    number = _search(batch, token)
    any_request = batch.requests > 0
    first, end = (clamp(load_per_row(batch.cumulative, number + i, when=any_request), 0, batch.tokens) for i in (0, 1))
    past = load_per_row(batch.past, number, when=any_request)
    return Request(number, (first <= token) & (token < end), first, end - first, Int64(past))


def table_slot(batch: Batch, request: Request, position: Int64, when: Any = True) -> Int32:
    """Return the slot that the block table gives a position, or -1 if it gives none."""
    listed = request.exists & when & (position >= 0) & (position < Int64(batch.capacity))
    column = divide(Int32(position), batch.page_size)
    page = load_if(listed, batch.table + to_u64(request.number) * batch.table_stride + to_u64(column) * 4, -1)
    return where(in_range(page, batch.pages), (page - column) * batch.page_size + Int32(position), -1)


def written_slot(batch: Batch, request: Request, token: Int32) -> Int32:
    """Return the slot that a token's K and V are written to. It is out of range if there is none."""
    unmapped = table_slot(batch, request, request.position(token), when=batch.slot_mapping.address == 0)
    return load_per_row(batch.slot_mapping, token, unmapped, when=request.exists)


def read_slot(batch: Batch, request: Request, position: Int64, when: Any = True) -> Int32:
    """Return the slot that a position is read from: the one that this call wrote it to, or else the block table's.

    In both cases the block table must map the position's page, or the result is -1.
    """
    new = when & request.exists & (position >= request.past) & (position < request.past + Int64(request.length))
    written = load_per_row(batch.slot_mapping, request.first + Int32(position - request.past), -1, when=new)
    slot = table_slot(batch, request, position, when)
    return where((slot >= 0) & (written >= 0), written, slot)
