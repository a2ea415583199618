"""This module reads on the device which scores or keys a row has. Every value is untrusted, and may be any int64."""

from cutlass import Int32, Int64, Uint64, cute

from ..contract import PerRow
from ..primitives.arithmetic import clamp, divide, maximum, where
from ..primitives.memory import load_per_row, load_per_row_wide
from .arguments import RowBounds


@cute.jit
def row_bounds(bounds: RowBounds, row: Int32) -> tuple[Int32, Int32]:
    """Return a row's first column and its length. Their sum never exceeds the width.

    Branches skip the options that the call does not use.
    """
    request, entry, later_drafts = row, bounds.lens.address, Int32(0)
    if bounds.next_n != 1:
        request = divide(row, bounds.next_n)
        draft, per_draft = row - request * bounds.next_n, bounds.draft_step >= 0
        entry += where(per_draft, Int64(draft) * bounds.draft_step, 0)
        later_drafts = where(per_draft, 0, bounds.next_n - 1 - draft)
    lens_entry = load_per_row_wide(PerRow(entry, bounds.lens.step), request)
    start, end = Int32(0), bounds.width
    if bounds.starts.address | bounds.ends.address != 0:
        start = clamp(load_per_row(bounds.starts, row), 0, bounds.width)
        end = clamp(load_per_row(bounds.ends, row, otherwise=bounds.width), start, bounds.width)

    row_len = maximum(lens_entry, Int64(later_drafts)) - Int64(later_drafts)
    if bounds.compress_ratio != 1:
        row_len = Int64(Uint64(row_len) // Uint64(bounds.compress_ratio))
    return start, where((bounds.lens.address != 0) & (row_len < Int64(end - start)), Int32(row_len), end - start)
