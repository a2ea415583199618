"""What a selection must be, from Python integers and a float64 sort. Shares no code with the package."""

import math

import torch

import cute_topk

CANARY = -12288  # exact in every dtype
SORTED_AT_ONCE = 1 << 24


class Framed:
    """A `[rows, columns]` view into a buffer of canaries, `offset` elements in and with `spare` columns after each row."""

    def __init__(self, rows, columns, dtype, device, offset=0, spare=0):
        self.buffer = torch.full((offset + rows * (columns + spare) + 16,), CANARY, dtype=dtype, device=device)
        self.geometry = (rows, columns), (columns + spare, 1), offset
        self.view = self.buffer.as_strided(*self.geometry)

    def assert_frame_untouched(self):
        frame = self.buffer.clone()
        frame.as_strided(*self.geometry).fill_(CANARY)
        assert (frame == CANARY).all(), "something was written outside the view"


def integers(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


def row_windows(logits, lens, next_n=1, compress_ratio=1, starts=None, ends=None, **_):
    """Each row's first column and length, as two lists."""
    rows, width = logits.shape
    firsts = [0] * rows if starts is None else [min(max(start, 0), width) for start in starts.tolist()]
    if lens is None:
        lengths = [end - first for end, first in zip([width] * rows if ends is None else ends.tolist(), firsts, strict=True)]
    elif lens.ndim == 1:
        lengths = [(tokens - next_n + draft + 1) // compress_ratio for tokens in lens.tolist() for draft in range(next_n)]
    else:
        lengths = [tokens // compress_ratio for request in lens.tolist() for tokens in request]
    return firsts, [min(max(length, 0), width - first) for length, first in zip(lengths, firsts, strict=True)]


def comparable(scores):
    """Finite float64 numbers that order and tie as the scores must."""
    return scores.double().nan_to_num(nan=2e300, posinf=1e300, neginf=-1e300) + 0.0


def assert_rows(good, what):
    if not good.all():
        wrong = (~good).nonzero()
        raise AssertionError(f"{what}: {len(wrong)} wrong, in rows {wrong[:, 0].unique()[:10].tolist()}; first at {wrong[0].tolist()}")


def verify(logits, lens, k, indices, *, out_positions=None, out_values=None, **options):
    """Check a result against the call's arguments. A mapped selection in any order needs `out_positions` to be judged."""
    rows, width = logits.shape
    order, fill = options.get("order"), options.get("fill", -1)
    assert indices.shape == (rows, k)
    firsts, lengths = (integers(column, logits.device, torch.int64)[:, None] for column in row_windows(logits, lens, **options))
    taken = torch.arange(k, device=logits.device) < lengths
    mapped = options.get("offsets") is not None or options.get("page_table") is not None
    claimed = out_positions if out_positions is not None else None if mapped else indices
    assert order or claimed is not None

    step = max(SORTED_AT_ONCE // max(width, k), 1)
    groups = [slice(row, row + step) for row in range(0, rows, step)]
    found = [
        _true_positions(logits[g], firsts[g], lengths[g], taken[g], None if order else claimed[g], order, options.get("on_nan"))
        for g in groups
    ]
    positions = torch.cat(found) if found else indices.long()
    assert_rows(indices == torch.where(taken, _mapped(positions, indices.dtype, **options), fill), "indices")
    if out_positions is not None:
        assert_rows(out_positions == torch.where(taken, positions, fill), "out_positions")
    if out_values is not None:
        scores = logits.gather(1, torch.where(taken, firsts + positions, 0)) if width else out_values
        assert_rows(comparable(out_values) == comparable(torch.where(taken, scores, -math.inf)), "out_values")


def _true_positions(logits, firsts, lengths, taken, claimed, order, on_nan):
    """The only right positions under an order; otherwise the claimed ones, once they are shown to be right."""
    k, reach = taken.shape[1], int((firsts + lengths).max())
    columns = torch.arange(reach, device=logits.device)
    inside = (columns >= firsts) & (columns < firsts + lengths)
    scores = torch.where(inside, comparable(logits[:, :reach]), -math.inf)
    scores = torch.nn.functional.pad(scores, (0, max(k - reach, 0)), value=-math.inf)
    spoiled = (scores == 2e300).any(1, keepdim=True) & (lengths > k) & (on_nan == "first")
    if order:
        positions = torch.where(taken, scores.sort(descending=True, stable=True).indices[:, :k] - firsts, 1 << 40)
        positions = positions.sort().values if order == "index" else positions
    else:
        positions, judged = claimed.long(), taken & ~spoiled
        assert_rows(~judged | ((positions >= 0) & (positions < lengths)), "positions outside the row")
        ascending = torch.where(judged, positions, -1 - torch.arange(k, device=logits.device)).sort().values
        assert_rows(ascending[:, 1:] != ascending[:, :-1], "repeated positions")
        selected = torch.where(judged, scores.gather(1, torch.where(judged, firsts + positions, 0)), -math.inf)
        assert_rows(~judged | (selected.sort(descending=True).values == scores.topk(k).values), "selected scores")
    return torch.where(taken & ~spoiled, positions, 0)


def _mapped(positions, dtype, offsets=None, page_table=None, page_size=None, requests=None, fill=-1, **_):
    limits, rows = torch.iinfo(dtype), len(positions)
    if offsets is not None:
        shifts = offsets.long()[:, None]
        sums = positions + shifts
        return torch.where((sums >= shifts) & (sums >= limits.min) & (sums <= limits.max), sums, fill)
    if page_table is None:
        return positions
    n, pages = page_table.shape
    owners = [row // (rows // n) for row in range(rows)] if requests is None else requests.tolist()
    owners = integers([owner if 0 <= owner < n else n for owner in owners], positions.device, torch.int64)
    bordered = torch.full((n + 1, pages + 1), -1, device=positions.device)
    bordered[:n, :pages] = page_table
    entries = bordered[owners[:, None], (positions // page_size).clamp(max=pages)]
    slots = entries * page_size + positions % page_size
    return torch.where((entries >= 0) & (slots <= limits.max), slots, fill)


def select(logits, lens, k, *, out=torch.int32, out_values=False, out_positions=None, offset=0, spare=0, **options):
    """Call `indexer_topk` on outputs framed by canaries, check all of it, and return the indices. Outputs are named by their dtypes."""
    dtypes = {"out": out, "out_values": logits.dtype if out_values else None, "out_positions": out_positions}
    frames = {name: Framed(len(logits), k, dtype, logits.device, offset, spare) for name, dtype in dtypes.items() if dtype}
    outputs = {name: frame.view for name, frame in frames.items()}
    indices = cute_topk.indexer_topk(logits, lens, k, **options, **outputs)
    assert indices is outputs.pop("out") if out else indices.dtype == torch.int32
    verify(logits, lens, k, indices, **options, **outputs)
    for frame in frames.values():
        frame.assert_frame_untouched()
    return indices
