"""Builds, stores and loads kernels, and describes the GPU. Knows nothing of any one kernel.

`library` is the way in: it names each kernel (`key`), looks on disk (`cache`), has what is missing compiled (`build`,
`workers`, `worker`) and links the result (`loading`). `devices` describes the GPU, with `architectures` and `driver`.
"""

from .devices import allocate_zeroed, current_stream, device_of, is_capturing, pretend
from .library import Signature, kernels
from .loading import Launch

__all__ = ["Launch", "Signature", "allocate_zeroed", "current_stream", "device_of", "is_capturing", "kernels", "pretend"]
