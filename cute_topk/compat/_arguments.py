"""What the adapters do to their arguments before an operation checks them. All of it traces, with symbolic sizes too."""

from typing import Any

import torch
from torch import Tensor

from ..ops import checks


def require_tensors(**named: Any) -> None:
    """Refuse what is not a tensor, None above all: the operations give it a meaning that the originals lack."""
    for name, value in named.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, got {type(value).__name__}")


def size(name: str, value: Any, low: int = 0) -> Any:
    """An integer of at least `low`. A symbolic one stays so."""
    return value if type(value) in (int, torch.SymInt) and value >= low else checks.integer(name, value, low)


def first_rows(tensor: Tensor, rows: int) -> Tensor:
    """At most so many rows of a tensor. Making a view takes microseconds, so one that fits is returned as it is."""
    return tensor[:rows] if tensor.ndim and tensor.shape[0] > rows else tensor
