"""The scalar side of a running softmax with heads on M, in base 2.

A head's state is `top`, which no logit so far exceeds by much, and `total`, the sum of 2^(logit - top).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32

from ..common.lse import natural_lse, normaliser
from ..common.paging import head_address
from ..primitives.arithmetic import LOG2_E, rcp, tanh, where
from ..primitives.memory import store
from ..primitives.threads import reduce_lanes
from .arguments import Arguments

LARGE_LOGIT = 2.0**12  # beyond this, how a logit was rounded shows in its weight, so equal scores must all be rounded alike


class Logits(NamedTuple):
    """A dot product's logit is `outer * dot`, or `outer * tanh(inner * dot)` if `capped`."""

    capped: Boolean
    inner: Float32
    outer: Float32


def describe_logits(arguments: Arguments) -> Logits:
    capped = arguments.softcap > 0.0
    return Logits(capped, arguments.scale * rcp(arguments.softcap), where(capped, arguments.softcap, arguments.scale) * LOG2_E)


def cap(logits: Logits, dots: list[Float32]) -> list[Float32]:
    return [tanh(dot * logits.inner) for dot in dots]


def reduce_quad(value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Reduce over the four lanes that share a row of a tensor-core fragment."""
    return reduce_lanes(value, combine, 4)


def head_normaliser(top: Float32, total: Float32, sink: Float32) -> Float32:
    return normaliser(total, sink * LOG2_E - top)


def store_lse(arguments: Arguments, token: Int32, head: Int32, top: Float32, total: Float32, when: Any) -> None:
    store(head_address(arguments.lse, token, head), natural_lse(top, total), when=(arguments.lse.address != 0) & when)
