"""Rows of one type. Those of bytes have a scale per channel, which the kernel folds into the query and the output."""

from ....formats import Storage
from .row import Row, Span

ELEMENTS = {"float16": ("f16", 2), "bfloat16": ("bf16", 2), "int8": ("int8", 1), "float8_e4m3fn": ("e4m3", 1)}


def describe(storage: Storage, dim: int, value_dim: int) -> Row:
    element, size = ELEMENTS[storage.dtype]
    keys = (Span(element, range(dim), at=0),)
    if storage.separate_values:
        return Row((dim * size, value_dim * size), keys, values=(Span(element, range(value_dim), at=dim * size),))
    return Row((dim * size,), keys, values=(Span(element, range(value_dim), at=0),))
