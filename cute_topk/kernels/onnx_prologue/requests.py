"""From a token to its request, and from the request's positions to slots. Positions are 64-bit, so no length can wrap them."""

from typing import Any, NamedTuple

from cutlass import Boolean, Int32, Int64, cute

from ..primitives.arithmetic import clamp, divide, in_range, maximum, minimum, popc, shift_right, to_u64, where
from ..primitives.memory import load_if, load_per_row
from ..primitives.threads import ballot, lane
from .config import Batch


class Request(NamedTuple):
    number: Int32
    exists: Boolean  # otherwise the token is padding, which writes nothing and attends to nothing
    first: Int32  # of its tokens
    length: Int32
    past: Int64

    def position(self, token: Int32) -> Int64:
        return self.past + Int64(token - self.first)


@cute.jit
def _search(batch: Batch, token: Int32) -> Int32:
    """The last request that begins at or before the token. Each step, the warp's lanes cut the candidates into 32 runs."""
    low, size = Int32(0), batch.requests
    while size > 1:
        step = shift_right(size + 31, 5)
        probed = in_range(lane() * step, size)
        reached = probed & (load_per_row(batch.cumulative, low + lane() * step, when=probed) <= token)
        skipped = maximum(popc(ballot(reached)) - 1, 0) * step
        low, size = low + skipped, minimum(step, size - skipped)
    return low


def find_request(batch: Batch, token: Int32) -> Request:
    """For a whole warp to call."""
    number, any_request = _search(batch, token), batch.requests > 0
    first, end = (clamp(load_per_row(batch.cumulative, number + i, when=any_request), 0, batch.tokens) for i in (0, 1))
    past = load_per_row(batch.past, number, when=any_request)
    return Request(number, (first <= token) & (token < end), first, end - first, Int64(past))


def table_slot(batch: Batch, request: Request, position: Int64, when: Any = True) -> Int32:
    """Where the block table puts a position; -1 if nowhere."""
    listed = request.exists & when & (position >= 0) & (position < Int64(batch.capacity))
    column = divide(Int32(position), batch.page_size)
    page = load_if(listed, batch.table + to_u64(request.number) * batch.table_stride + to_u64(column) * 4, -1)
    return where(in_range(page, batch.pages), (page - column) * batch.page_size + Int32(position), -1)


def written_slot(batch: Batch, request: Request, token: Int32) -> Int32:
    """Where a token's K and V go; out of range if nowhere."""
    unmapped = table_slot(batch, request, request.position(token), when=batch.slot_mapping.address == 0)
    return load_per_row(batch.slot_mapping, token, unmapped, when=request.exists)


def read_slot(batch: Batch, request: Request, position: Int64, when: Any = True) -> Int32:
    """Where a position is read from: the slot that this call wrote it to, else the table's. Either way its page must be mapped."""
    new = when & request.exists & (position >= request.past) & (position < request.past + Int64(request.length))
    written = load_per_row(batch.slot_mapping, request.first + Int32(position - request.past), -1, when=new)
    slot = table_slot(batch, request, position, when)
    return where((slot >= 0) & (written >= 0), written, slot)
