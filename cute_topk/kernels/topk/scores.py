"""How scores are compared.

A *key* is an Int32 that sorts as its score does: both zeros have key 0, and every NaN has the one key above +inf.
A *standing* is an Int64 made of a key and a position, so that no two scores of a row tie: the lower position stands higher.
Hot loops avoid both. They compare whole words of scores with a *bound*, and keep the answers as one bit a score.
"""

import functools
from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from ..formats import KINDS
from ..primitives import convert
from ..primitives.arithmetic import INT_MAX, INT_MIN, join_words, minimum, shift_right, where
from ..primitives.asm import as_bits, as_float
from ..primitives.convert import unpack
from .config import TopKConfig

INFINITY_KEY = 0x7F800000
NAN_KEY = 0x7F810000  # one step of bfloat16 further, so that it also stands apart in a key's upper half


def key_of(score: Float32) -> Int32:
    bits = as_bits(score)
    unsigned = bits & INT_MAX
    return where(unsigned > INFINITY_KEY, NAN_KEY, where(bits < 0, -unsigned, unsigned))


def score_of(key: Int32) -> Float32:
    return as_float(where(key < 0, INT_MIN - key, key))


def standing_of(score: Float32, position: Int32) -> Int64:
    return join_words(~position, key_of(score))


def lowest_standing(key: Any) -> Int64:
    return join_words(0, key)


def highest_standing(key: Any) -> Int64:
    return join_words(-1, key)


def key_in(standing: Int64) -> Int32:
    return Int32(standing >> 32)


def position_in(standing: Int64) -> Int32:
    """For a standing that only bounds a range, the last position that reaches it."""
    return where(Int32(standing) < 0, ~Int32(standing), INT_MAX)


def unpacked(dtype: str, words: Sequence[Int32]) -> list[Float32]:
    if dtype == "float32":
        return [as_float(word) for word in words]
    return [score for word in words for score in unpack(KINDS[dtype], word)]


def bound_above(dtype: str, key: Int32) -> Int32:
    """The word that `exceeding` needs to find the scores with a greater key.

    That comparison holds if either side is NaN. So NaN scores exceed every bound, and every score exceeds the key below -inf,
    whose bound is a NaN. But nothing may exceed NAN_KEY: that case is the caller's.
    """
    key = minimum(key, INFINITY_KEY)
    if dtype == "float32":
        return as_bits(score_of(key))
    if dtype == "float16":
        return convert.rounded_to_float16(score_of(key), "rm") * 0x10001
    upper = key >> 16
    return where(upper < 0, 0x8000 - upper, upper) * 0x10001


def exceeding(config: TopKConfig, words: Sequence[Int32], bound: Int32) -> Int32:
    """Bit j answers for word j. Of 16-bit scores it answers for the word's first, and bit 16 + j for its second."""
    return _compared("gtu", config, words, bound)


def reaching(config: TopKConfig, words: Sequence[Int32], edge: Float32) -> Int32:
    """Like `exceeding`, for the scores that are NaN or at least a number."""
    bound = as_bits(edge)
    if config.dtype == "float16":
        bound = convert.rounded_to_float16(edge, "rp") * 0x10001
    elif config.dtype == "bfloat16":
        bound = shift_right(bound + where(bound < 0, 0, 0xFFFF), 16) * 0x10001
    return _compared("geu", config, words, bound)


def _compared(test: str, config: TopKConfig, words: Sequence[Int32], bound: Int32) -> Int32:
    masks = [Int32(0), Int32(0)]  # two chains, to halve the latency
    for j, word in enumerate(words):
        if config.dtype == "float32":
            masks[j % 2] = convert.add_flag(test, masks[j % 2], word, bound, 1 << j)
        else:
            masks[j % 2] |= convert.set_compare(test, KINDS[config.dtype], word, bound, config.modern) & _signed(0x10001 << j)
    return masks[0] | masks[1]


def greatest_word(dtype: str, words: Sequence[Int32]) -> Int32:
    """Of 16-bit scores, the greatest first half and the greatest second."""
    return functools.reduce(functools.partial(convert.max_nan, KINDS[dtype]), words)


def greater(a: Float32, b: Float32) -> Float32:
    return as_float(convert.max_nan("f32", as_bits(a), as_bits(b)))


def greatest_score(dtype: str, word: Int32) -> Float32:
    return functools.reduce(greater, unpacked(dtype, [word]))


def minus_infinity(dtype: str) -> int:
    """A word full of it."""
    return _signed({"float32": 0xFF800000, "bfloat16": 0xFF80FF80, "float16": 0xFC00FC00}[dtype])


def mask_bit(dtype: str, score: int) -> int:
    """The bit that stands for the thread's n-th score."""
    return _signed(1 << (score if dtype == "float32" else score // 2 + score % 2 * 16))


def is_one_value(dtype: str, lower: Float32, width: Float32) -> Boolean:
    """Whether a bin, whose width is a power of two that divides its edges, has room for just one 16-bit score."""
    if dtype == "float32":
        return Boolean(False)
    nearest_zero = where(lower < 0.0, -lower - width, lower)
    return width <= nearest_zero * 2.0 ** -{"bfloat16": 7, "float16": 10}[dtype]


def _signed(word: int) -> int:
    return word - (word >> 31 << 32)
