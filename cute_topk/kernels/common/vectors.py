"""These functions load, quantise and store a thread's *vector* of a row: 8 channels, or four words in a 16-bit type."""

from collections.abc import Sequence
from functools import reduce

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..contract import Scales
from ..formats import KINDS, SMALLEST_AMAX
from ..primitives.arithmetic import fabs, fmax, fmin, mul_rn, rcp_rn, to_u64, where
from ..primitives.asm import as_bits, as_float
from ..primitives.convert import narrow_to_e4m3, narrow_to_int8, pack, unpack
from ..primitives.memory import load, load_if, load_words, store
from ..primitives.threads import reduce_lanes

CHANNELS = 8
LARGEST_FLOAT = 3.4028234663852886e38


@cute.jit
def load_vector(address: Int64) -> list[Int32]:
    """Load 8 channels of a 16-bit type. The address need only be even, but one aligned to 16 takes a single load."""
    words = [Int32(0)] * 4
    if (Int32(address) & 15) == 0:  # noqa: SIM108 (only a statement becomes a branch)
        words = load_words(address, 4)
    else:
        words = _load_singly(address)
    return words


def _load_singly(address: Int64) -> list[Int32]:
    halves = [load(address + 2 * i, element="u16") for i in range(CHANNELS)]
    return [low | (high << 16) for low, high in zip(halves[::2], halves[1::2], strict=True)]


def to_floats(dtype: str, words: Sequence[Int32]) -> list[Float32]:
    return [value for pair in words for value in unpack(KINDS[dtype], pair)]


def to_words(dtype: str, values: Sequence[Float32]) -> list[Int32]:
    return [pack(KINDS[dtype], low, high) for low, high in zip(values[::2], values[1::2], strict=True)]


def group_amax(values: Sequence[Float32], lanes: int) -> Float32:
    """Return the largest magnitude over `lanes` neighbouring lanes. NaN is ignored, and infinity counts as the largest float."""
    return fmin(reduce_lanes(reduce(fmax, map(fabs, values), Float32(0.0)), fmax, lanes), LARGEST_FLOAT)


def scale_by_power_of_two(values: Sequence[Float32], amax: Float32) -> tuple[list[Float32], Float32]:
    """Divide values by their e4m3 scale, and return them and the scale: max(amax, 1e-4) / 448, rounded up to a power of two."""
    # 448 is 1.75 * 2^8, so a mantissa above 1.75 must carry into the exponent.
    exponent = ((as_bits(fmax(amax, SMALLEST_AMAX)) + 0x1FFFFF) >> 23) - 8
    return [mul_rn(value, as_float((254 - exponent) << 23)) for value in values], as_float(exponent << 23)


def store_vector(
    dtype: str, stored: str, words: Sequence[Int32], row: Int64, scales: Scales, head: Int32, channel: Int32, when: Boolean
) -> None:
    """Store 8 channels of `dtype` to a row of a plain cache, from `channel` on. Quantise them if `stored` is another dtype."""
    if stored == dtype:
        store(row + to_u64(channel) * 2, *words, when=when)
        return
    first = scales.address + to_u64(head) * to_u64(scales.head_stride)
    factors = [load_if(scales.address != 0, first + to_u64((channel + i) * scales.channel_stride), 1.0, Float32) for i in range(CHANNELS)]
    values = [
        where(factor == 0.0, 0.0, mul_rn(value, rcp_rn(factor))) for value, factor in zip(to_floats(dtype, words), factors, strict=True)
    ]
    narrow = narrow_to_int8 if stored == "int8" else narrow_to_e4m3
    store(row + to_u64(channel), narrow(values[:4]), narrow(values[4:]), when=when)
