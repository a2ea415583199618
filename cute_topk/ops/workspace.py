"""The global memory through which top-k blocks that share a row without a cluster merge their lists.

Two launches that may overlap must never share it. So each stream has its own for eager calls, and each captured launch has its
own, since a graph may be replayed on any stream beside anything else.

*Headers* must be zero when a launch begins, and the launch leaves them so. They come from a small slab that is zeroed once.
*Lists* need no preparation. The first streams keep theirs; for the others and for graphs, PyTorch's allocator lends them.
"""

import threading
from typing import NamedTuple

import torch

from .. import jit
from ..kernels.contract import Device

HEADER_BYTES = 8  # for each row
MOST_ROWS = 512
MOST_LIST_BYTES = 9472 << 10  # enough for two blocks on each of 148 SMs; a launch that would need more takes fewer blocks
_SLAB_BYTES = 4 << 20  # serves 4,000 captured launches of 128 rows; later ones zero their headers in the graph
_PER_THREAD_STREAM = 2  # one handle for a different stream in each thread, so it keeps nothing
_KEPT_STREAMS = 2  # with the slab and one borrowed list, just under 32 MiB

Stream = tuple[int, int]  # a context and a handle: each green context has a default stream of its own


class Workspace(NamedTuple):
    headers: int
    lists: int
    tensors: tuple[torch.Tensor, ...]  # to be held until the launch is in its stream


class _Pool:
    """One GPU's slab, and the workspaces that its streams keep."""

    def __init__(self, device: Device) -> None:
        self.device, self.place = device, torch.device("cuda", device.index)
        self.next_header = jit.allocate_zeroed(device, _SLAB_BYTES)
        self.slab_end = self.next_header + _SLAB_BYTES
        self.kept: dict[Stream, Workspace] = {}
        self.stream_headers: dict[Stream, int] = {}

    def new_headers(self, rows: int) -> int:
        """0 once the slab is used up."""
        address, end = self.next_header, self.next_header + rows * HEADER_BYTES
        if end > self.slab_end:
            return 0
        self.next_header = end
        return address

    def borrow(self, headers: int, rows: int, list_bytes: int) -> Workspace:
        lists = torch.empty(list_bytes, dtype=torch.uint8, device=self.place)
        if headers:
            return Workspace(headers, lists.data_ptr(), (lists,))
        zeros = torch.zeros(rows * HEADER_BYTES, dtype=torch.uint8, device=self.place)
        return Workspace(zeros.data_ptr(), lists.data_ptr(), (lists, zeros))

    def for_stream(self, stream: Stream, rows: int, list_bytes: int) -> Workspace:
        if stream not in self.stream_headers:
            self.stream_headers[stream] = 0 if stream[1] == _PER_THREAD_STREAM else self.new_headers(MOST_ROWS)
        headers = self.stream_headers[stream]
        if not headers or len(self.kept) >= _KEPT_STREAMS:
            return self.borrow(headers, rows, list_bytes)
        # Not from PyTorch, whose allocator may just now be drawing on some graph's pool.
        return self.kept.setdefault(stream, Workspace(headers, jit.allocate_zeroed(self.device, MOST_LIST_BYTES), ()))


_pools: dict[int, _Pool] = {}
_lock = threading.Lock()  # taken only where CUDA is in use, which a forked child cannot go on with


def acquire(device: Device, rows: int, list_bytes: int) -> Workspace:
    """A workspace for one launch on the device's current stream."""
    stream, pool = (device.context, jit.current_stream(device)), _pools.get(device.index)
    capturing = stream[1] != 0 and jit.is_capturing(device)  # the default stream cannot be captured, and asking takes 0.7 µs
    if pool is not None and not capturing and stream in pool.kept:
        return pool.kept[stream]
    with _lock:
        if device.index not in _pools:
            _pools[device.index] = _Pool(device)
        pool = _pools[device.index]
        return pool.borrow(pool.new_headers(rows), rows, list_bytes) if capturing else pool.for_stream(stream, rows, list_bytes)


def prepare(device: Device) -> None:
    """Allocate now what eager calls on the current stream will need."""
    if not jit.is_capturing(device):
        acquire(device, 1, 0)
