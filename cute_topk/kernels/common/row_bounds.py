"""Reads, on the device, which scores a row has. Every value is untrusted, and may be anywhere in int64."""

from cutlass import Int32, Int64, Uint64

from ..contract import PerRow
from ..primitives.arithmetic import clamp, divide, maximum, where
from ..primitives.memory import load_per_row, load_per_row_wide
from .arguments import RowBounds


def row_bounds(windows: RowBounds, row: Int32) -> tuple[Int32, Int32]:
    """The row's first column and its number of scores. Together they never pass the width."""
    request = divide(row, windows.next_n)
    draft = row - request * windows.next_n
    has_lens, per_draft = windows.lens.address != 0, windows.draft_step >= 0
    lens = PerRow(windows.lens.address + where(per_draft, Int64(draft) * windows.draft_step, 0), windows.lens.step)
    tokens = load_per_row_wide(lens, request)
    start = clamp(load_per_row(windows.starts, row), 0, windows.width)
    end = clamp(load_per_row(windows.ends, row, otherwise=windows.width), start, windows.width)

    later_drafts = Int64(where(per_draft, 0, windows.next_n - 1 - draft))
    scores = Int64(Uint64(maximum(tokens, later_drafts) - later_drafts) // Uint64(windows.compress_ratio))
    return start, where(has_lens & (scores < Int64(end - start)), Int32(scores), end - start)
