"""SGLang's selection kernels: DeepSelect (`deep_select`), the v2 top-k (`dsv4.topk`) and the block maxima of its two-level indexer."""

import math
import os
from typing import Literal

import torch
from torch import Tensor

from ..jit.devices import is_available
from ..ops import checks
from ..ops.block_max import block_max
from ..ops.topk import indexer_topk
from ..ops.tracing import is_traced
from ._arguments import require_tensors

__all__ = [
    "amax8_varlen",
    "get_input_stride_alignment_bytes",
    "get_output_stride_alignment_bytes",
    "is_deep_select_supported",
    "plan_topk_v2",
    "topk",
    "topk_page_transform",
    "topk_transform_packed_v2",
    "topk_transform_paged_v2",
    "topk_transform_ragged_v2",
]

_BLOCK_SIZE = 8


def get_input_stride_alignment_bytes() -> int:
    """SGLang's own figure, so that a caller's buffers keep their layout. Any alignment is accepted."""
    return 128


def get_output_stride_alignment_bytes() -> int:
    """SGLang's own figure, so that a caller's buffers keep their layout. Any alignment is accepted."""
    return 32


def is_deep_select_supported() -> bool:
    """Whether kernels can run on the current GPU."""
    return is_available()


def topk(
    input: Tensor,
    topk: int,
    *,
    sorted: bool = False,
    begin: Tensor | None = None,
    end: Tensor | None = None,
    indices_type: torch.dtype = torch.int32,
    sorted_index: bool = False,
    hint: Tensor | None = None,
    output_idx: Tensor | None = None,
    output_idx_offset: Tensor | None = None,
    idx_oob_fill_value: int = 2147483647,
    value_oob_fill_value: float = -math.inf,
    return_value: bool = False,
    abort_when_nan_found: bool = False,
) -> tuple[Tensor | None, Tensor]:
    """The top `topk` of each row's first `end` scores, as `(values, indices)`; `values` is None without `return_value`."""
    if begin is not None or hint is not None:
        raise ValueError(f"{'hint' if begin is None else 'begin'} must be None, as in SGLang; cute_topk.indexer_topk has `starts`")
    if sorted and sorted_index:
        raise ValueError("sorted and sorted_index ask for different orders: at most one may be True, got both")
    if return_value and value_oob_fill_value != -math.inf:
        raise ValueError(f"value_oob_fill_value must be -inf, the only value that empty slots get, got {value_oob_fill_value}")
    checks.dtype("indices_type", indices_type, checks.INTEGERS)
    if isinstance(output_idx, Tensor) and output_idx.dtype != indices_type:
        raise TypeError(f"output_idx must be of indices_type, {indices_type}, got {output_idx.dtype}")

    values = _new(input, topk) if return_value else None
    indices = indexer_topk(
        input,
        end,
        topk,
        order="value" if sorted else "index" if sorted_index else None,
        on_nan=_on_nan(abort_when_nan_found),
        offsets=output_idx_offset,
        fill=idx_oob_fill_value,
        out=_new(input, topk, indices_type) if output_idx is None else output_idx,
        out_values=values,
    )
    return values, indices


def topk_page_transform(
    input: Tensor,
    topk: int,
    *,
    page_table: Tensor,
    page_size: int,
    end: Tensor | None = None,
    sorted_index: bool = False,
    output_idx: Tensor | None = None,
    idx_oob_fill_value: int = -1,
    abort_when_nan_found: bool = False,
) -> Tensor:
    """The indices of `topk`, as slots of the row's pages."""
    return indexer_topk(
        input,
        end,
        topk,
        order="index" if sorted_index else None,
        on_nan=_on_nan(abort_when_nan_found),
        page_table=page_table,
        page_size=page_size,
        fill=idx_oob_fill_value,
        out=output_idx,
    )


def plan_topk_v2(seq_lens: Tensor, static_threshold: int = -1, *, out: Tensor | None = None) -> Tensor:
    """An unwritten tensor with the shape of SGLang's plan, for callers that keep and copy one. Nothing is launched."""
    require_tensors(seq_lens=seq_lens)
    return seq_lens.new_empty(seq_lens.shape[0] + 1, 2) if out is None else out


def topk_transform_paged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor | None,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    """Fill `out_page_indices` with the best of each row's first `seq_lens` scores, as slots or, without `page_tables`, as positions.

    `out_raw_indices` gets the positions. The plan in `metadata` and the hint `trigger_at_entry` are not used.
    """
    require_tensors(seq_lens=seq_lens)
    indexer_topk(
        scores,
        seq_lens,
        _k_of("out_page_indices", out_page_indices),
        order=_v2_order(deterministic),
        page_table=page_tables,
        page_size=None if page_tables is None else page_size,
        out=out_page_indices,
        out_positions=out_raw_indices,
    )


def topk_transform_ragged_v2(
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Row r selects among `seq_lens[r]` scores from column `row_starts[r]`, and writes each position plus `out_offsets[r]`."""
    require_tensors(seq_lens=seq_lens, out_offsets=out_offsets)
    k = _k_of("out_indices", out_indices)
    indexer_topk(scores, seq_lens, k, starts=row_starts, order=_v2_order(deterministic), offsets=out_offsets, out=out_indices)


def topk_transform_packed_v2(
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    """Row r selects among `seq_lens[r]` scores from column `row_starts[r]`, and writes their slots in table row `row_to_batch[r]`."""
    require_tensors(seq_lens=seq_lens, page_tables=page_tables, row_starts=row_starts)
    indexer_topk(
        scores,
        seq_lens,
        _k_of("out_page_indices", out_page_indices),
        starts=row_starts,
        order=_v2_order(deterministic),
        page_table=page_tables,
        page_size=page_size,
        requests=row_to_batch,
        out=out_page_indices,
    )


def amax8_varlen(scores: Tensor, seq_lens: Tensor, topk: int = 0, *, max_seqlen: int = 0, out: Tensor | None = None) -> Tensor:
    """The maximum of each block of 8 scores, a row's last being +inf. Rows of at most `topk` blocks are left unwritten."""
    if out is None and max_seqlen != 0:
        if not is_traced():
            max_seqlen = checks.integer("max_seqlen", max_seqlen, 0)
        out = _new(scores, (max_seqlen + _BLOCK_SIZE - 1) // _BLOCK_SIZE, torch.float32)
    return block_max(scores, seq_lens, _BLOCK_SIZE, skip_up_to=topk, out=out)


def _on_nan(abort: bool) -> Literal["abort", "first"]:
    return "abort" if abort else "first"


def _v2_order(deterministic: bool) -> Literal["index"] | None:
    """SGLang's mode 2 gives ties to the lowest position, as an order does. A call may ask for it, or the whole process."""
    return "index" if deterministic or os.environ.get("SGLANG_TOPK_V2_MODE") == "2" else None


def _k_of(name: str, out: Tensor) -> int:
    if not isinstance(out, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(out).__name__}")
    if out.ndim != 2:
        raise ValueError(f"{name} must have shape [rows, k], got {list(out.shape)}")
    return out.shape[1]


def _new(scores: Tensor, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    if not isinstance(scores, Tensor):
        raise TypeError(f"the scores must be a torch.Tensor, got {type(scores).__name__}")
    if not is_traced():
        columns = checks.integer("topk", columns, 1)
    return scores.new_empty((*scores.shape[:1], columns), dtype=dtype)
