"""From tensors to the records that kernels take. A record holds the tensor itself, or None, where a kernel wants an address."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.common.arguments import PageTable, RowBounds
from ..kernels.contract import FLOAT_DTYPES, Floats, HeadTensor, Matrix, PagedTensor, PerRow, Scales
from . import checks
from .plans import VECTOR_BYTES

NO_TABLE = PageTable(None, 0, 0, 0, 1, PerRow(None, 0))


def pitch(tensor: Tensor | None, dimension: int = 0) -> int:
    """A stride in bytes."""
    return 0 if tensor is None else tensor.stride(dimension) * tensor.element_size()


def pitches(tensor: Tensor) -> list[int]:
    """The strides in bytes of all dimensions but the last. That of a dimension of size 1 is arbitrary, and counts as 0."""
    return [pitch(tensor, dimension) if size > 1 else 0 for dimension, size in enumerate(tensor.shape[:-1])]


def is_wide(tensor: Tensor | None) -> int:
    """1 for int64, else 0."""
    return int(tensor is not None and tensor.dtype == torch.int64)


def is_aligned(tensor: Tensor, size: int = VECTOR_BYTES) -> bool:
    """Whether every row begins at a multiple of `size` bytes."""
    return tensor.numel() == 0 or all(offset % size == 0 for offset in (tensor.data_ptr(), *pitches(tensor)))


def per_row(tensor: Tensor | None) -> PerRow:
    return PerRow(tensor, pitch(tensor) + is_wide(tensor))


def matrix(tensor: Tensor | None) -> Matrix:
    return Matrix(tensor, pitch(tensor))


def floats(tensor: Tensor | None) -> Floats:
    return Floats(tensor, 0 if tensor is None else FLOAT_DTYPES.index(checks.dtype_name(tensor.dtype)))


def head_tensor(tensor: Tensor | None) -> HeadTensor:
    """Of `[tokens, heads]` at any strides, or of `[tokens, heads, channels]`."""
    if tensor is None:
        return HeadTensor(None, 0, 0)
    return HeadTensor(tensor, *(pitches(tensor) if tensor.ndim == 3 else (pitch(tensor, 0), pitch(tensor, 1))))


def paged_tensor(tensor: Tensor | None) -> PagedTensor:
    return PagedTensor(None, 0, 0, 0) if tensor is None else PagedTensor(tensor, *pitches(tensor))


def scales(scale: Tensor | None) -> Scales:
    if scale is None or scale.numel() == 1:
        return Scales(scale, 0, 0)
    return Scales(scale, pitches(scale)[0], pitch(scale, 1))


def checked_table(table: Any, requests: Any, rows: int, device: torch.device) -> PageTable:
    """An optional `page_table` with its `requests`, for so many tokens or rows of scores."""
    if table is None:
        if requests is not None:
            raise ValueError("requests picks rows of a page_table, got page_table=None")
        return NO_TABLE
    checks.tensor("page_table", table, (torch.int32,), ("n", "pages"), device)
    checks.sizes_fit("page_table", table)
    checks.per_row("requests", requests, rows, device)
    shared_out = requests is None and rows > 0
    if shared_out and (len(table) == 0 or rows % len(table)):
        raise ValueError(f"without requests, the number of page_table rows must divide the {rows} rows it serves, got {len(table)}")
    return PageTable(table, pitch(table), len(table), table.shape[1], rows // len(table) if shared_out else 1, per_row(requests))


def checked_bounds(name: str, tensor: Tensor, width: int, lens: Any, next_n: Any, compress_ratio: Any, starts: Any, ends: Any) -> RowBounds:
    """The arguments that say which of `width` scores or keys each row of a checked tensor has."""
    rows, device = len(tensor), tensor.device
    next_n, compress_ratio = checks.integer("next_n", next_n, 1), checks.integer("compress_ratio", compress_ratio, 1)
    checks.per_row("starts", starts, rows, device)
    checks.per_row("ends", ends, rows, device)
    if lens is None:
        for option, value in (("next_n", next_n), ("compress_ratio", compress_ratio)):
            if value != 1:
                raise ValueError(f"{option} applies to lens, so it must be 1 with lens=None, got {value}")
    else:
        if ends is not None:
            raise ValueError("lens and ends each say where a row ends: one of them must be None, got both")
        if rows % next_n:
            raise ValueError(f"next_n must divide the {rows} rows of {name}, got {next_n}")
        checks.tensor("lens", lens, checks.INTEGERS, None, device, any_strides=True)
        requests = rows // next_n
        if lens.shape not in ((requests,), (requests, next_n)):
            accepted = f"[{requests}] or [{requests}, {next_n}] for {rows} rows with next_n={next_n}"
            raise ValueError(f"lens must have shape {accepted}, got {list(lens.shape)}")
    draft_step = pitch(lens, 1) if lens is not None and lens.ndim == 2 else -1
    return RowBounds(rows, width, per_row(lens), per_row(starts), per_row(ends), next_n, draft_step, compress_ratio)


def checked_logits(logits: Any, lens: Any, next_n: Any, compress_ratio: Any, starts: Any, ends: Any) -> RowBounds:
    checks.tensor("logits", logits, checks.SCORES, ("rows", "width"))
    checks.sizes_fit("logits", logits)
    return checked_bounds("logits", logits, logits.shape[1], lens, next_n, compress_ratio, starts, ends)
