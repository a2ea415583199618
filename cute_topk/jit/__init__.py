"""Builds, stores and loads kernels, and describes the GPU. Knows nothing of any one kernel.

`library` is the way in: it names each kernel (`key`, `toolchain`), looks on disk (`cache`), has what is missing compiled (`build`,
`workers`, `worker`) and loads the result (`launching`). `devices` describes the GPU, with `architectures` and `driver`.
"""

from .devices import allocate_zeroed, current_stream, device_of, is_capturing, pretend
from .launching import Kernel, Launch, words_of
from .library import Signature, kernels

__all__ = [
    "Kernel",
    "Launch",
    "Signature",
    "allocate_zeroed",
    "current_stream",
    "device_of",
    "is_capturing",
    "kernels",
    "pretend",
    "words_of",
]
