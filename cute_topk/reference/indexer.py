"""The indexer in PyTorch, in float64, a bounded piece of keys and rows at a time."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..kernels.formats import E4M3_MAX, INDEX_FORMAT, SMALLEST_AMAX
from ..sources import IndexCache, key_capacity
from .cache import E4M3, PIECE_ELEMENTS, field_bytes, group_amax, power_of_two_scale, to_e4m3
from .modes import inference
from .topk import indexer_topk, look_up
from .windows import row_groups, windows

PIECE_KEYS = 4096
PIECE_DOTS = 1 << 21  # 16 MiB


def _stored(cache: IndexCache) -> tuple[Tensor, Tensor | None]:
    """Views of the bytes of the keys and of the scales, each `[pages, page_size, bytes]`."""
    if cache.is_packed:
        keys, scales = (field_bytes(cache.keys, INDEX_FORMAT, field) for field in INDEX_FORMAT.segments[0] if field)
        return keys, scales
    return cache.keys[:, :, 0].view(torch.uint8), None if cache.scales is None else cache.scales.unsqueeze(-1).view(torch.uint8)


def _key_dtype(cache: IndexCache) -> torch.dtype:
    return E4M3 if cache.is_packed else cache.keys.dtype


def _quantise(values: Tensor, round_scale: bool = True) -> tuple[Tensor, Tensor]:
    """Rows of e4m3, and the scale of each."""
    amax = group_amax(values := values.float())
    scales = power_of_two_scale(amax) if round_scale else amax.clamp_min(SMALLEST_AMAX) / torch.full_like(amax, E4M3_MAX)
    return to_e4m3(values / scales), scales


@inference
def append_index(cache: IndexCache, keys: Tensor, slots: Tensor, *, round_scale: bool = True) -> None:
    """`cute_topk.append_index`, without its checks."""
    (pages, page_size), (rows, scales), dtype = cache.keys.shape[:2], _stored(cache), _key_dtype(cache)
    for new, own in zip(keys.split(step := PIECE_ELEMENTS // keys.shape[1]), slots.split(step), strict=True):
        written = (own >= 0) & (own < pages * page_size)
        if not written.any():
            continue
        page, offset, new = own[written] // page_size, own[written] % page_size, new[written]
        factors = new.new_ones(len(new), 1, dtype=torch.float32)
        if dtype == E4M3:
            new, factors = (to_e4m3(new.float()), factors) if scales is None else _quantise(new, round_scale)
        rows[page, offset] = new.to(dtype).contiguous().view(torch.uint8)
        if scales is not None:
            scales[page, offset] = factors.view(torch.uint8)


def _requests(rows: int, page_table: Tensor | None, requests: Tensor | None) -> list[int]:
    if requests is not None:
        return requests.tolist()
    return [0 if page_table is None else row // (rows // len(page_table)) for row in range(rows)]


def _read_keys(cache: IndexCache, page_table: Tensor | None, request: int, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Which of a request's positions have a key; and those keys `[present, dim]` and their scales, in float64."""
    (pages, page_size), (rows, scales) = cache.keys.shape[:2], _stored(cache)
    known = page_table is None or 0 <= request < len(page_table)
    present = positions < key_capacity(cache, page_table) * known
    page = positions[present] // max(page_size, 1)
    if page_table is not None and known:
        page = page_table[request, page].long()
        present[present.clone()] = exists = (page >= 0) & (page < pages)
        page = page[exists]
    offset = positions[present] % max(page_size, 1)
    keys = rows[page, offset].contiguous().view(_key_dtype(cache)).double()
    return present, keys, keys.new_ones(()) if scales is None else scales[page, offset].contiguous().view(torch.float32)[:, 0].double()


def _score(
    q: Tensor, weights: Tensor | None, cache: IndexCache, page_table: Tensor | None, request: int, positions: Tensor, relu: bool
) -> Tensor:
    """The scores `[rows, positions]` of some rows of one request."""
    factors = q.new_ones(q.shape[:2], dtype=torch.float64) if weights is None else weights.double()
    if q.dtype != _key_dtype(cache):
        q, scales = _quantise(q)
        factors = factors * scales[..., 0]
    present, keys, scales = _read_keys(cache, page_table, request, positions)
    dots = q.double() @ keys.T
    scores = dots.new_full((len(q), len(positions)), -torch.inf)
    scores[:, present] = (factors[:, None] @ (dots.relu_() if relu else dots))[:, 0] * scales
    return scores.float()


def _fill(
    out: Tensor, bounds: list[tuple[int, int, int]], q: Tensor, weights: Tensor | None, cache: IndexCache, *rest: Any, by_key: bool = False
) -> None:
    """Write each row's scores. `bounds` has its request, its start and its length; `rest` is the page table and `relu`."""
    page_table, relu = rest
    step = max(1, PIECE_DOTS // (q.shape[1] * min(PIECE_KEYS, max([1, *(length for _, _, length in bounds)]))))
    for (request, start, _), together in itertools.groupby(range(len(q)), lambda row: (*bounds[row][:2], row // step)):
        numbers = list(together)
        rows = slice(numbers[0], numbers[-1] + 1)
        lengths = torch.tensor([length for _, _, length in bounds[rows]], device=q.device)[:, None]
        for column in range(0, longest := int(lengths.max()), PIECE_KEYS):
            columns = torch.arange(column, min(column + PIECE_KEYS, longest), device=q.device)
            scores = _score(q[rows], None if weights is None else weights[rows], cache, page_table, request, start + columns, relu)
            target = out[rows, column + start * by_key :][:, : len(columns)]
            target.copy_(scores.where(columns < lengths, target))


def _bounds(
    q: Tensor, extent: int, width: int, page_table: Tensor | None, requests: Tensor | None, *rows: Any
) -> list[tuple[int, int, int]]:
    """Each row's request, start and length. `rows` are the arguments from `lens` to `ends`."""
    starts, lengths = windows(q.new_empty(()).expand(len(q), extent), *rows)
    return list(zip(_requests(len(q), page_table, requests), starts[:, 0].tolist(), lengths[:, 0].clamp(max=width).tolist(), strict=True))


@inference
def indexer_logits(
    q: Tensor,
    weights: Tensor | None,
    cache: IndexCache,
    lens: Tensor | None,
    *,
    next_n: int = 1,
    compress_ratio: int = 1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    requests: Tensor | None = None,
    relu: bool = True,
    out: Tensor | None = None,
) -> Tensor:
    """`cute_topk.indexer_logits`, without its checks."""
    capacity = key_capacity(cache, page_table)
    out = q.new_empty(len(q), capacity, dtype=torch.float32) if out is None else out
    bounds = _bounds(q, max(capacity, out.shape[1]), out.shape[1], page_table, requests, lens, next_n, compress_ratio, starts, ends)
    _fill(out, bounds, q, weights, cache, page_table, relu)
    return out


@inference
def logits_by_key(q: Tensor, weights: Tensor | None, cache: IndexCache, starts: Tensor, ends: Tensor, out: Tensor) -> Tensor:
    """`ops.indexer.logits_by_key`, without its checks."""
    _fill(out, _bounds(q, out.shape[1], out.shape[1], None, None, None, 1, 1, starts, ends), q, weights, cache, None, True, by_key=True)
    return out


@inference
def indexer_select(
    q: Tensor,
    weights: Tensor | None,
    cache: IndexCache,
    lens: Tensor | None,
    k: int,
    *,
    next_n: int = 1,
    compress_ratio: int = 1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    page_table: Tensor | None = None,
    requests: Tensor | None = None,
    order: str | None = None,
    as_slots: bool = False,
    fill: int = -1,
    out: Tensor | None = None,
    out_values: Tensor | None = None,
) -> Tensor:
    """`cute_topk.indexer_select`, without its checks."""
    capacity, page_size = key_capacity(cache, page_table), max(cache.keys.shape[1], 1)
    out = q.new_empty(len(q), int(k), dtype=torch.int32) if out is None else out
    bounds = _bounds(q, capacity, capacity, page_table, requests, lens, next_n, compress_ratio, starts, ends)
    for rows in row_groups(len(q), longest := max([0, *(length for _, _, length in bounds)])):
        own_requests, own_starts, lengths = torch.tensor(bounds[rows], device=q.device).T[..., None]
        logits = q.new_zeros(len(lengths), longest, dtype=torch.float32)
        _fill(logits, bounds[rows], q[rows], None if weights is None else weights[rows], cache, page_table, True)
        chosen = indexer_topk(logits, lengths[:, 0], k, order=order, out_values=None if out_values is None else out_values[rows]).long()
        valid = chosen >= 0
        if as_slots:
            chosen = chosen.clamp(min=0) + own_starts
        if as_slots and page_table is not None:
            pages = look_up(page_table, own_requests, chosen // page_size)
            chosen = pages * page_size + chosen % page_size
            valid &= (pages >= 0) & (chosen <= torch.iinfo(out.dtype).max)
        out[rows] = chosen.masked_fill(~valid, int(fill))
    return out
