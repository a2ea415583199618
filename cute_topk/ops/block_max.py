"""`block_max`: the first level of a two-level selection."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .. import jit, reference
from ..kernels.block_max import config
from ..kernels.contract import Limits
from . import checks, records
from .op import op
from .plans import KernelCall, Work

_BLOCK_SIZES = (4, 8, 16, 32, 64, 128)


@dataclass(frozen=True, kw_only=True)
class BlockMax:
    """`block_max` on logits of this dtype, for any block size and output."""

    dtype: torch.dtype

    def __post_init__(self) -> None:
        checks.dtype("dtype", self.dtype, checks.SCORES)

    def _variants(self, limits: Limits) -> tuple[config.BlockMaxConfig]:
        return config.variants(checks.dtype_name(self.dtype), limits)


def _new_out(logits: Tensor, block_size: int) -> Tensor:
    return logits.new_empty((logits.shape[0], (logits.shape[1] + block_size - 1) // block_size), dtype=torch.float32)


@op(
    writes=("out", "out_lens"),
    reference=reference.block_max,
    new_out=lambda arguments: _new_out(arguments["logits"], arguments["block_size"]),
)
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
) -> Work[Tensor]:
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
    bounds = records.checked_logits(logits, lens, next_n, compress_ratio, starts, ends)
    block_size = checks.integer("block_size", block_size, _BLOCK_SIZES[0], _BLOCK_SIZES[-1])
    if block_size not in _BLOCK_SIZES:
        raise ValueError(f"block_size must be a power of two from {_BLOCK_SIZES[0]} to {_BLOCK_SIZES[-1]}, got {block_size}")
    skip_up_to = checks.integer("skip_up_to", skip_up_to, 0)
    checks.flag("keep_last", keep_last)
    out = _new_out(logits, block_size) if out is None else out
    checks.output("out", out, checks.SCORES, (bounds.rows, "blocks"), logits.device)
    if out_lens is not None:
        checks.output("out_lens", out_lens, checks.INTEGERS, (bounds.rows,), logits.device, any_strides=True)
        _check_apart(0 if lens is None else lens.data_ptr(), out_lens.data_ptr())

    longest = min(bounds.width, out.shape[1] * block_size)
    if bounds.rows == 0 or (longest == 0 and out_lens is None):
        return Work(out, [])
    if (device := jit.device_of(logits)) is None:
        return Work(out, None)
    signature = BlockMax(dtype=logits.dtype)
    [kernel] = signature._variants(device.limits)
    arguments = config.Arguments(
        logits=records.matrix(logits),
        bounds=bounds,
        block_shift=block_size.bit_length() - 1,
        keep_last=int(keep_last),
        skip_up_to=skip_up_to,
        out=records.matrix(out),
        out_dtype=records.floats(out).dtype,
        longest=longest,
        out_lens=records.per_row(out_lens),
    )
    grid = kernel.grid(device, bounds.rows, longest)
    return Work(out, [KernelCall(signature, kernel, grid, arguments, wrap=None if out_lens is None else _checking_each_launch)])


def _check_apart(lens: int, out_lens: int) -> None:
    if lens == out_lens != 0:
        raise ValueError("out_lens must not share memory with lens, which is still being read while it is written")


def _checking_each_launch(kernel: jit.Kernel, launch: jit.Launch) -> jit.Launch:
    """A plan serves any addresses, so a rule about them is checked at each launch."""

    def start() -> None:
        _check_apart(launch.words[kernel.word_of["bounds.lens.address"]], launch.words[kernel.word_of["out_lens.address"]])
        launch.start()

    return launch._replace(start=start)
