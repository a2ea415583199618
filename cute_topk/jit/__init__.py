"""Builds, stores and loads kernels, and describes the GPU. Knows nothing of any one kernel.

`library` is the way in: it names each kernel (`key`, `toolchain`), looks on disk (`cache`), has what is missing compiled (`build`,
`workers`, `worker`) and loads the result (`launching`). `devices` describes the GPU, with `architectures` and `driver`.
`installation` notices an upgrade under a running process, `forks` keeps a forked child sound, and `progress` draws the bar.
"""

from .devices import allocate_zeroed, current_stream, device_of, is_capturing, launch_site, pretend, site_test
from .launching import Kernel, Launch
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
    "launch_site",
    "pretend",
    "site_test",
]
