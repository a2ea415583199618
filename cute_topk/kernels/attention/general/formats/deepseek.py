"""DeepSeek's packed rows: e4m3 channels with a scale for each group of them, and then 64 channels in bfloat16."""

from typing import ClassVar

from cutlass import Boolean, Float32, Int32, Int64

from ....common.paging import row_address
from ....primitives.arithmetic import maximum, to_u64, where
from ....primitives.asm import as_float
from ....primitives.convert import widen_e4m3
from ....primitives.memory import load_if, load_words_if
from .pieces import Channels, Format, Piece, Row


class Packed(Format):
    """`fetch` gives two words of e4m3 and a scale, four words of bfloat16, or all seven where a step may be of either type."""

    quantised: ClassVar[int]  # how many channels are e4m3
    rope_at: ClassVar[int]  # where in the row the others start

    def address(self, row: Row) -> Int64:
        raise NotImplementedError

    def fetch_scale(self, row: Row, channel: Int32, when: Boolean) -> Int32:
        raise NotImplementedError

    def decode_scale(self, word: Int32) -> Float32:
        raise NotImplementedError

    def fetch(self, row: Row, channels: Channels) -> list[Int32]:
        address, channel, words = self.address(row), channels.first, []
        if channels.among.start < self.quantised:
            wanted = row.present if channels.among.stop <= self.quantised else row.present & (channel < self.quantised)
            words += [*load_words_if(wanted, address + to_u64(channel), 2), self.fetch_scale(row, channel, wanted)]
        if channels.among.stop > self.quantised:
            wanted = row.present & (channel >= self.quantised)
            words += load_words_if(wanted, address + to_u64(self.rope_at + 2 * (channel - self.quantised)), 4)
        return words

    def decode(self, words: list[Int32], channels: Channels) -> Piece:
        if channels.among.start >= self.quantised:
            return Piece(self.convert("bf16", words))
        small = Piece(self.convert("f16", widen_e4m3(words[0]) + widen_e4m3(words[1])), self.decode_scale(words[2]))
        if channels.among.stop <= self.quantised:
            return small
        is_small, rope = channels.first < self.quantised, self.convert("bf16", words[3:])
        return Piece([where(is_small, a, b) for a, b in zip(small.pairs, rope, strict=True)], where(is_small, small.factor, 1.0))


class DeepseekV32(Packed):
    """512 e4m3, a float32 scale for each 128 of them, and the bfloat16 channels."""

    quantised, rope_at = 512, 528

    def address(self, row: Row) -> Int64:
        return row_address(row.tensor, row.place)

    def fetch_scale(self, row: Row, channel: Int32, when: Boolean) -> Int32:
        return load_if(when, self.address(row) + to_u64(self.quantised + (channel >> 7) * 4), 0)

    def decode_scale(self, word: Int32) -> Float32:
        return as_float(word)


class DeepseekV4(Packed):
    """A page holds every row's 448 e4m3 and bfloat16 channels, and then every row's e8m0 scales, one for each 64 channels."""

    quantised, rope_at = 448, 448
    ROW_BYTES, SCALE_BYTES = 576, 8

    def address(self, row: Row) -> Int64:
        return self._page(row) + to_u64(row.place.row) * self.ROW_BYTES

    def fetch_scale(self, row: Row, channel: Int32, when: Boolean) -> Int32:
        scales = self._page(row) + to_u64(row.page_size) * self.ROW_BYTES + to_u64(row.place.row) * self.SCALE_BYTES
        return load_if(when, scales + to_u64(channel >> 6), 0, element="u8")

    def decode_scale(self, word: Int32) -> Float32:
        return as_float(maximum(word << 23, 1 << 22))  # the code 0 stands for 2^-127, a subnormal number

    def _page(self, row: Row) -> Int64:
        return row.tensor.address + to_u64(row.place.page) * row.tensor.page_stride
