"""Argument checks that all operations share. Each names the argument, what came and what is accepted."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real
from typing import Any

import torch

INT32_MAX = (1 << 31) - 1
INTEGERS = (torch.int32, torch.int64)
HALVES = (torch.float16, torch.bfloat16)
SCORES = (torch.float32, torch.bfloat16, torch.float16)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _either(words: Sequence[str]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}" if len(words) > 1 else words[0]


def integer(name: str, value: Any, low: int, high: int = INT32_MAX) -> int:
    """A Python or NumPy integer from `low` to `high`. A tensor is refused: reading it could synchronise."""
    if not isinstance(value, Integral) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not low <= int(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high}, got {value}")
    return int(value)


def real(name: str, value: Any, low: float | None = None) -> float:
    """A number that is finite in float32."""
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    if not abs(float(value)) <= torch.finfo(torch.float32).max or (low is not None and float(value) < low):
        raise ValueError(f"{name} must be finite{'' if low is None else f' and at least {low}'}, got {value}")
    return float(value)


def channels(name: str, value: Any) -> int:
    """The width of an attention head."""
    if integer(name, value, 8, 1024) % 8:
        raise ValueError(f"{name} must be a multiple of 8, got {value}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return value


def choice(name: str, value: Any, accepted: Collection[str | None]) -> None:
    if not isinstance(value, str | None) or value not in accepted:
        raise ValueError(f"{name} must be {_either([repr(option) for option in accepted])}, got {value!r}")


def dtype(name: str, value: Any, accepted: Collection[torch.dtype]) -> None:
    if not isinstance(value, torch.dtype) or value not in accepted:
        raise TypeError(f"{name} must be {_either([str(kind) for kind in accepted])}, got {value!r}")


def tensor(
    name: str,
    value: Any,
    dtypes: Collection[torch.dtype],
    shape: Sequence[int | str] | None,
    device: torch.device | None = None,
    *,
    any_strides: bool = False,
) -> None:
    """A dense tensor whose last dimension is contiguous, unless `any_strides`.

    In `shape` a word stands for any size. The first tensor of a call is given no `device`, and decides it for the others.
    """
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a {'nested' if value.is_nested else value.layout} one")
    dtype(name, value.dtype, dtypes)
    if shape is not None and (
        value.ndim != len(shape) or any(size != wanted for size, wanted in zip(value.shape, shape, strict=True) if type(wanted) is not str)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(value.shape)}")
    if device is None and not (value.is_cpu or value.is_cuda):
        raise ValueError(f"{name} must be on the CPU or a CUDA device, got {value.device}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {value.device}")
    if not any_strides and value.numel() > 1 and value.shape[-1] > 1 and value.stride(-1) != 1:
        raise ValueError(f"{name} must be contiguous in its last dimension, got strides {value.stride()}")


def output(
    name: str, value: Any, dtypes: Collection[torch.dtype], shape: Sequence[int | str], device: torch.device, *, any_strides: bool = False
) -> None:
    """A `tensor` in which no two elements share memory."""
    tensor(name, value, dtypes, shape, device, any_strides=any_strides)
    no_overlap(name, value)


def no_overlap(name: str, value: torch.Tensor) -> None:
    """Each dimension must step past all that the dimensions with smaller strides span."""
    span = 1
    for stride, size in sorted(zip(value.stride(), value.shape, strict=True)):
        if size > 1 and stride < span and value.numel():
            raise ValueError(f"{name} must not overlap itself, got shape {list(value.shape)} with strides {value.stride()}")
        span += (size - 1) * stride


def sizes_fit(name: str, value: torch.Tensor) -> None:
    """Kernels count along any one dimension in 32 bits."""
    if max(value.shape) > INT32_MAX:
        raise ValueError(f"{name} must have fewer than 2^31 entries in each dimension, got shape {list(value.shape)}")


def per_row(name: str, value: Any, rows: int, device: torch.device) -> None:
    """None, or one int32 or int64 for each row, at any stride."""
    if value is not None:
        tensor(name, value, INTEGERS, (rows,), device, any_strides=True)
