"""Turns object code into something to call."""

import functools
from collections.abc import Callable

import torch

from ..kernels.contract import EXPORTED_NAME
from .scratch import scratch_file

Launch = Callable[..., None]
"""`launch(grid_x, grid_y, cluster, *scalars)`, on the device's current stream."""


def load(code: bytes) -> Callable[..., None]:
    """Link the code into this process. It touches no GPU until its first call, and then serves all of its architecture."""
    from cutlass import cute

    with scratch_file() as path:  # the very bytes that were checked, whatever has happened to the cache since
        path.write_bytes(code)
        return cute.runtime.load_module(str(path), enable_tvm_ffi=True)[EXPORTED_NAME]


@functools.cache
def _anchor(index: int) -> torch.Tensor:
    """An empty tensor, which allocates nothing. It must stay a torch tensor: only for those does the FFI ask for the current stream."""
    return torch.empty(0, dtype=torch.uint8, device=torch.device("cuda", index))


def bind(function: Callable[..., None], index: int) -> Launch:
    """A launcher for one GPU, with no Python frame between its caller and the driver."""
    return functools.partial(function, _anchor(index))
