"""What the kernel asks of a cache format."""

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Boolean, Float32, Int32

from ....common.paging import Place
from ....contract import PagedTensor
from ....formats import Storage
from ....primitives.convert import pack, unpack


class Row(NamedTuple):
    """One row of one KV head, in the keys or in the values."""

    tensor: PagedTensor
    page_size: Int32
    kv_head: Int32
    place: Place
    present: Boolean


class Channels(NamedTuple):
    """The eight channels of a row that a lane wants."""

    first: Int32
    among: range  # where `first` lies, as far as it is known at compile time


class Piece(NamedTuple):
    """Eight channels: four pairs in the query's type, times a factor that is kept apart so that it costs no precision."""

    pairs: list[Int32]
    factor: Float32 | None = None  # the same for all channels of a step


@dataclass(frozen=True)
class Format:
    """Loading and decoding are separate, so that a tile's loads can be under way while the tile before it is worked on."""

    storage: Storage
    kind: str  # the query's

    @property
    def has_channel_scales(self) -> bool:
        """Whether the source's `key_scale` and `value_scale` apply."""
        return False

    def fetch(self, row: Row, channels: Channels) -> list[Int32]:
        """Start the loads, and use none of their results. A row that is not present is not read, and decodes to zeros."""
        raise NotImplementedError

    def decode(self, words: list[Int32], channels: Channels) -> Piece:
        raise NotImplementedError

    def convert(self, kind: str, pairs: list[Int32]) -> list[Int32]:
        """Pairs of some kind as pairs of the query's."""
        return pairs if kind == self.kind else [pack(self.kind, *unpack(kind, pair)) for pair in pairs]
