"""The arguments that say which scores each row has. `indexer_topk` and `block_max` share them."""

from typing import Any

from ..kernels.common.arguments import RowBounds
from ..kernels.contract import Matrix
from . import checks
from .plans import pitch
from .prepared import integers


def matrix(tensor: Any) -> Matrix:
    return Matrix(tensor, pitch(tensor))


def checked_windows(logits: Any, lens: Any, next_n: Any, compress_ratio: Any, starts: Any, ends: Any) -> RowBounds:
    """The record holds tensors, or None, where a kernel wants addresses."""
    checks.tensor("logits", logits, checks.SCORES, ("rows", "width"))
    checks.sizes_fit("logits", logits)
    rows, width = logits.shape
    next_n, compress_ratio = checks.integer("next_n", next_n, 1), checks.integer("compress_ratio", compress_ratio, 1)
    checks.per_row("starts", starts, rows, logits.device)
    checks.per_row("ends", ends, rows, logits.device)
    if lens is None:
        for name, value in (("next_n", next_n), ("compress_ratio", compress_ratio)):
            if value != 1:
                raise ValueError(f"{name} applies to lens, so it must be 1 with lens=None, got {value}")
    else:
        if ends is not None:
            raise ValueError("lens and ends each say where a row ends: one of them must be None, got both")
        if rows % next_n:
            raise ValueError(f"next_n must divide the {rows} rows of logits, got {next_n}")
        checks.tensor("lens", lens, checks.INTEGERS, None, logits.device, any_strides=True)
        requests = rows // next_n
        if lens.shape not in ((requests,), (requests, next_n)):
            accepted = f"[{requests}] or [{requests}, {next_n}] for {rows} rows with next_n={next_n}"
            raise ValueError(f"lens must have shape {accepted}, got {list(lens.shape)}")
    draft_step = pitch(lens, 1) if lens is not None and lens.ndim == 2 else -1
    return RowBounds(matrix(logits), rows, width, integers(lens), integers(starts), integers(ends), next_n, draft_step, compress_ratio)
