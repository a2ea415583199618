"""`sparse_attention`: check the arguments, and choose a kernel."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import jit, reference
from ..kernels.attention import config
from ..kernels.attention.arguments import Arguments, Shape, Sharing, Source, Tiling
from ..kernels.attention.config import Lengths
from ..kernels.contract import Device, Divisor, KernelConfig, Limits, zeros
from ..sources import KVCache, Selected, Window, split_pair, value_width
from . import checks, records, workspace
from .caches import CacheLayout, check_aligned, check_is_cache, checked_cache, is_vector_aligned, paging
from .op import op
from .plans import KernelCall, Work
from .tracing import operator_of

LARGEST_SOFTCAP = 2.0**64  # keeps a score over the cap within float32, and changes no score below 2^52


@dataclass(frozen=True, kw_only=True)
class Attention:
    """`sparse_attention` with queries of this dtype and head count. `caches` has a layout, or a cache to take one from, per source."""

    dtype: torch.dtype
    heads: int
    caches: Sequence[CacheLayout | KVCache]

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.HALVES)
        object.__setattr__(self, "heads", checks.integer("heads", self.heads, 1))
        if not isinstance(self.caches, list | tuple):
            raise TypeError(f"caches must be a list or a tuple, got {type(self.caches).__name__}")
        if not 1 <= len(self.caches) <= 2:
            raise ValueError(f"caches must hold one or two caches, got {len(self.caches)}")
        layouts = tuple(CacheLayout._of(cache, self.dtype) for cache in self.caches)
        object.__setattr__(self, "caches", layouts)
        if len(set(widths := [(layout.dim, layout.value_dim) for layout in layouts])) > 1:
            raise ValueError(f"both caches must have the same dim and value_dim, got {widths[0]} and {widths[1]}")
        for layout in layouts:
            if self.heads % layout.kv_heads:
                raise ValueError(f"heads must be a multiple of the cache's kv_heads, {layout.kv_heads}, got {self.heads}")

    def _shape(self) -> Shape:
        layouts: Any = self.caches
        sources = tuple(layout._storage(self.dtype) for layout in layouts)
        return Shape(checks.dtype_name(self.dtype), self.heads, layouts[0].dim, layouts[0].value_dim, sources)

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]:
        return config.variants(self._shape(), limits)

    def _prepare(self, device: Device) -> None:
        workspace.prepare(device)


@operator_of("sparse_attention", writes=("out", "out_lse", "out_max"))
def _operator(
    q: Tensor,
    sink: Tensor | None,
    tensors: list[Tensor | None],
    formats: list[str],
    value_dims: list[int | None],
    selected: list[bool],
    spans: list[int],
    scale: float | None,
    softcap: float,
    batch_invariant: bool,
    out: Tensor,
    out_lse: Tensor | None,
    q_rest: Tensor | None = None,
    first_key_rest: Tensor | None = None,
    second_key_rest: Tensor | None = None,
    gate: Tensor | None = None,
    out_max: Tensor | None = None,
) -> None:
    """An operator takes no records, so each list has the sources' fields in turn: ten for each in `tensors`."""
    sources: list[Selected | Window] = []
    fields: Any = iter(tensors)
    for format, value_dim, is_selected, span in zip(formats, value_dims, selected, spans, strict=True):
        key, value, key_scale, value_scale, indices, counts, starts, ends, page_table, requests = itertools.islice(fields, 10)
        key = _joined(key, second_key_rest if sources else first_key_rest)
        cache = KVCache(key, value, format=format, value_dim=value_dim, key_scale=key_scale, value_scale=value_scale)
        paged = {"ends": ends, "page_table": page_table, "requests": requests}
        sources.append(Selected(cache, indices, counts=counts, span=span, **paged) if is_selected else Window(cache, starts, **paged))
    options: Any = {"scale": scale, "softcap": softcap, "sink": sink, "gate": gate, "batch_invariant": batch_invariant}
    sparse_attention.prepare(_joined(q, q_rest), *sources, **options, out=out, out_lse=out_lse, out_max=out_max)()


def _joined(first: Tensor, rest: Tensor | None) -> Tensor | tuple[Tensor, Tensor]:
    return first if rest is None else (first, rest)


def _record(arguments: dict[str, Any]) -> None:
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record sparse_attention's list of optional tensors: use torch.compile or torch.export")
    (q, q_rest), tensors, options, key_rests = split_pair(arguments["q"]), [], [], [None, None]
    for number, source in enumerate(_checked_sources(arguments["sources"])):
        cache, selected = source.cache, isinstance(source, Selected)
        key, key_rests[number] = split_pair(cache.key)
        own = (source.indices, source.counts, None) if selected else (None, None, source.starts)
        tensors += [key, cache.value, cache.key_scale, cache.value_scale, *own, source.ends, source.page_table, source.requests]
        options.append((cache.format, cache.value_dim, selected, source.span if selected else 1))
    released = [arguments[name] for name in ("scale", "softcap", "batch_invariant", "out", "out_lse")]
    lists = [list(column) for column in zip(*options, strict=True)]
    _operator(q, arguments["sink"], tensors, *lists, *released, q_rest, *key_rests, arguments["gate"], arguments["out_max"])


def _new_out(q: Any, sources: Sequence[Any]) -> Tensor:
    first = split_pair(q)[0]
    return first.new_empty(first.shape[0], first.shape[1], value_width(_checked_sources(sources)[0].cache))


@op(
    writes=("out", "out_lse", "out_max"),
    reference=reference.sparse_attention,
    new_out=lambda arguments: _new_out(arguments["q"], arguments["sources"]),
    reads_alignment=True,
    operator=_record,
)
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
) -> Work[Tensor]:
    """One softmax over the rows that one or two sources give each token. A token with no rows gets zeros, and an lse of -inf.

    Args:
        q: `[tokens, heads, dim]` in float16 or bfloat16. `dim` is a multiple of 8 up to 1024. A pair such as `(q_latent, q_rope)`
            stands for its concatenation along the channels, and costs no copy.
        sources: One or two of `Selected` and `Window`. Their caches may differ in format, dtype and KV heads.
        scale: Multiplies `q . k`. By default `dim ** -0.5`.
        softcap: If positive, a score becomes `softcap * tanh(score / softcap)`.
        sink: `[heads]`; adds `exp(sink[h])` to the denominator.
        gate: Like the output, which it multiplies by `sigmoid(gate)`.
        batch_invariant: A token's result has the same bits whatever else is in the batch.
        out: `[tokens, heads, value_dim]` in the dtype of `q`. By default a new tensor.
        out_lse: float32 `[tokens, heads]` at any strides, for the natural log of the denominator without the sink.
        out_max: The same, for the largest score.

    Returns:
        `out`.
    """
    query, query_rest = split_pair(q)
    signature = _checked_signature(query, query_rest, _checked_sources(sources))
    shape, tokens, place = signature._shape(), len(query), query.device
    described = [_checked_source(source, tokens, place) for source in sources]
    scale = shape.dim**-0.5 if scale is None else checks.real("scale", scale)
    softcap = checks.real("softcap", softcap, 0.0)
    softcap = softcap and min(max(softcap, 1 / LARGEST_SOFTCAP), LARGEST_SOFTCAP)
    checks.flag("batch_invariant", batch_invariant)
    if sink is not None:
        checks.tensor("sink", sink, checks.SCORES, (shape.heads,), place)
    if gate is not None:
        checks.tensor("gate", gate, (query.dtype,), (tokens, shape.heads, shape.value_dim), place)
        check_aligned("gate", gate)
    out = _new_out(q, sources) if out is None else out
    checks.output("out", out, (query.dtype,), (tokens, shape.heads, shape.value_dim), place)
    check_aligned("out", out)
    for name, statistic in (("out_lse", out_lse), ("out_max", out_max)):
        if statistic is not None:
            checks.output(name, statistic, (torch.float32,), (tokens, shape.heads), place, any_strides=True)

    if tokens == 0:
        return Work(out, [])
    if (device := jit.device_of(query)) is None:
        return Work(out, None)
    signature._variants(device.limits)  # refuses what this GPU cannot serve
    lengths = tuple(Lengths(None if own.indices is None else own.k * own.span.value, own.counts.address is not None) for own in described)
    aligned = all(is_vector_aligned(source.cache) for source in sources)
    choices = config.choose(
        shape, device, tokens, lengths, aligned=aligned, batch_invariant=batch_invariant, room=workspace.MOST_LIST_BYTES
    )
    arguments = Arguments(
        tiling=zeros(Tiling),
        sharing=zeros(Sharing),
        first_token=0,
        query=records.head_tensor(query),
        out=records.head_tensor(out),
        tokens=tokens,
        heads=shape.heads,
        dim=shape.dim,
        value_dim=shape.value_dim,
        scale=scale,
        softcap=softcap,
        softcap_or_scale=softcap or scale,
        first=described[0],
        second=described[1] if len(described) > 1 else zeros(Source),
        sink=records.floats(sink),
        lse=records.head_tensor(out_lse),
        query_rest=records.head_tensor(query_rest),
        query_split=query.shape[2],
        gate=records.head_tensor(gate),
        max=records.head_tensor(out_max),
    )
    return Work(out, [_call(signature, shape, device, arguments, choice) for choice in choices])


def _call(signature: Attention, shape: Shape, device: Device, arguments: Arguments, choice: config.Choice) -> KernelCall:
    """The launch that serves some of the tokens."""
    tiling = choice.config.tiling(shape, len(choice.tokens), choice.cluster)
    arguments = arguments._replace(tiling=tiling, tokens=len(choice.tokens), first_token=choice.tokens.start, sharing=choice.sharing)
    wrap = partial(_with_workspace, device, choice.counters, choice.sharing.slots * config.slot_bytes(shape))
    return KernelCall(signature, choice.config, choice.grid, arguments, choice.cluster, wrap if choice.sharing.spare else None)


def _with_workspace(device: Device, counter_count: int, partial_bytes: int, kernel: jit.Kernel, launch: jit.Launch) -> jit.Launch:
    (words, start), counters, partials = launch, kernel.word_of["sharing.counters"], kernel.word_of["sharing.partials"]

    def acquire_and_start() -> None:
        words[counters], words[partials], _held = workspace.acquire(device, counter_count, partial_bytes)
        start()

    return jit.Launch(words, acquire_and_start)


def _checked_sources(sources: Sequence[Any]) -> Sequence[Any]:
    if not 1 <= len(sources) <= 2:
        raise ValueError(f"sources must be one or two of Selected and Window, got {len(sources)}")
    for source in sources:
        if not isinstance(source, (Selected, Window)):
            raise TypeError(f"sources must be Selected or Window, got {type(source).__name__}")
        check_is_cache(source.cache)
    return sources


def _checked_signature(q: Any, rest: Any, sources: Sequence[Selected | Window]) -> Attention:
    """`rest` is the second tensor of a query that came as a pair."""
    checks.tensor("q", q, checks.HALVES, ("tokens", "heads", "dim"))
    checks.sizes_fit("q", q)
    layouts, dim = [checked_cache(source.cache, q.dtype, q.device) for source in sources], q.shape[2]
    if rest is not None:
        checks.tensor("q[1]", rest, (q.dtype,), (*q.shape[:2], "channels"), q.device)
        checks.channels("the channels of q[0]", dim)
        check_aligned("q[1]", rest)
        dim += rest.shape[2]
    if dim != layouts[0].dim:
        raise ValueError(f"q must have the cache's dim, {layouts[0].dim}, got shape {[*q.shape[:2], dim]}")
    check_aligned("q", q)
    return Attention(dtype=q.dtype, heads=q.shape[1], caches=layouts)


def _head_stride(tensor: Tensor | None, shared_ndim: int) -> int:
    """Of indices or counts, which have one more dimension if each KV head has its own."""
    return records.pitch(tensor, 1) if tensor is not None and tensor.ndim > shared_ndim else 0


def _checked_source(source: Selected | Window, tokens: int, device: torch.device) -> Source:
    cache, indices, counts, starts, k, span = source.cache, None, None, None, 0, 1
    key, key_rest = split_pair(cache.key)
    by_head = (tokens, key.shape[2])
    if isinstance(source, Selected):
        indices, counts = source.indices, source.counts
        checks.tensor("indices", indices, (torch.int32,), (*by_head, "k") if getattr(indices, "ndim", 0) == 3 else (tokens, "k"), device)
        k, span = indices.shape[-1], checks.integer("span", source.span, 1)
        if k * span > checks.INT32_MAX:
            raise ValueError(f"indices and span must select fewer than 2^31 positions, got {k} x {span}")
        if counts is not None:
            shape = by_head if getattr(counts, "ndim", 0) == 2 else (tokens,)
            checks.tensor("counts", counts, checks.INTEGERS, shape, device, any_strides=True)
        checks.per_row("ends", source.ends, tokens, device)
    else:
        starts = source.starts
        for name, bound in (("starts", starts), ("ends", source.ends)):
            checks.tensor(name, bound, checks.INTEGERS, (tokens,), device, any_strides=True)
    pages, page_size = paging(cache)
    return Source(
        indices=indices,
        index_stride=records.pitch(indices),
        k=k,
        span=Divisor.of(span),
        counts=records.per_row(counts),
        starts=records.per_row(starts),
        ends=records.per_row(source.ends),
        table=records.checked_table(source.page_table, source.requests, tokens, device),
        keys=records.paged_tensor(key),
        values=records.paged_tensor(key if cache.value is None else cache.value),
        pages=pages,
        page_size=Divisor.of(page_size),
        kv_heads=key.shape[2],
        key_scale=records.scales(cache.key_scale),
        value_scale=records.scales(cache.key_scale if cache.value is None else cache.value_scale),
        key_rest=records.paged_tensor(key_rest),
        index_head_stride=_head_stride(indices, 2),
        count_head_stride=_head_stride(counts, 1),
    )
