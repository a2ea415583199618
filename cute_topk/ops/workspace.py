"""The global memory through which blocks merge their results, if they share a top-k's row or an attention's token without a cluster.

Two launches that may overlap must never share it. So each stream has its own for eager calls, and each captured launch has its
own, since a graph may be replayed on any stream beside anything else.

*Headers* must be zero when a launch begins, and the launch leaves them so. They come from a small slab that is zeroed once.
*Lists*, the results themselves, need no preparation. The first streams keep theirs; PyTorch's allocator lends the others and graphs'.
"""

import threading
from typing import NamedTuple

import torch

from .. import jit
from ..kernels.contract import Device

HEADER_BYTES = 8
MOST_HEADERS = 512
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

    def new_headers(self, count: int) -> int:
        """0 once the slab is used up."""
        address, end = self.next_header, self.next_header + count * HEADER_BYTES
        if end > self.slab_end:
            return 0
        self.next_header = end
        return address

    def borrow(self, headers: int, count: int, list_bytes: int) -> Workspace:
        lists = torch.empty(list_bytes, dtype=torch.uint8, device=self.place)
        if headers:
            return Workspace(headers, lists.data_ptr(), (lists,))
        zeros = torch.zeros(count * HEADER_BYTES, dtype=torch.uint8, device=self.place)
        return Workspace(zeros.data_ptr(), lists.data_ptr(), (lists, zeros))

    def for_stream(self, stream: Stream, count: int, list_bytes: int) -> Workspace:
        if stream not in self.stream_headers:
            self.stream_headers[stream] = 0 if stream[1] == _PER_THREAD_STREAM else self.new_headers(MOST_HEADERS)
        headers = self.stream_headers[stream]
        if not headers or len(self.kept) >= _KEPT_STREAMS:
            return self.borrow(headers, count, list_bytes)
        # Not from PyTorch, whose allocator may just now be drawing on some graph's pool.
        return self.kept.setdefault(stream, Workspace(headers, jit.allocate_zeroed(self.device, MOST_LIST_BYTES), ()))


_pools: dict[int, _Pool] = {}
_lock = threading.Lock()  # taken only where CUDA is in use, which a forked child cannot go on with


def acquire(device: Device, count: int, list_bytes: int) -> Workspace:
    """A workspace with `count` headers, for one launch on the device's current stream."""
    stream, pool = (device.context, jit.current_stream(device)), _pools.get(device.index)
    capturing = stream[1] != 0 and jit.is_capturing(device)  # the default stream cannot be captured, and asking takes 0.7 µs
    if pool is not None and not capturing and stream in pool.kept:
        return pool.kept[stream]
    with _lock:
        if device.index not in _pools:
            _pools[device.index] = _Pool(device)
        pool = _pools[device.index]
        return pool.borrow(pool.new_headers(count), count, list_bytes) if capturing else pool.for_stream(stream, count, list_bytes)


def prepare(device: Device) -> None:
    """Allocate now what eager calls on the current stream will need."""
    if not jit.is_capturing(device):
        acquire(device, 1, 0)
