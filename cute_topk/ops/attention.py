"""`sparse_attention`: check the arguments, choose a kernel, launch it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from ..kernels.attention import config
from ..kernels.attention.arguments import Arguments, Source
from ..kernels.common.arguments import PageTable
from ..kernels.contract import Device, PagedTensor, PerRow, Scales
from ..reference import attention as reference
from ..signatures import Attention
from ..sources import Selected, Window, value_width
from . import checks, library
from .caches import cache_fields, cache_from, check_aligned, checked_cache, is_vector_aligned, paging, rows_of, scales_of
from .plans import NO_PLAN, pitch
from .prepared import KernelCall, heads_of, integers, nothing, prepare

# A call travels as two flat lists, which both the plans and an operator can take: its own entries, then each source's.
CALL_TENSORS, CALL_OPTIONS = 4, 3
SOURCE_TENSORS, SOURCE_OPTIONS = 10, 4
LARGEST_SOFTCAP = 2.0**64  # keeps a score over the cap within float32, and changes no score below 2^52

_NO_COLUMN, _NO_ROWS, _NO_SCALES = PerRow(0, 0), PagedTensor(0, 0, 0, 0), Scales(0, 0, 0)
_NO_TABLE = PageTable(0, 0, 0, 0, 0, _NO_COLUMN)
_NO_SOURCE = Source(0, 0, 0, 0, _NO_COLUMN, _NO_COLUMN, _NO_COLUMN, _NO_TABLE, _NO_ROWS, _NO_ROWS, 0, 0, 0, _NO_SCALES, _NO_SCALES)


def sparse_attention(
    q: Tensor,
    *sources: Selected | Window,
    scale: float | None = None,
    softcap: float = 0.0,
    sink: Tensor | None = None,
    batch_invariant: bool = False,
    out: Tensor | None = None,
    out_lse: Tensor | None = None,
) -> Tensor:
    """One softmax over the rows that one or two sources give each token. A token with no rows gets zeros, and an lse of -inf.

    Args:
        q: `[tokens, heads, dim]` in float16 or bfloat16. `dim` is a multiple of 8 up to 1024.
        sources: One or two of `Selected` and `Window`. Their caches may differ in format, dtype and KV heads.
        scale: Multiplies `q . k`. By default `dim ** -0.5`.
        softcap: If positive, a score becomes `softcap * tanh(score / softcap)`.
        sink: `[heads]`; adds `exp(sink[h])` to the denominator. Any dtype but float32 costs a conversion.
        batch_invariant: A token's result has the same bits whatever else is in the batch.
        out: `[tokens, heads, value_dim]` in the dtype of `q`. By default a new tensor.
        out_lse: float32 `[tokens, heads]` at any strides, for the natural log of the denominator without the sink.

    Returns:
        `out`.
    """
    tensors, options = _source_fields(sources)
    if out is None:
        out = _new_out(q, sources)
    sink = float32_sink(sink)
    if is_compiling():
        by_option = [options[i::SOURCE_OPTIONS] for i in range(SOURCE_OPTIONS)]
        _operator(q, sink, tensors, *by_option, scale, softcap, batch_invariant, out, out_lse)
    else:
        prepare(_plan, (q, sink, out, out_lse, *tensors), (scale, softcap, batch_invariant, *options))()
    return out


def prepare_attention(
    q: Tensor, sources: Sequence[Selected | Window], scale: float | None, softcap: float, sink: Tensor | None, out: Tensor
) -> Callable[[], Any]:
    """`sparse_attention`, checked and compiled but not yet run."""
    tensors, options = _source_fields(sources)
    return prepare(_plan, (q, sink, out, None, *tensors), (scale, softcap, False, *options))


def float32_sink(sink: Any) -> Any:
    """Anything but a 16-bit tensor is left to the checks."""
    return sink.float() if isinstance(sink, Tensor) and sink.dtype in checks.HALVES else sink


def _new_out(q: Tensor, sources: Sequence[Selected | Window]) -> Tensor:
    try:
        return q.new_empty(q.shape[0], q.shape[1], value_width(sources[0].cache))
    except (*NO_PLAN, IndexError):
        _checked_signature(q, sources)  # says which argument is at fault
        raise


def _source_fields(sources: Sequence[Any]) -> tuple[list[Any], list[Any]]:
    if not 1 <= len(sources) <= 2:
        raise ValueError(f"sources must be one or two of Selected and Window, got {len(sources)}")
    tensors: list[Any] = []
    options: list[Any] = []
    for source in sources:
        if not isinstance(source, (Selected, Window)):
            raise TypeError(f"sources must be Selected or Window, got {type(source).__name__}")
        cache_tensors, cache_options = cache_fields(source.cache)
        if isinstance(source, Selected):
            tensors += (*cache_tensors, source.indices, source.counts, None, source.ends, source.page_table, source.requests)
            options += (*cache_options, True, source.span)
        else:
            tensors += (*cache_tensors, None, None, source.starts, source.ends, source.page_table, source.requests)
            options += (*cache_options, False, 1)
    return tensors, options


def _source_from(tensors: Sequence[Any], options: Sequence[Any]) -> Selected | Window:
    *cache_tensors, indices, counts, starts, ends, page_table, requests = tensors
    *cache_options, selected, span = options
    cache = cache_from(*cache_tensors, *cache_options)
    if selected:
        return Selected(cache, indices, counts=counts, span=span, ends=ends, page_table=page_table, requests=requests)
    return Window(cache, starts, ends, page_table=page_table, requests=requests)


def _checked_signature(q: Any, sources: Sequence[Selected | Window]) -> Attention:
    checks.tensor("q", q, checks.HALVES, ("tokens", "heads", "dim"))
    checks.sizes_fit("q", q)
    layouts = [checked_cache(source.cache, q.dtype, q.device) for source in sources]
    if q.shape[2] != layouts[0].dim:
        raise ValueError(f"q must have the cache's dim, {layouts[0].dim}, got shape {list(q.shape)}")
    check_aligned("q", q)
    return Attention(dtype=q.dtype, heads=q.shape[1], caches=layouts)


def _checked_source(source: Selected | Window, tokens: int, device: torch.device) -> Source:
    indices, counts, starts, k, span = None, None, None, 0, 1
    if isinstance(source, Selected):
        checks.tensor("indices", source.indices, (torch.int32,), (tokens, "k"), device)
        indices, counts, k, span = source.indices, source.counts, source.indices.shape[1], checks.integer("span", source.span, 1)
        if k * span > checks.INT32_MAX:
            raise ValueError(f"indices and span must select fewer than 2^31 positions, got {k} x {span}")
        checks.per_row("counts", counts, tokens, device)
        checks.per_row("ends", source.ends, tokens, device)
    else:
        starts = source.starts
        for name, bound in (("starts", starts), ("ends", source.ends)):
            checks.tensor(name, bound, checks.INTEGERS, (tokens,), device, any_strides=True)
    cache, table = source.cache, source.page_table
    tokens_per_row = checks.page_table(table, source.requests, tokens, device)
    paged = (
        _NO_TABLE
        if table is None
        else PageTable(table, pitch(table), len(table), table.shape[1], tokens_per_row, integers(source.requests))
    )
    pages, page_size = paging(cache)
    return Source(
        indices=indices,
        index_stride=pitch(indices),
        k=k,
        span=span,
        counts=integers(counts),
        starts=integers(starts),
        ends=integers(source.ends),
        table=paged,
        keys=rows_of(cache.key),
        values=rows_of(cache.key if cache.value is None else cache.value),
        pages=pages,
        page_size=page_size,
        kv_heads=cache.key.shape[2],
        key_scale=scales_of(cache.key_scale),
        value_scale=scales_of(cache.key_scale if cache.value is None else cache.value_scale),
    )


def _plan(device: Device | None, tensors: Sequence[Any], options: Sequence[Any]) -> KernelCall | Callable[[], Any]:
    (q, sink, out, out_lse), tensors = tensors[:CALL_TENSORS], tensors[CALL_TENSORS:]
    (scale, softcap, batch_invariant), options = options[:CALL_OPTIONS], options[CALL_OPTIONS:]
    sources = [
        _source_from(tensors[i * SOURCE_TENSORS :][:SOURCE_TENSORS], options[i * SOURCE_OPTIONS :][:SOURCE_OPTIONS])
        for i in range(len(options) // SOURCE_OPTIONS)
    ]
    signature = _checked_signature(q, sources)
    shape, tokens = signature._shape(), len(q)
    records = [_checked_source(source, tokens, q.device) for source in sources]
    scale = shape.dim**-0.5 if scale is None else checks.real("scale", scale)
    softcap = checks.real("softcap", softcap, 0.0) and min(max(float(softcap), 1 / LARGEST_SOFTCAP), LARGEST_SOFTCAP)
    checks.flag("batch_invariant", batch_invariant)
    if sink is not None:
        checks.tensor("sink", sink, checks.SCORES, (shape.heads,), q.device)
    checks.output("out", out, (q.dtype,), (tokens, shape.heads, shape.value_dim), q.device)
    check_aligned("out", out)
    if out_lse is not None:
        checks.output("out_lse", out_lse, (torch.float32,), (tokens, shape.heads), q.device, any_strides=True)

    if tokens == 0:
        return nothing
    if device is None:
        results = {"out": out, "out_lse": out_lse}
        return partial(
            reference.sparse_attention, q, *sources, scale=scale, softcap=softcap, sink=sink, batch_invariant=batch_invariant, **results
        )
    signature._variants(device.limits)  # refuses what this GPU cannot serve
    positions = tuple(None if record.indices is None else record.k * record.span for record in records)
    aligned = all(is_vector_aligned(source.cache) for source in sources)
    choice = config.choose(shape, device, tokens, positions, aligned=aligned, batch_invariant=batch_invariant)
    arguments = Arguments(
        query=heads_of(q),
        out=heads_of(out),
        tokens=tokens,
        heads=shape.heads,
        dim=shape.dim,
        value_dim=shape.value_dim,
        scale=scale,
        softcap=softcap,
        first=records[0],
        second=records[1] if len(records) > 1 else _NO_SOURCE,
        sink=sink,
        lse=heads_of(out_lse),
    )
    return KernelCall(signature, *choice, arguments)


def _run_compiled(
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
) -> None:
    options = [option for source in zip(formats, value_dims, selected, spans, strict=True) for option in source]
    prepare(_plan, (q, sink, out, out_lse, *tensors), (scale, softcap, batch_invariant, *options))()


_operator = library.define(
    "sparse_attention",
    "Tensor q, Tensor? sink, Tensor?[] tensors, str[] formats, int?[] value_dims, bool[] selected, int[] spans, "
    "float? scale, float softcap, bool batch_invariant, Tensor(a!) out, Tensor(b!)? out_lse",
    _run_compiled,
)
