"""`indexer_topk`: check the arguments once for each combination of layouts and options, then launch.

This is `prepared.prepare` written out for one operation. The kernel can take less time than the call, so a microsecond here counts.
"""

from collections.abc import Callable, Hashable
from threading import get_ident
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import jit
from ..kernels.contract import Device
from ..kernels.topk.arguments import OnNan, Outputs, Problem
from ..reference import topk as reference
from ..signatures import TopK
from . import checks, library, topk_launch
from .plans import NO_PLAN, is_wide, layout, layout_test, pitch, remember
from .prepared import integers
from .windows import checked_windows, matrix

_ON_NAN = {mode.name.lower(): mode.value for mode in OnNan}
_LOGITS, _LENS, _STARTS, _ENDS = topk_launch.words_of(*(f"problem.windows.{name}" for name in ("logits", "lens", "starts", "ends")))
_OUT, _OFFSETS, _TABLE, _REQUESTS, _VALUES, _POSITIONS = topk_launch.words_of(
    *(f"problem.outputs.{name}" for name in ("indices", "offsets", "table", "requests", "values", "positions"))
)
_ONE, _MINUS_ONE = 1, -1  # Python keeps one copy of each, and `is` tells them from 1.0 and True


class _Plan(NamedTuple):
    launch: jit.Launch
    fits: Callable[..., bool]
    device: Device


_plans: dict[Hashable, _Plan] = {}  # by `_key`, and the latest also by its options alone


def indexer_topk(
    logits: Tensor,
    lens: Tensor | None,
    k: int,
    *,
    next_n: int = 1,
    compress_ratio: int = 1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    order: Literal["index", "value"] | None = None,
    on_nan: Literal["largest", "first", "abort"] = "largest",
    offsets: Tensor | None = None,
    page_table: Tensor | None = None,
    page_size: int | None = None,
    requests: Tensor | None = None,
    fill: int = -1,
    out: Tensor | None = None,
    out_values: Tensor | None = None,
    out_positions: Tensor | None = None,
) -> Tensor:
    """The positions of each row's `k` largest scores, exactly. A shorter row gives all its positions, then `fill`.

    Args:
        logits: `[rows, width]` in float32, bfloat16 or float16.
        lens: `[rows / next_n]`, where row r has `(lens[r // next_n] - next_n + r % next_n + 1) // compress_ratio` scores; or
            `[rows / next_n, next_n]`, each entry `// compress_ratio`; or None, for rows that reach `ends` or the width.
        k: 1 to 16384, or to 4096 with an `order`.
        next_n: Rows per request, under speculative decoding.
        compress_ratio: Tokens per score.
        starts: `[rows]`, the column where each row's scores begin. Positions count from there.
        ends: `[rows]`, the column before which they end. Only with `lens=None`.
        order: Ascending positions (`"index"`) or descending scores (`"value"`); with either, ties go to the lowest position.
        on_nan: NaN is the `"largest"` score; or a row longer than k that holds one selects its `"first"` position in every
            slot; or such a row makes the call `"abort"`, which ends the CUDA context.
        offsets: `[rows]`, added to each selected position.
        page_table: int32 `[n, pages]`; position i becomes `table[i // page_size] * page_size + i % page_size`.
        page_size: Positions per page.
        requests: `[rows]`, each row's table row. By default `r // (rows / n)`.
        fill: Marks an empty slot, a missing page, or a result that `out` cannot hold.
        out: int32 or int64 `[rows, k]`. By default a new int32 tensor.
        out_values: `[rows, k]` in the dtype of `logits`, for the selected scores; -inf in empty slots.
        out_positions: int32 or int64 `[rows, k]`, for the positions before `offsets` or `page_table`.

    Returns:
        `out`.
    """
    if is_compiling():
        k = k if isinstance(k, int) else int(k)  # a NumPy integer is traced as a tensor
        out = _new_out(logits, k) if out is None else out
        _operator(
            logits, lens, k, next_n, compress_ratio, starts, ends, order, on_nan,
            offsets, page_table, page_size, requests, fill, out, out_values, out_positions,
        )  # fmt: skip
        return out

    # Layer after layer makes the same call. So the plan that these options last had is tried first, on a quicker test than its key.
    options: Any = None
    usual: tuple[Tensor, ...] = (logits,) if lens is None else (logits, lens)
    if out is not None:
        usual += (out,)
    if page_table is not None:
        usual += (page_table,)
    try:
        # The types are here because 1.0 and True equal 1. What is left at its default takes no room.
        options = (
            get_ident(), k, type(k), order, on_nan, lens is None, out is None,
            page_table is page_size is None or (page_table is None, page_size, type(page_size)),
            starts is ends is offsets is requests is out_values is out_positions is None
            or tuple(map(layout, (starts, ends, offsets, requests, out_values, out_positions))),
            (next_n is compress_ratio is _ONE and fill is _MINUS_ONE)
            or (next_n, compress_ratio, fill, type(next_n), type(compress_ratio), type(fill)),
        )  # fmt: skip
        plan = _plans.get(options)
        if plan is None or not plan.fits(*usual) or plan.device is not jit.device_of(logits):
            plan = _plans.get(_key(options, usual))
            if plan is not None:
                remember(_plans, options, plan)
    except NO_PLAN:
        plan = None
    if plan is None:
        windows = checked_windows(logits, lens, next_n, compress_ratio, starts, ends)
        signature = TopK(dtype=logits.dtype, k=k, order=order)
        checks.choice("on_nan", on_nan, _ON_NAN)
        outputs = _checked_outputs(logits, signature.k, offsets, page_table, page_size, requests, fill, out, out_values, out_positions)
        device = jit.device_of(logits)
        if windows.rows == 0:
            return _new_out(logits, k) if out is None else out
        if device is None:
            return reference.indexer_topk(
                logits, lens, k, next_n=next_n, compress_ratio=compress_ratio, starts=starts, ends=ends, order=order, on_nan=on_nan,
                offsets=offsets, page_table=page_table, page_size=page_size, requests=requests, fill=fill,
                out=out, out_values=out_values, out_positions=out_positions,
            )  # fmt: skip
        launch = topk_launch.plan(signature, device, Problem(windows, signature.k, _ON_NAN[on_nan], outputs))
        plan = _Plan(launch, layout_test(usual), device)
        remember(_plans, _key(options, usual), plan)
        remember(_plans, options, plan)

    if out is None:
        out = _new_out(logits, k)
    words, start = plan.launch
    words[_LOGITS] = logits.data_ptr()
    words[_OUT] = out.data_ptr()
    if lens is not None:
        words[_LENS] = lens.data_ptr()
    if starts is not None:
        words[_STARTS] = starts.data_ptr()
    if ends is not None:
        words[_ENDS] = ends.data_ptr()
    if offsets is not None:
        words[_OFFSETS] = offsets.data_ptr()
    if page_table is not None:
        words[_TABLE] = page_table.data_ptr() or words[_OUT]  # an empty table is never read, but 0 would mean that there is none
    if requests is not None:
        words[_REQUESTS] = requests.data_ptr()
    if out_values is not None:
        words[_VALUES] = out_values.data_ptr()
    if out_positions is not None:
        words[_POSITIONS] = out_positions.data_ptr()
    start()
    return out


def _key(options: Hashable, tensors: tuple[Tensor, ...]) -> Hashable:
    """A plan keeps its device alive, so the id cannot pass to another. Its `fits` holds only in the mode that it was made in."""
    return options, id(jit.device_of(tensors[0])), torch.is_inference_mode_enabled(), *map(layout, tensors)


def _new_out(logits: Tensor, k: int) -> Tensor:
    return logits.new_empty((logits.shape[0], k), dtype=torch.int32)


def _checked_outputs(
    logits: Tensor, k: int, offsets: Any, table: Any, page_size: Any, requests: Any, fill: Any, out: Any, values: Any, positions: Any
) -> Outputs:
    rows, device = len(logits), logits.device
    for name, tensor, dtypes in (
        ("out", out, checks.INTEGERS),
        ("out_values", values, (logits.dtype,)),
        ("out_positions", positions, checks.INTEGERS),
    ):
        if tensor is not None:
            checks.output(name, tensor, dtypes, (rows, k), device)
    holds_fill = torch.iinfo(torch.int64 if is_wide(out) and (positions is None or is_wide(positions)) else torch.int32)
    fill = checks.integer("fill", fill, holds_fill.min, holds_fill.max)

    checks.per_row("offsets", offsets, rows, device)
    rows_per_request = checks.page_table(table, requests, rows, device)
    if table is not None and offsets is not None:
        raise ValueError("offsets and page_table each map the positions: one of them must be None, got both")
    if (table is None) != (page_size is None):
        raise ValueError(f"page_table and page_size must be given together, got only {'page_size' if table is None else 'page_table'}")
    table_rows, table_width = (0, 0) if table is None else table.shape
    return Outputs(
        indices=matrix(out)._replace(pitch=k * torch.int32.itemsize if out is None else pitch(out)),
        wide=is_wide(out),
        fill=fill,
        offsets=integers(offsets),
        table=matrix(table),
        table_rows=table_rows,
        table_width=table_width,
        page_size=1 if table is None else checks.integer("page_size", page_size, 1),
        rows_per_request=rows_per_request,
        requests=integers(requests),
        values=matrix(values),
        positions=matrix(positions),
        wide_positions=is_wide(positions),
    )


_operator = library.define(
    "indexer_topk",
    "Tensor logits, Tensor? lens, SymInt k, SymInt next_n, SymInt compress_ratio, Tensor? starts, Tensor? ends, str? order, str on_nan, "
    "Tensor? offsets, Tensor? page_table, SymInt? page_size, Tensor? requests, SymInt fill, "
    "Tensor(a!) out, Tensor(b!)? out_values, Tensor(c!)? out_positions",
    library.by_position(indexer_topk),
)
