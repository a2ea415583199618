"""All that ONNX Runtime's SparsePagedAttention does before it attends, in PyTorch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.onnx_prologue.config import Bound
from ..sources import KVCache, Record
from .cache import append_kv
from .modes import inference


@dataclass(frozen=True, eq=False)
class Operands(Record):
    """The operator's inputs, with heads as a dimension of their own, and then what the prologue leaves for one portion's attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    key_cache: Tensor
    value_cache: Tensor
    k_scale: Tensor | None
    v_scale: Tensor | None
    cumulative: Tensor
    past: Tensor
    block_table: Tensor
    slot_mapping: Tensor | None
    indices: Tensor
    counts: Tensor
    auxiliary_lengths: Tensor | None
    cos: Tensor | None
    sin: Tensor | None
    q_weight: Tensor | None
    k_weight: Tensor | None
    new_query: Tensor
    bounds: Tensor  # a row for each `Bound`
    selected_slots: Tensor | None  # under a slot mapping: the slot of each selected position
    window_slots: Tensor | None  # and for each request in turn, those of all the positions in its tokens' windows

    @property
    def cache(self) -> KVCache:
        return KVCache(self.key_cache, self.value_cache, key_scale=self.k_scale, value_scale=self.v_scale)


@dataclass(frozen=True, eq=False)
class Settings(Record):
    causal: bool
    window: int  # its size; 0: none
    history: int  # the most positions that a window can hold before its token's own
    interleaved: bool
    rotary_offset: int
    epsilon: float
    first_token: int = 0  # of the portion, which is as long as `new_query`. The first portion writes all K and V


class _Requests(NamedTuple):
    """Columns `[tokens, 1]` that describe each token's request."""

    number: Tensor
    exists: Tensor
    first: Tensor  # of its tokens
    length: Tensor
    past: Tensor

    def positions(self, tokens: Tensor) -> Tensor:
        return self.past + tokens - self.first


def _find_requests(operands: Operands, tokens: Tensor) -> _Requests:
    cumulative = operands.cumulative.long().clamp(0, len(operands.query))
    number = (torch.searchsorted(cumulative[:-1], tokens, right=True) - 1).clamp_min(0)
    first, end = cumulative[number], cumulative[number + 1]
    return _Requests(number, (first <= tokens) & (tokens < end), first, end - first, operands.past[number].long())


def _table_slots(operands: Operands, requests: _Requests, positions: Tensor) -> Tensor:
    """Where the block table puts positions `[tokens, n]`; -1 if nowhere."""
    (pages, page_size), table = operands.key_cache.shape[:2], operands.block_table
    if table.shape[1] * page_size == 0:
        return torch.full_like(positions, -1)
    listed = requests.exists & (positions >= 0) & (positions < table.shape[1] * page_size)
    page = table[requests.number, (positions // page_size).where(listed, 0)].long()
    return (page * page_size + positions % page_size).where(listed & (page >= 0) & (page < pages), -1)


def _read_slots(operands: Operands, requests: _Requests, positions: Tensor) -> Tensor:
    """The slot that this call wrote a position to, else the table's. Either way its page must be mapped."""
    assert operands.slot_mapping is not None
    age, slots = positions - requests.past, _table_slots(operands, requests, positions)
    new = (slots >= 0) & (age >= 0) & (age < requests.length)
    written = operands.slot_mapping[(requests.first + age).where(new, 0)]
    return written.where(new & (written >= 0), slots).int()


def _transform(operands: Operands, settings: Settings, rows: Tensor, weight: Tensor | None, positions: Tensor) -> Tensor:
    if weight is not None:
        rows = torch.nn.functional.rms_norm(rows.float(), weight.shape, weight.float(), settings.epsilon).to(rows.dtype)
    if operands.cos is None or operands.sin is None:
        return rows
    cos, sin = (table[positions.clamp(0, len(table) - 1)].float() for table in (operands.cos, operands.sin))
    rows, half = rows.clone(), cos.shape[-1]
    turned = rows[..., settings.rotary_offset : settings.rotary_offset + 2 * half]
    first, second = (turned[..., 0::2], turned[..., 1::2]) if settings.interleaved else (turned[..., :half], turned[..., half:])
    first[:], second[:] = first * cos - second * sin, second * cos + first * sin
    return rows


def _windows(operands: Operands, settings: Settings, requests: _Requests, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Their starts and ends. Without windows, both are where the visible positions end."""
    positions, capacity = requests.positions(tokens), operands.block_table.shape[1] * operands.key_cache.shape[1]
    end = (positions + 1 if settings.causal else requests.past + requests.length).clamp(0, capacity) * requests.exists
    return (positions + 1 - settings.window).clamp_min(0).minimum(end) if settings.window else end, end


def _redirect_windows(operands: Operands, settings: Settings, requests: _Requests, tokens: Tensor, end: Tensor) -> Tensor:
    """Fills `window_slots`, and returns what turns each token's positions into its entries."""
    assert operands.window_slots is not None
    first = requests.first.clamp_min(settings.first_token)
    rank = requests.number if len(operands.block_table) <= len(tokens) else first - settings.first_token
    lowest = _windows(operands, settings, requests, first)[0]
    listed = _windows(operands, settings, requests, tokens - 1)[1].where(tokens > first, lowest)
    shift, added = rank * settings.history + first - settings.first_token - lowest, (end - listed)[:, 0]
    owners = torch.repeat_interleave(added)
    positions = end[owners] + (torch.arange(len(owners), device=owners.device) - added.cumsum(0)[owners])[:, None]
    slots = _read_slots(operands, _Requests(*(column[owners] for column in requests)), positions)
    operands.window_slots[positions + shift[owners]] = slots
    return shift


def _write_cache(operands: Operands, settings: Settings) -> None:
    tokens = torch.arange(len(operands.query), device=operands.query.device)[:, None]
    requests = _find_requests(operands, tokens)
    positions = requests.positions(tokens)
    slots = _table_slots(operands, requests, positions)[:, 0] if operands.slot_mapping is None else operands.slot_mapping
    key = _transform(operands, settings, operands.key, operands.k_weight, positions)
    append_kv(operands.cache, key, operands.value, slots.where(requests.exists[:, 0], -1))


@inference
def onnx_prologue(operands: Operands, settings: Settings) -> None:
    if settings.first_token == 0:
        _write_cache(operands, settings)

    portion = slice(settings.first_token, settings.first_token + len(operands.new_query))
    tokens = torch.arange(portion.start, portion.stop, device=operands.query.device)[:, None]
    requests = _find_requests(operands, tokens)
    operands.new_query.copy_(_transform(operands, settings, operands.query[portion], operands.q_weight, requests.positions(tokens)))
    start, end = _windows(operands, settings, requests, tokens)
    selection_end = start if operands.auxiliary_lengths is None else operands.auxiliary_lengths[requests.number]
    if operands.selected_slots is not None:
        indices = operands.indices[portion].long()
        operands.selected_slots.copy_(_read_slots(operands, requests, indices.where(indices < start, -1)))
    shift = 0 if operands.window_slots is None else _redirect_windows(operands, settings, requests, tokens, end)
    number = requests.number.where(requests.exists, -1)
    for bound, values in zip(Bound, (number, start + shift, end + shift, selection_end), strict=True):
        operands.bounds[bound] = values[:, 0]
