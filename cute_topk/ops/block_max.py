"""`block_max`: the first level of a two-level selection."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import reference
from ..kernels.block_max.config import OUT_DTYPES, Arguments, variants
from ..kernels.contract import Device
from ..signatures import BlockMax
from . import checks, library
from .prepared import KernelCall, integers, nothing, prepare
from .windows import checked_windows, matrix

_BLOCK_SIZES = (4, 8, 16, 32, 64, 128)


def block_max(
    logits: Tensor,
    lens: Tensor | None,
    block_size: int = 8,
    *,
    next_n: int = 1,
    compress_ratio: int = 1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    keep_last: bool = True,
    skip_up_to: int = 0,
    out: Tensor | None = None,
    out_lens: Tensor | None = None,
) -> Tensor:
    """The maximum of each block of a row's scores. NaN is ignored; a block with nothing else gives -inf.

    Args:
        logits, lens, next_n, compress_ratio, starts, ends: Each row's scores, as for `indexer_topk`.
        block_size: A power of two from 4 to 128. Blocks count from the row's start.
        keep_last: Make each row's last block +inf, so that a top-k always selects it.
        skip_up_to: Leave rows of at most this many blocks unwritten; a top-k of that many takes them whole.
        out: float32, bfloat16 or float16 `[rows, blocks]`; a row is cut to the blocks that fit. By default a new float32 tensor
            `ceil(width / block_size)` wide. Columns past a row's last block are left unwritten.
        out_lens: int32 or int64 `[rows]`, for each row's number of blocks: the `lens` of a top-k over `out`.

    Returns:
        `out`.
    """
    if out is None:
        if not is_compiling():
            checks.tensor("logits", logits, checks.SCORES, ("rows", "width"))
            block_size = _checked_block_size(block_size)
        out = logits.new_empty((logits.shape[0], (logits.shape[1] + block_size - 1) // block_size), dtype=torch.float32)
    if is_compiling():
        _operator(logits, lens, block_size, next_n, compress_ratio, starts, ends, keep_last, skip_up_to, out, out_lens)
        return out
    run = prepare(_plan, (logits, lens, starts, ends, out, out_lens), (block_size, next_n, compress_ratio, keep_last, skip_up_to))
    if out_lens is not None and lens is not None and out_lens.data_ptr() == lens.data_ptr() != 0:
        raise ValueError("out_lens must not share memory with lens, which is still being read while it is written")
    run()
    return out


def _checked_block_size(block_size: Any) -> int:
    if checks.integer("block_size", block_size, _BLOCK_SIZES[0], _BLOCK_SIZES[-1]) not in _BLOCK_SIZES:
        raise ValueError(f"block_size must be a power of two from {_BLOCK_SIZES[0]} to {_BLOCK_SIZES[-1]}, got {block_size}")
    return int(block_size)


def _plan(device: Device | None, tensors: Sequence[Any], options: Sequence[Any]) -> KernelCall | Callable[[], Any]:
    logits, lens, starts, ends, out, out_lens = tensors
    block_size, next_n, compress_ratio, keep_last, skip_up_to = options
    windows = checked_windows(logits, lens, next_n, compress_ratio, starts, ends)
    block_size, skip_up_to = _checked_block_size(block_size), checks.integer("skip_up_to", skip_up_to, 0)
    checks.flag("keep_last", keep_last)
    checks.output("out", out, checks.SCORES, (windows.rows, "blocks"), logits.device)
    if out_lens is not None:
        checks.output("out_lens", out_lens, checks.INTEGERS, (windows.rows,), logits.device, any_strides=True)

    longest = min(windows.width, out.shape[1] * block_size)
    if windows.rows == 0 or (longest == 0 and out_lens is None):
        return nothing
    if device is None:
        rows = {"next_n": next_n, "compress_ratio": compress_ratio, "starts": starts, "ends": ends}
        return partial(
            reference.block_max, logits, lens, block_size, **rows, keep_last=keep_last, skip_up_to=skip_up_to, out=out, out_lens=out_lens
        )
    [config] = variants(checks.dtype_name(logits.dtype), device.limits)
    arguments = Arguments(
        windows=windows,
        block_shift=block_size.bit_length() - 1,
        keep_last=int(keep_last),
        skip_up_to=skip_up_to,
        out=matrix(out),
        out_dtype=OUT_DTYPES.index(checks.dtype_name(out.dtype)),
        longest=longest,
        out_lens=integers(out_lens),
    )
    return KernelCall(
        BlockMax(dtype=logits.dtype), config, windows.rows, config.blocks_per_row(device, windows.rows, longest), 1, arguments
    )


_operator = library.define(
    "block_max",
    "Tensor logits, Tensor? lens, SymInt block_size, SymInt next_n, SymInt compress_ratio, Tensor? starts, Tensor? ends, "
    "bool keep_last, SymInt skip_up_to, Tensor(a!) out, Tensor(b!)? out_lens",
    library.by_position(block_max),
)
