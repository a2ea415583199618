"""Rows of 16-bit, int8 or e4m3 elements. The 8-bit ones convert exactly to either 16-bit type."""

from cutlass import Int32

from ....common.paging import row_address
from ....primitives.arithmetic import to_u64
from ....primitives.convert import widen_e4m3, widen_int8
from ....primitives.memory import load_words_if
from .pieces import Channels, Format, Piece, Row

WIDEN = {"int8": widen_int8, "float8_e4m3fn": widen_e4m3}


class Plain(Format):
    @property
    def has_channel_scales(self) -> bool:
        return self.storage.dtype in WIDEN

    def fetch(self, row: Row, channels: Channels) -> list[Int32]:
        size = 1 if self.storage.dtype in WIDEN else 2
        return load_words_if(row.present, row_address(row.tensor, row.place, row.kv_head) + to_u64(channels.first * size), 2 * size)

    def decode(self, words: list[Int32], channels: Channels) -> Piece:
        if self.storage.dtype not in WIDEN:
            return Piece(words)
        return Piece(self.convert("f16", [pair for word in words for pair in WIDEN[self.storage.dtype](word)]))
