"""Scores are compared in three forms.

- A *key* is an Int32 that sorts as its score does. Both zeros have key 0, and every NaN has the one key above +inf.
- A *sort key* is an Int64 with a key in its high word and the inverted position in its low word. So no two scores of
  a row have the same sort key, and of equal scores the one at the lower position is the greater.
- The hot loops build neither. They compare 32-bit words of raw scores with a *comparand*, a word of the same dtype,
  and keep the results in a *mask* of one bit a score.
"""

import functools
from collections.abc import Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from ..formats import KINDS
from ..primitives import convert
from ..primitives.arithmetic import INT_MAX, INT_MIN, join_words, minimum, shift_right, where
from ..primitives.asm import as_bits, as_float
from .config import TopKConfig

INFINITY_KEY = 0x7F800000
NAN_KEY = 0x7F810000  # one bfloat16 step above infinity, so that the two also differ in their upper 16 bits


def key_of(score: Float32) -> Int32:
    bits = as_bits(score)
    magnitude = bits & INT_MAX
    return where(magnitude > INFINITY_KEY, NAN_KEY, where(bits < 0, -magnitude, magnitude))


def score_of(key: Int32) -> Float32:
    return as_float(where(key < 0, INT_MIN - key, key))


def sort_key_of(score: Float32, position: Int32) -> Int64:
    return join_words(~position, key_of(score))


def lowest_sort_key(key: Any) -> Int64:
    """Return a lower limit of the sort keys that have this key."""
    return join_words(0, key)


def highest_sort_key(key: Any) -> Int64:
    """Return the greatest sort key that has this key, which is that of position 0."""
    return join_words(-1, key)


def key_part(sort_key: Int64) -> Int32:
    return Int32(sort_key >> 32)


def position_part(sort_key: Int64) -> Int32:
    """Return a sort key's position. Of one that only limits a range, return the last position that reaches it."""
    return where(Int32(sort_key) < 0, ~Int32(sort_key), INT_MAX)


def unpack_scores(dtype: str, words: Sequence[Int32]) -> list[Float32]:
    """Convert words of raw scores to float32. A word holds one score, or two of 16 bits."""
    if dtype == "float32":
        return [as_float(word) for word in words]
    return [score for word in words for score in convert.unpack(KINDS[dtype], word)]


def comparand_above(dtype: str, key: Int32) -> Int32:
    """Return the comparand with which `mask_greater` finds the scores whose key is greater than `key`.

    That comparison is unordered: it holds if either side is NaN. So a NaN score exceeds every comparand, and every
    score exceeds the key below -inf, whose comparand is a NaN. But no score should exceed NAN_KEY, and the caller
    must handle that case.
    """
    key = minimum(key, INFINITY_KEY)
    if dtype == "float32":
        return as_bits(score_of(key))
    if dtype == "float16":
        return convert.rounded_to_float16(score_of(key), "rm") * 0x10001
    upper = key >> 16
    return where(upper < 0, 0x8000 - upper, upper) * 0x10001


def mask_greater(config: TopKConfig, words: Sequence[Int32], comparand: Int32) -> Int32:
    """Return the mask of the scores that are NaN or greater than the comparand. `mask_bit` gives its layout."""
    return _compare("gtu", config, words, comparand)


def mask_at_least(config: TopKConfig, words: Sequence[Int32], edge: Float32) -> Int32:
    """Return the mask of the scores that are NaN or at least `edge`, which need not be exact in their dtype."""
    comparand = as_bits(edge)
    if config.dtype == "float16":
        comparand = convert.rounded_to_float16(edge, "rp") * 0x10001
    elif config.dtype == "bfloat16":
        comparand = shift_right(comparand + where(comparand < 0, 0, 0xFFFF), 16) * 0x10001
    return _compare("geu", config, words, comparand)


def _compare(test: str, config: TopKConfig, words: Sequence[Int32], comparand: Int32) -> Int32:
    masks = [Int32(0), Int32(0)]  # two dependency chains, to halve the latency
    for j, word in enumerate(words):
        if config.dtype == "float32":
            masks[j % 2] = convert.add_flag(test, masks[j % 2], word, comparand, 1 << j)
        else:
            masks[j % 2] |= convert.set_compare(test, KINDS[config.dtype], word, comparand, config.has_sm90) & _signed(0x10001 << j)
    return masks[0] | masks[1]


def mask_bit(dtype: str, n: int) -> int:
    """Return the bit of a mask that stands for a thread's n-th score.

    Bit j stands for word j. With 16-bit scores it stands for the word's first score, and bit 16 + j for its second.
    """
    return _signed(1 << (n if dtype == "float32" else n // 2 + n % 2 * 16))


def max_score(a: Float32, b: Float32) -> Float32:
    """Return the greater of two scores, counting NaN as the greatest."""
    return as_float(convert.max_nan("f32", as_bits(a), as_bits(b)))


def max_of_words(dtype: str, words: Sequence[Int32]) -> Int32:
    """Return the maximum of words of raw scores. With 16-bit scores, each half of the word has its own maximum."""
    return functools.reduce(functools.partial(convert.max_nan, KINDS[dtype]), words)


def max_in_word(dtype: str, word: Int32) -> Float32:
    """Return the greatest score in one word."""
    return functools.reduce(max_score, unpack_scores(dtype, [word]))


def minus_infinity(dtype: str) -> int:
    """Return a word whose scores are all -inf."""
    return _signed({"float32": 0xFF800000, "bfloat16": 0xFF80FF80, "float16": 0xFC00FC00}[dtype])


def holds_one_value(dtype: str, lower: Float32, width: Float32) -> Boolean:
    """Return whether a bin of a `Binning` is so narrow that only one value of a 16-bit dtype falls in it."""
    if dtype == "float32":
        return Boolean(False)
    nearest_zero = where(lower < 0.0, -lower - width, lower)
    return width <= nearest_zero * 2.0 ** -{"bfloat16": 7, "float16": 10}[dtype]


def _signed(word: int) -> int:
    """Reinterpret an unsigned 32-bit constant as signed."""
    return word - (word >> 31 << 32)
