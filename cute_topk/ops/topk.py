"""`indexer_topk`: check the arguments, choose a kernel, and give each launch its seed and its workspace."""

import contextlib
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from .. import jit, reference
from ..kernels.contract import Device, Limits
from ..kernels.topk import config
from ..kernels.topk.config import Arguments, OnNan, OutputForm, Outputs, Problem
from . import checks, plans, records, workspace
from .op import op
from .plans import KernelCall, Work

_LARGEST_K, _LARGEST_ORDERED_K = config.LARGEST_K, config.LARGEST_SAMPLED_K
_ON_NAN = {mode.name.lower(): mode.value for mode in OnNan}
_random_bits = random.Random().getrandbits  # seeded by the system, and apart from the application's generator
_overrides: dict[str, Any] = {}  # arguments that a test or a benchmark has fixed


@dataclass(frozen=True, kw_only=True)
class TopK:
    """`indexer_topk` on logits of this dtype. Nothing else about a call needs another kernel."""

    dtype: torch.dtype
    k: int
    order: Literal["index", "value"] | None = None

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.SCORES)
        checks.choice("order", self.order, (None, "index", "value"))
        object.__setattr__(self, "k", checks.integer("k", self.k, 1, _LARGEST_K))
        if self.order is not None and self.k > _LARGEST_ORDERED_K:
            raise ValueError(f"k must be at most {_LARGEST_ORDERED_K} with order={self.order!r}, got {self.k}")

    def _variants(self, limits: Limits) -> tuple[config.TopKConfig, ...]:
        return config.variants(checks.dtype_name(self.dtype), self.k, self.order, limits)

    def _prepare(self, device: Device) -> None:
        workspace.prepare(device)


def new_indices(rows: Tensor, k: int) -> Tensor:
    return rows.new_empty((rows.shape[0], k), dtype=torch.int32)


@op(
    writes=("out", "out_values", "out_positions"),
    reference=reference.indexer_topk,
    new_out=lambda arguments: new_indices(arguments["logits"], arguments["k"]),
)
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
) -> Work[Tensor]:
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
    bounds = records.checked_logits(logits, lens, next_n, compress_ratio, starts, ends)
    signature = TopK(dtype=logits.dtype, k=k, order=order)
    checks.choice("on_nan", on_nan, _ON_NAN)
    out = new_indices(logits, signature.k) if out is None else out
    outputs = checked_outputs(logits, logits.dtype, signature.k, fill, out, out_values, out_positions)
    checks.per_row("offsets", offsets, bounds.rows, logits.device)
    table = records.checked_table(page_table, requests, bounds.rows, logits.device)
    if page_table is not None and offsets is not None:
        raise ValueError("offsets and page_table each map the positions: one of them must be None, got both")
    if (page_table is None) != (page_size is None):
        raise ValueError(f"page_table and page_size must be given together, got only {'page_size' if page_table is None else 'page_table'}")
    page_size = 1 if page_size is None else checks.integer("page_size", page_size, 1)

    if bounds.rows == 0:
        return Work(out, [])
    if (device := jit.device_of(logits)) is None:
        return Work(out, None)
    outputs = outputs._replace(offsets=records.per_row(offsets), table=table, page_size=page_size)
    return Work(out, [topk_call(signature, device, Problem(records.matrix(logits), bounds, signature.k, _ON_NAN[on_nan], outputs))])


def checked_outputs(rows: Tensor, dtype: torch.dtype, k: int, fill: Any, out: Any, values: Any, positions: Any) -> Outputs:
    """Where the selection goes for each row of a checked tensor, with the positions unmapped. `dtype` is the scores'."""
    for name, tensor, dtypes in (
        ("out", out, checks.INTEGERS),
        ("out_values", values, (dtype,)),
        ("out_positions", positions, checks.INTEGERS),
    ):
        if tensor is not None:
            checks.output(name, tensor, dtypes, (len(rows), k), rows.device)
    holds_fill = torch.iinfo(torch.int64 if records.is_wide(out) and (positions is None or records.is_wide(positions)) else torch.int32)
    return Outputs(
        indices=records.matrix(out),
        wide=records.is_wide(out),
        fill=checks.integer("fill", fill, holds_fill.min, holds_fill.max),
        offsets=records.per_row(None),
        table=records.NO_TABLE,
        page_size=1,
        values=records.matrix(values),
        positions=records.matrix(positions),
        wide_positions=records.is_wide(positions),
    )


def topk_call(
    signature: TopK, device: Device, problem: Problem, choice: config.Choice | None = None, bounds_ready: bool = False
) -> KernelCall:
    """The launch for a checked problem. A benchmark may make the `choice` of kernel and grid itself."""
    rows, width = problem.bounds.rows, problem.bounds.width
    choice = choice or config.choose(signature._variants(device.limits), device, rows, width, signature.k, workspace.MOST_LIST_BYTES)
    arguments = Arguments(problem, int(bounds_ready), *_shortcuts(problem), choice.work_limits, seed=0, headers=0, lists=0, trace=0)
    wrap = partial(_with_seed_and_workspace, device, choice.headers(rows), choice.list_bytes)
    return KernelCall(signature, choice.config, choice.grid, arguments._replace(**_overrides), choice.cluster, wrap)


def _with_seed_and_workspace(device: Device, header_count: int, list_bytes: int, kernel: jit.Kernel, launch: jit.Launch) -> jit.Launch:
    (words, start), reseeds = launch, "seed" not in _overrides
    seed, headers, lists = (kernel.word_of[name] for name in ("seed", "headers", "lists"))

    def start_afresh() -> None:
        if reseeds:
            words[seed] = _random_bits(30)
        if list_bytes:
            words[headers], words[lists], _held = workspace.acquire(device, header_count, list_bytes)
        start()

    return jit.Launch(words, start_afresh)


def _shortcuts(problem: Problem) -> tuple[int, int]:
    """`Arguments.plain_lens_step` and `output_form`: found here once, and not by every thread of every launch."""
    bounds, outputs = problem.bounds, problem.outputs
    plain_lens = bounds.lens.address is not None and bounds.starts.address is None and bounds.next_n == bounds.compress_ratio == 1
    step = max(bounds.lens.step, 4) if bounds.rows == 1 else bounds.lens.step
    step = step if plain_lens and bounds.lens.step % 2 == 0 and step < 2**31 else 0
    if (
        outputs.wide
        or outputs.fill != -1
        or any(extra.address is not None for extra in (outputs.offsets, outputs.values, outputs.positions))
    ):
        return step, OutputForm.ANY.value
    if outputs.table.address is None:
        return step, OutputForm.PLAIN.value
    return step, (OutputForm.PAGED if outputs.page_size.bit_count() == 1 else OutputForm.ANY).value


@contextlib.contextmanager
def overriding(**arguments: int) -> Iterator[None]:
    """Fix the `seed`, so that an input can be built against the sample, or the address of a zeroed `trace` for the launches' `Event`s."""
    plans.cache.clear()
    _overrides.update(arguments)
    try:
        yield
    finally:
        plans.cache.clear()
        _overrides.clear()
