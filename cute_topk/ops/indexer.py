"""`indexer_logits` and `indexer_select`: check the arguments, and score the rows, for a selection as many at a time as fit."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from .. import jit, reference
from ..kernels.common.arguments import RowBounds
from ..kernels.contract import Device, KernelConfig, Limits, Matrix, PerRow
from ..kernels.indexer import config
from ..kernels.indexer.arguments import Problem
from ..kernels.topk import config as selection
from ..reference.indexer import logits_by_key as reference_by_key
from ..sources import IndexCache, key_capacity
from . import checks, records, topk, workspace
from .index_cache import E4M3, KEY_DTYPES, IndexLayout, checked_index_cache, index_keys, kind_of
from .indexer_launch import Scoring
from .op import op
from .plans import KernelCall, Offset, Work

SCRATCH_BYTES = 244 << 20  # of scores at a time; with the top-k's workspace and the allocator's rounding, under 256 MiB
ROW_ALIGNMENT = 32  # scores: each row of the scratch begins a cache line
RESOLVED_BYTES = 12  # for each row: its length, its start and its request


@dataclass(frozen=True, kw_only=True)
class Indexer:
    """`indexer_logits` with queries of this dtype and head count, and with a `k` also `indexer_select`.

    `cache` is a layout, or a cache to take one from.
    """

    dtype: torch.dtype
    heads: int
    cache: IndexLayout | IndexCache
    k: int | None = None
    order: Literal["index", "value"] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "cache", layout := IndexLayout._of(self.cache))
        checks.dtype("dtype", self.dtype, _query_dtypes(layout))
        object.__setattr__(self, "heads", checks.integer("heads", self.heads, 1, config.MOST_HEADS))
        if self.k is not None:
            object.__setattr__(self, "k", self._top_k().k)
        elif self.order is not None:
            raise ValueError(f"order is for a selection, so it must be None with k=None, got {self.order!r}")

    def _top_k(self) -> topk.TopK:
        assert self.k is not None
        return topk.TopK(dtype=torch.float32, k=self.k, order=self.order)

    def _scorers(self, limits: Limits) -> tuple[tuple[config.HopperConfig, ...], tuple[config.PortableConfig, ...]]:
        layout = IndexLayout._of(self.cache)
        shape = kind_of(self.dtype), layout._kind, self.heads, layout.dim, limits
        return config.hopper_variants(*shape), config.portable_variants(*shape)

    def _variants(self, limits: Limits) -> tuple[KernelConfig, ...]:
        hopper, portable = self._scorers(limits)
        return (*hopper, *portable, *(() if self.k is None else self._top_k()._variants(limits)))

    def _prepare(self, device: Device) -> None:
        if self.k is not None:
            workspace.prepare(device)


def _query_dtypes(layout: IndexLayout) -> tuple[torch.dtype, ...]:
    return KEY_DTYPES if layout.dtype == E4M3 else (layout.dtype,)


def _new_logits(q: Tensor, cache: IndexCache, page_table: Tensor | None) -> Tensor:
    return q.new_empty(q.shape[0], key_capacity(cache, page_table), dtype=torch.float32)


@op(
    writes=("out",),
    reference=reference.indexer_logits,
    new_out=lambda arguments: _new_logits(arguments["q"], arguments["cache"], arguments["page_table"]),
    reads_alignment=True,
)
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
) -> Work[Tensor]:
    """Score each row's keys: `scale[j] * sum over h of weights[r, h] * relu(q[r, h] . key[j])`. Decode and prefill are the same call.

    Args:
        q: `[rows, heads, dim]` in the keys' type, with 1 to 128 heads. Against e4m3 keys it may also have 16 bits: each head is
            then quantised as `append_index` quantises a key.
        weights: `[rows, heads]` in float32, bfloat16 or float16, or None for ones.
        cache: The keys.
        lens, next_n, compress_ratio, starts, ends: Each row's keys, as `indexer_topk` takes its scores. Column c is key `start + c`.
        page_table: int32 `[n, pages]`. With it keys are logical, and without it slots. A key on a missing page scores -inf.
        requests: `[rows]`, each row's table row. By default `r // (rows / n)`.
        relu: False sums the dot products as they are.
        out: float32 `[rows, width]`; rows are cut to the width. By default a new tensor, as wide as the table or the cache has keys.
            Columns past a row's length are left unwritten.

    Returns:
        `out`.
    """
    signature, problem = _checked_problem(q, weights, cache, lens, next_n, compress_ratio, starts, ends, page_table, requests)
    checks.flag("relu", relu)
    out = _new_logits(q, cache, page_table) if out is None else out
    return _score_into(out, signature, problem._replace(least_dot=0.0 if relu else -torch.inf))


@op(writes=("out",), reference=reference_by_key, reads_alignment=True)
def logits_by_key(q: Tensor, weights: Tensor | None, cache: IndexCache, starts: Tensor, ends: Tensor, out: Tensor) -> Work[Tensor]:
    """`indexer_logits` with key j in column j, wherever a row starts, as DeepGEMM has it. `out` has a column for each key."""
    signature, problem = _checked_problem(q, weights, cache, None, 1, 1, starts, ends, None, None)
    checks.tensor("out", out, (torch.float32,), (len(q), problem.width), q.device)
    return _score_into(out, signature, problem._replace(by_key=1))


def _score_into(out: Tensor, signature: Indexer, problem: Problem) -> Work[Tensor]:
    q, bounds = problem.query.address, problem.bounds
    checks.output("out", out, (torch.float32,), (len(q), "width"), q.device)
    checks.sizes_fit("out", out)
    if out.numel() == 0:
        return Work(out, [])
    if (device := jit.device_of(q)) is None:
        return Work(out, None)
    problem = problem._replace(out=records.matrix(out), width=out.shape[1], bounds=bounds._replace(width=max(bounds.width, out.shape[1])))
    scoring = Scoring(signature, *signature._scorers(device.limits), device, problem)
    return Work(out, [scoring.call(range(scoring.groups), problem)])


@op(
    writes=("out", "out_values"),
    reference=reference.indexer_select,
    new_out=lambda arguments: topk.new_indices(arguments["q"], arguments["k"]),
    reads_alignment=True,
)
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
    order: Literal["index", "value"] | None = None,
    as_slots: bool = False,
    fill: int = -1,
    out: Tensor | None = None,
    out_values: Tensor | None = None,
) -> Work[Tensor]:
    """The positions of each row's `k` best keys, exactly, by the scores of `indexer_logits`. It takes at most 256 MiB of scratch.

    Args:
        q, weights, cache, lens, next_n, compress_ratio, starts, ends, page_table, requests: As for `indexer_logits`.
        k, order, fill, out: As for `indexer_topk`. Positions count from a row's start.
        as_slots: Give each key's slot in the cache, `page * page_size + offset`, in place of its position.
        out_values: float32 `[rows, k]`, for the selected scores; -inf in empty slots.

    Returns:
        `out`.
    """
    signature, problem = _checked_problem(q, weights, cache, lens, next_n, compress_ratio, starts, ends, page_table, requests)
    signature = Indexer(dtype=q.dtype, heads=signature.heads, cache=signature.cache, k=checks.integer("k", k, 1), order=order)
    k = signature._top_k().k
    checks.flag("as_slots", as_slots)
    out = topk.new_indices(q, k) if out is None else out
    outputs = topk.checked_outputs(q, torch.float32, k, fill, out, out_values, None)
    pitch = 4 * (problem.width + -problem.width % ROW_ALIGNMENT)
    if (most_rows := SCRATCH_BYTES // (pitch + RESOLVED_BYTES)) == 0:
        name = "cache" if page_table is None else "page_table"
        raise ValueError(f"{name} must have room for at most 63,000,000 keys a row, whose scores fill the scratch, got {problem.width}")

    if len(q) == 0:
        return Work(out, [])
    if (device := jit.device_of(q)) is None:
        return Work(out, None)
    scoring = Scoring(signature, *signature._scorers(device.limits), device, problem, most_rows)
    portions = scoring.portions(most_rows)
    height = max(len(scoring.rows_of(groups)) for groups in portions)
    logits, resolved = q.new_empty(height, pitch // 4, dtype=torch.float32), q.new_empty(3, height, dtype=torch.int32)
    skip_up_to = k if out_values is None and order != "value" else 0
    problem = problem._replace(out=records.matrix(logits), resolved=records.matrix(resolved), skip_up_to=skip_up_to)
    calls = []
    for groups in portions:
        calls += [scoring.call(groups, problem), _select(signature, device, problem, outputs, scoring.rows_of(groups), as_slots)]
    return Work(out, calls)


def _select(signature: Indexer, device: Device, problem: Problem, outputs: selection.Outputs, rows: range, as_slots: bool) -> KernelCall:
    """The top-k of some rows that have just been scored.

    Where the caller's bounds describe the scratch too, it reads them while the scoring still runs. Otherwise it takes them as the
    scoring kernel resolved them.
    """

    def from_first_row(matrix: Matrix) -> Matrix:
        return matrix if matrix.address is None else matrix._replace(address=Offset(matrix.address, rows.start * matrix.pitch))

    lens, starts, requests = (PerRow(Offset(problem.resolved.address, number * problem.resolved.pitch), 4) for number in range(3))
    outputs, absent = (
        outputs._replace(indices=from_first_row(outputs.indices), values=from_first_row(outputs.values)),
        records.per_row(None),
    )
    if as_slots and problem.bounds.starts.address is not None:
        outputs = outputs._replace(offsets=starts)
    if as_slots and problem.table.address is not None:
        outputs = outputs._replace(table=problem.table._replace(requests=requests), page_size=problem.keys.page_size)
    top_k, ready = signature._top_k(), len(rows) == problem.bounds.rows and problem.bounds.starts.address is None
    bounds = problem.bounds if ready else RowBounds(len(rows), problem.width, lens, absent, absent, 1, -1, 1)
    own = selection.Problem(problem.out, bounds, top_k.k, selection.OnNan.LARGEST.value, outputs)
    return topk.topk_call(top_k, device, own, bounds_ready=ready)._replace(signature=signature)


def _checked_problem(
    q: Any, weights: Any, cache: Any, lens: Any, next_n: Any, compress_ratio: Any, starts: Any, ends: Any, page_table: Any, requests: Any
) -> tuple[Indexer, Problem]:
    """The arguments that all three operations share. The problem has no output yet, and is as wide as a row can have keys."""
    checks.tensor("q", q, KEY_DTYPES, ("rows", "heads", "dim"))
    checks.sizes_fit("q", q)
    layout, (rows, heads, dim) = checked_index_cache(cache, q.device), q.shape
    checks.dtype(f"q, with keys of {layout.dtype},", q.dtype, _query_dtypes(layout))
    if dim != layout.dim or not 1 <= heads <= config.MOST_HEADS:
        raise ValueError(f"q must have shape [rows, 1 to {config.MOST_HEADS} heads, {layout.dim}] for this cache, got {list(q.shape)}")
    if weights is not None:
        checks.tensor("weights", weights, checks.SCORES, (rows, heads), q.device)
    table, capacity = records.checked_table(page_table, requests, rows, q.device), key_capacity(cache, page_table)
    if capacity > checks.INT32_MAX:
        raise ValueError(f"page_table must cover fewer than 2^31 keys, got {table.width} pages of {cache.keys.shape[1]}")
    problem = Problem(
        query=records.head_tensor(q),
        weights=records.floats(weights),
        weight_stride=0 if weights is None else weights.stride(0),
        heads=heads,
        least_dot=0.0,
        keys=index_keys(cache),
        table=table,
        bounds=records.checked_bounds("q", q, capacity, lens, next_n, compress_ratio, starts, ends),
        out=records.matrix(None),
        first_row=0,
        width=capacity,
        by_key=0,
        skip_up_to=0,
        resolved=records.matrix(None),
    )
    return Indexer(dtype=q.dtype, heads=heads, cache=layout), problem
