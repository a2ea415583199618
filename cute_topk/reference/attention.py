"""Sparse attention in PyTorch, a bounded piece at a time.

It computes in float64, which no setting of PyTorch's matrix products can make less precise.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..sources import Selected, Window, split_pair, value_width
from .cache import read_rows
from .modes import inference

PIECE_POSITIONS = 2048  # a token's positions are taken this many at a time
PIECE_ELEMENTS = 1 << 22  # and as many tokens as keep the gathered rows and their scores near 32 MiB


def _capacity(source: Selected | Window) -> int:
    """Positions from here on do not exist."""
    pages, page_size = source.cache._keys.shape[:2]
    return page_size * (pages if source.page_table is None else source.page_table.shape[1])


def _window(source: Window, tokens: Tensor) -> tuple[Tensor, Tensor]:
    return source.starts[tokens].long().clamp(0, _capacity(source)), source.ends[tokens].long().clamp(0, _capacity(source))


def _longest(source: Selected | Window, tokens: Tensor) -> int:
    """The most positions that one of these tokens can have."""
    if source.cache._keys.numel() == 0 or (source.page_table is not None and source.page_table.numel() == 0):
        return 0
    if isinstance(source, Selected):
        return source.indices.shape[-1] * source.span
    starts, ends = _window(source, tokens)
    return max(0, int((ends - starts).max()))


def _positions(source: Selected | Window, tokens: Tensor) -> Iterator[Tensor]:
    """Pieces `[tokens, at most PIECE_POSITIONS]` of the tokens' positions, negative where there is none."""
    longest = _longest(source, tokens)
    for first in range(0, longest, PIECE_POSITIONS):
        places = torch.arange(first, min(first + PIECE_POSITIONS, longest), device=tokens.device)
        if isinstance(source, Window):
            positions = _window(source, tokens)[0][:, None] + places
        else:
            entries = places // source.span
            positions = source.indices[tokens[:, None], entries].long() * source.span + places % source.span
            if source.counts is not None:
                positions = positions.where(entries < source.counts[tokens, None], -1)
        yield positions if source.ends is None else positions.where(positions < source.ends[tokens, None], -1)


def _locate(source: Selected | Window, positions: Tensor, tokens: Tensor, all_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each position's page and offset, and whether it has a row. The first two are always within the cache."""
    pages, page_size = source.cache._keys.shape[:2]
    valid = (positions >= 0) & (positions < _capacity(source))
    page = (positions // page_size).where(valid, 0)
    if (table := source.page_table) is not None:
        rows = (tokens // (all_tokens // len(table)) if source.requests is None else source.requests[tokens])[:, None]
        page = table[rows.clamp(0, len(table) - 1), page]
        valid &= (rows >= 0) & (rows < len(table)) & (page >= 0) & (page < pages)
    return page.where(valid, 0), positions % page_size, valid


class _Softmax(NamedTuple):
    """A softmax over some rows. The maximum is kept apart from the sum, which a large one would swallow in an lse."""

    row_max: Tensor  # `[tokens, heads, 1]`; -inf without any row
    row_sum: Tensor  # of `exp(score - row_max)`
    weighted: Tensor  # `[tokens, heads, value_dim]`: the values, summed with those weights

    def finish(self, sink: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output and the lse."""
        denominator = self.row_sum if sink is None else self.row_sum + (sink[:, None] - self.row_max).exp()
        return (self.weighted / denominator).where(self.row_sum != 0, 0.0), (self.row_max + self.row_sum.log())[..., 0]


def _weights(logits: Tensor, dimension: int) -> tuple[Tensor, Tensor]:
    """The maximum along a dimension, and the weights relative to it."""
    row_max = logits.amax(dimension, keepdim=True) if logits.numel() else logits.logsumexp(dimension, keepdim=True)  # amax needs one
    return row_max, (logits - row_max).exp().where(logits != -torch.inf, 0.0)


def _attend(q: Tensor, key: Tensor, value: Tensor, valid: Tensor, scale: float, softcap: float) -> _Softmax:
    """The softmax of one piece. K and V are `[tokens, positions, kv_heads, channels]`."""
    scores = torch.einsum("tghd,tpgd->tghp", q.unflatten(1, (key.shape[2], -1)), key.double()) * scale
    if softcap > 0:
        scores = softcap * torch.tanh(scores / softcap)
    row_max, weights = _weights(scores.where(valid[:, None, None], -torch.inf), -1)
    weighted = torch.einsum("tghp,tpgd->tghd", weights, value.where(valid[..., None, None], 0.0).double())
    return _Softmax(row_max.flatten(1, 2), weights.sum(-1, keepdim=True).flatten(1, 2), weighted.flatten(1, 2))


def _merge(parts: _Softmax) -> _Softmax:
    """Join parts that are stacked on a first dimension. An empty one counts for nothing, whatever it holds."""
    row_max, weights = _weights(parts.row_max, 0)
    return _Softmax(row_max[0], (parts.row_sum * weights).sum(0), (parts.weighted * weights).where(parts.row_max != -torch.inf, 0.0).sum(0))


@inference
def merge_attention(
    outs: Tensor, lses: Tensor, *, sink: Tensor | None = None, out: Tensor | None = None, out_lse: Tensor | None = None
) -> Tensor:
    """`cute_topk.merge_attention`, without its checks."""
    out = outs.new_empty(outs.shape[1:]) if out is None else out
    step = max(1, PIECE_ELEMENTS // max(1, outs[:, :1].numel()))
    for first in range(0, len(out), step):
        tokens = slice(first, first + step)
        logs = lses[:, tokens, :, None].double()
        out[tokens], lse = _merge(_Softmax(logs.where(~logs.isinf(), -torch.inf), torch.ones_like(logs), outs[:, tokens])).finish(sink)
        if out_lse is not None:
            out_lse[tokens] = lse.float()
    return out


def _of_kv_head(source: Selected, head: int) -> Selected:
    """A source whose lists or counts differ by KV head, cut down to one of them."""
    cache, own = source.cache, slice(head, head + 1)
    key, rest, value = (None if rows is None else rows[:, :, own] for rows in (*split_pair(cache.key), cache.value))
    key_scale, value_scale = (
        scale if scale is None or scale.numel() == 1 else scale[own] for scale in (cache.key_scale, cache.value_scale)
    )
    keys: Any = key if rest is None else (key, rest)
    return replace(
        source,
        cache=replace(cache, key=keys, value=value, key_scale=key_scale, value_scale=value_scale),
        indices=source.indices[:, head] if source.indices.ndim == 3 else source.indices,
        counts=source.counts[:, head] if source.counts is not None and source.counts.ndim == 2 else source.counts,
    )


def _attend_source(q: Tensor, source: Selected | Window, tokens: Tensor, count: int, scale: float, softcap: float) -> _Softmax:
    """The softmax over one source for some of the `count` tokens, whose queries these are."""
    if isinstance(source, Selected) and (source.indices.ndim == 3 or (source.counts is not None and source.counts.ndim == 2)):
        groups = enumerate(q.chunk(source.cache._keys.shape[2], 1))
        heads = [_attend_source(own, _of_kv_head(source, head), tokens, count, scale, softcap) for head, own in groups]
        return _Softmax(*(torch.cat(parts, 1) for parts in zip(*heads, strict=True)))
    zeros = q.new_zeros(*q.shape[:2], value_width(source.cache))
    softmax = _Softmax(zeros[..., :1] - torch.inf, zeros[..., :1], zeros)
    for positions in _positions(source, tokens):
        page, offset, valid = _locate(source, positions, tokens, count)
        softmax = _join(softmax, _attend(q, *read_rows(source.cache, page, offset), valid, scale, softcap))
    return softmax


def _join(*parts: _Softmax) -> _Softmax:
    return _merge(_Softmax(*map(torch.stack, zip(*parts, strict=True))))


@inference
def sparse_attention(
    q: Tensor | tuple[Tensor, Tensor],
    *sources: Selected | Window,
    scale: float | None = None,
    softcap: float = 0.0,
    sink: Tensor | None = None,
    gate: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_lse: Tensor | None = None,
    out_max: Tensor | None = None,
) -> Tensor:
    """`cute_topk.sparse_attention`, without its checks."""
    parts = [part for part in split_pair(q) if part is not None]
    (count, heads, _), dim = parts[0].shape, sum(part.shape[2] for part in parts)
    scale = dim**-0.5 if scale is None else scale
    out = parts[0].new_empty(count, heads, value_width(sources[0].cache)) if out is None else out
    if count == 0:
        return out
    every_token = torch.arange(count, device=out.device)
    per_position = heads + max(source.cache._keys.shape[2] for source in sources) * dim
    piece = min(PIECE_POSITIONS, max(1, *(_longest(source, every_token) for source in sources)))
    # Matrix products round differently at different batch sizes, so an invariant call takes its tokens one by one.
    step = 1 if batch_invariant else max(1, PIECE_ELEMENTS // (piece * per_position + heads * dim))
    for tokens in every_token.split(step):
        queries = torch.cat([part[tokens] for part in parts], 2).double()
        softmax = _join(*(_attend_source(queries, source, tokens, count, scale, softcap) for source in sources))
        result, lse = softmax.finish(sink)
        out[tokens] = (result if gate is None else result * gate[tokens].double().sigmoid()).to(out.dtype)
        for target, statistic in ((out_lse, lse), (out_max, softmax.row_max[..., 0])):
            if target is not None:
                target[tokens] = statistic.float()
    return out
