"""The scalar parts of the online softmax that the wide and general kernels share. Both have heads on M.

Logits are in base 2. A head's state is `row_max`, which no logit so far exceeds by much, and `row_sum`, the sum of 2^(logit - row_max).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..common.lse import LN_2, LOWEST, natural_lse, normaliser
from ..common.paging import head_address
from ..primitives.arithmetic import LOG2_E, exp2, rcp, tanh, where
from ..primitives.convert import unpack
from ..primitives.memory import load_words_if, store
from ..primitives.threads import reduce_lanes
from .arguments import Arguments

LARGE_LOGIT = 2.0**12  # beyond this a logit's rounding shows in its weight, so equal scores must all be rounded alike


class LogitScale(NamedTuple):
    """How a score s = q . k becomes a base-2 logit: `outer * s`, or `outer * tanh(inner * s)` with a softcap."""

    has_softcap: Boolean
    inner: Float32
    outer: Float32


def logit_scale(arguments: Arguments) -> LogitScale:
    return LogitScale(arguments.softcap > 0.0, inner=arguments.scale * rcp(arguments.softcap), outer=arguments.softcap_or_scale * LOG2_E)


def apply_softcap(scale: LogitScale, acc_s: list[Float32]) -> list[Float32]:
    """Return `tanh(inner * s)` for each score. The caller multiplies by `outer`."""
    return [tanh(s * scale.inner) for s in acc_s]


def reduce_quad(value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    """Reduce over the four lanes that share a row of a tensor-core fragment."""
    return reduce_lanes(value, combine, 4)


def output_scale(row_max: Float32, row_sum: Float32, sink: Float32) -> Float32:
    """Return the factor that turns a head's `acc_o` into its output. `sink` is a natural logarithm, and -inf without one."""
    return normaliser(row_sum, sink * LOG2_E - row_max)


def store_lse(arguments: Arguments, token: Int32, head: Int32, row_max: Float32, row_sum: Float32, when: Any) -> None:
    """Write a head's lse, if the caller asked for it."""
    store(head_address(arguments.lse, token, head), natural_lse(row_max, row_sum), when=(arguments.lse.address != 0) & when)


def store_max(arguments: Arguments, token: Int32, head: Int32, true_max: Float32, when: Any) -> None:
    """Write a head's largest score, if the caller asked for it. `true_max` is a base-2 logit, and `LOWEST` without any row."""
    score = where(true_max == LOWEST, -math.inf, true_max * LN_2)
    store(head_address(arguments.max, token, head), score, when=(arguments.max.address != 0) & when)


def load_gate(arguments: Arguments, token: Int32, head: Int32, offset: Int64, pairs: int, when: Any) -> list[Int32]:
    """Load so many pairs of a head's gate, from an offset in bytes."""
    return load_words_if(when, head_address(arguments.gate, token, head) + offset, pairs)


def gated(kind: str, values: list[Float32], gate: list[Int32]) -> list[Float32]:
    """Multiply values by the sigmoids of as many gate values, which come in pairs."""
    gates = [value for pair in gate for value in unpack(kind, pair)]
    return [value * rcp(1.0 + exp2(own * -LOG2_E)) for value, own in zip(values, gates, strict=True)]


@cute.jit
def gated_if_set(kind: str, arguments: Arguments, token: Int32, head: Int32, offset: Int64, out: list[Float32], when: Any) -> list[Float32]:
    """Apply the caller's gate, if there is one, to eight channels of a head that lie so many bytes into it."""
    if arguments.gate.address != 0:
        out = gated(kind, out, load_gate(arguments, token, head, offset, 4, when))
    return out
