"""From tensors to a launch's scalars, and how an operation remembers them.

Checking a call takes several times as long as launching it. So an operation keeps a plan for each combination of layouts and
options that has passed its checks, and a later call only writes its addresses into the plan's launch. So each
thread has its own plans.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from ..kernels.contract import fields, is_record, scalar_types

Plan = TypeVar("Plan")

PLANS_KEPT = 4096  # an engine graphs some hundreds of shapes; a plan takes about 2 KiB

NO_PLAN = (KeyError, AttributeError, TypeError, RuntimeError)
"""What looking up a plan raises for a new call, or for arguments that the checks are about to refuse."""


def layout(tensor: torch.Tensor | None) -> Hashable:
    """All that the checks can see of a tensor. Does not keep it alive."""
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device)


def layout_test(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """A function of as many tensors, true only if their `layout`s are these. It keeps none alive.

    It is the guard that torch.compile has in C++, and takes a quarter of the time. That is not public, so it may be missing:
    the function is then never true. Nor is it for a tensor that is given twice, or under another inference or autocast mode.
    """
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    try:
        return torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):
        return lambda *_: False


def remember(plans: dict[Any, Plan], key: Hashable, plan: Plan) -> Plan:
    """A full cache starts afresh: that needs no lock, and no bookkeeping on a hit."""
    if len(plans) >= PLANS_KEPT:
        plans.clear()
    plans[key] = plan
    return plan


def slot(record: type, path: str) -> int:
    """Where a field such as `"windows.lens"` begins among a record's flattened scalars."""
    name, _, rest = path.partition(".")
    index = 0
    for field, kind in fields(record).items():
        if field == name:
            return index + (slot(kind, rest) if rest else 0)
        index += len(list(scalar_types(kind))) if is_record(kind) else 1
    raise KeyError(path)


def without_tensors(scalars: list[Any]) -> list[Any]:
    """With 0 for each tensor and each None, which stand for addresses."""
    return [0 if scalar is None or isinstance(scalar, torch.Tensor) else scalar for scalar in scalars]


def pitch(tensor: torch.Tensor | None, dimension: int = 0) -> int:
    """A stride in bytes."""
    return 0 if tensor is None else tensor.stride(dimension) * tensor.element_size()


def is_wide(tensor: torch.Tensor | None) -> int:
    """1 for int64, else 0."""
    return int(tensor is not None and tensor.dtype == torch.int64)
