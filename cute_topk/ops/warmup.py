"""`warmup`: compile at model load, so that no call has to."""

import torch

from ..jit import Signature, devices, library
from ..jit.architectures import target_named
from ..jit.library import WarmupReport
from . import checks
from .topk import TopK

USUAL_DTYPES = (torch.float32, torch.bfloat16)
USUAL_KS = (512, 1024, 2048)  # DeepSeek V4 Flash, V4 Pro and V3.2


def warmup(
    *signatures: Signature,
    dtype: torch.dtype | None = None,
    k: int | None = None,
    device: torch.device | str | int | None = None,
    arch: str | None = None,
    workers: int | None = None,
    progress: bool | None = None,
) -> WarmupReport:
    """Build all the signatures' kernels in parallel, store them on disk and load them. A repeated call costs microseconds.

    Args:
        signatures: instances of the classes in `cute_topk.signatures`.
        dtype, k: short for one more `TopK`. One left out stands for float32 and bfloat16, or for 512, 1024 and 2048;
            a call with no signature, dtype or k covers all six.
        device: the GPU to load them for; by default the current one. Without a GPU or `arch`, nothing is done.
        arch: only fill the disk cache, for this architecture, such as "sm_90a". Needs no GPU.
        workers: the most compiler processes to run at once; by default one per core, up to 16.
        progress: whether to draw a progress bar; by default, only on a terminal.

    Returns:
        A report with `compiled` and `loaded` (from the disk cache), which count kernels, and `seconds`.
    """
    for signature in signatures:
        if isinstance(signature, type) or not hasattr(signature, "_variants"):
            raise TypeError(f"signatures must be instances of the classes in cute_topk.signatures, not {signature!r}")
    if workers is not None:
        workers = checks.integer("workers", workers, 1)
    if progress is not None:
        checks.flag("progress", progress)
    if dtype is not None or k is not None or not signatures:
        dtypes, ks = USUAL_DTYPES if dtype is None else (dtype,), USUAL_KS if k is None else (k,)
        signatures += tuple(TopK(dtype=each_dtype, k=each_k) for each_dtype in dtypes for each_k in ks)

    if arch is not None:
        if device is not None:
            raise ValueError(f"give device or arch, not both: got device={device!r} and arch={arch!r}")
        return library.warm_cache(signatures, target_named(arch), workers, progress)
    index = devices.gpu_index(device)
    if index is None:
        return WarmupReport()
    return library.warm_device(signatures, devices.device_at(index), workers, progress)
