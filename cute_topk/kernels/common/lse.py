"""Every attention kernel ends its softmax with these formulas.

Each kernel merges its partial results in its own way, and then has two numbers for a head. `row_max` is a base-2 logit
that no other exceeds by much, and `row_sum` is the sum of 2^(logit - row_max).
"""

import math
from typing import Any

from cutlass import Float32, Int32

from ..contract import Floats
from ..primitives.arithmetic import exp2, log2, rcp, to_u64, where
from ..primitives.memory import load_float

LOWEST = -3.4028234663852886e38  # the first `row_max`: finite, so that a head with nothing to attend to makes no NaN
LN_2 = math.log(2)


def load_sink(sinks: Floats, head: Int32, when: Any = True) -> Float32:
    """Load a head's attention sink, a logit in base e. Returns -inf if there are no sinks."""
    return load_float(sinks, to_u64(head), (sinks.address != 0) & when, -math.inf)


def normaliser(row_sum: Float32, sink_exponent: Float32) -> Float32:
    """Return the factor for a head's weighted sum of values. `sink_exponent` is the sink's base-2 logit minus `row_max`."""
    return where(row_sum == 0.0, 0.0, rcp(row_sum + exp2(sink_exponent)))


def natural_lse(row_max: Float32, row_sum: Float32) -> Float32:
    """Return a head's log-sum-exp in base e."""
    return (row_max + log2(row_sum)) * LN_2
