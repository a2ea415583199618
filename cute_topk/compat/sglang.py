"""SGLang's DeepSelect top-k (`kernels.ops.attention.deep_select`) and the block maxima of its two-level indexer."""

import math
from typing import Literal

import torch
from torch import Tensor

from ..jit.devices import is_available
from ..ops import checks
from ..ops.block_max import block_max
from ..ops.topk import indexer_topk
from ..ops.tracing import is_traced

__all__ = [
    "amax8_varlen",
    "get_input_stride_alignment_bytes",
    "get_output_stride_alignment_bytes",
    "is_deep_select_supported",
    "topk",
    "topk_page_transform",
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


def amax8_varlen(scores: Tensor, seq_lens: Tensor, topk: int = 0, *, max_seqlen: int = 0, out: Tensor | None = None) -> Tensor:
    """The maximum of each block of 8 scores, a row's last being +inf. Rows of at most `topk` blocks are left unwritten."""
    if out is None and max_seqlen != 0:
        if not is_traced():
            max_seqlen = checks.integer("max_seqlen", max_seqlen, 0)
        out = _new(scores, (max_seqlen + _BLOCK_SIZE - 1) // _BLOCK_SIZE, torch.float32)
    return block_max(scores, seq_lens, _BLOCK_SIZE, skip_up_to=topk, out=out)


def _on_nan(abort: bool) -> Literal["abort", "first"]:
    return "abort" if abort else "first"


def _new(scores: Tensor, columns: int, dtype: torch.dtype | None = None) -> Tensor:
    if not isinstance(scores, Tensor):
        raise TypeError(f"the scores must be a torch.Tensor, got {type(scores).__name__}")
    if not is_traced():
        columns = checks.integer("topk", columns, 1)
    return scores.new_empty((*scores.shape[:1], columns), dtype=dtype)
