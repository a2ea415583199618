"""Neighbouring lanes take one key, eight channels each. They load it without waiting for its slot, which only decides the stores."""

from cutlass import Boolean, Float32, Int32, Int64, cute

from ..common.paging import Place, key_address, key_scale_address
from ..common.vectors import CHANNELS, group_amax, load_vector, scale_by_power_of_two
from ..formats import BITS, E4M3_MAX, SMALLEST_AMAX
from ..primitives.arithmetic import div_rn, divide, fmax, in_range, minimum, to_u64, where
from ..primitives.asm import as_bits
from ..primitives.convert import narrow_to_e4m3, pack_pairs, unpack
from ..primitives.memory import load, load_per_row, store, store_narrow
from ..primitives.threads import pdl_trigger, pdl_wait, thread
from .config import THREADS, AppendIndexConfig, Arguments


def append_index(config: AppendIndexConfig, arguments: Arguments) -> None:
    if config.use_pdl:
        pdl_wait()
        pdl_trigger()
    keys, lanes = arguments.keys, config.dim // CHANNELS
    token, channel = cute.arch.block_idx()[0] * (THREADS // lanes) + divide(thread(), lanes), (thread() & lanes - 1) * CHANNELS
    slot = load_per_row(arguments.slots, token, -1, when=token < arguments.tokens)
    source = arguments.new.address + to_u64(minimum(token, arguments.tokens - 1)) * arguments.new.pitch
    source += to_u64(channel * (BITS[config.kind] // 8))
    if config.kind == "f32":
        values = [load(source + 4 * number, Float32) for number in range(CHANNELS)]
    else:
        values = [value for word in load_vector(source) for value in unpack(config.kind, word)]

    if config.key_kind == "e4m3":
        values, scale = _quantise(arguments, values, lanes)
        words = [narrow_to_e4m3(values[first : first + 4], config.has_fp8) for first in (0, 4)]
    else:
        words, scale = pack_pairs(config.key_kind, values), Float32(1.0)
    page = divide(slot, keys.page_size)
    place, exists = Place(page, slot - page * keys.page_size), in_range(slot, keys.pages * keys.page_size)
    _store(key_address(keys, place) + to_u64(channel * (BITS[config.key_kind] // 8)), words, exists)
    _store(key_scale_address(keys, place), [as_bits(scale)], exists & (keys.scales != 0) & (channel == 0))


def _quantise(arguments: Arguments, values: list[Float32], lanes: int) -> tuple[list[Float32], Float32]:
    """The values over their key's scale, and that scale. It is 1 in a cache without scales."""
    amax = group_amax(values, lanes)
    scale = where(arguments.round_scale != 0, scale_by_power_of_two([], amax)[1], div_rn(fmax(amax, SMALLEST_AMAX), E4M3_MAX))
    scale = where(arguments.keys.scales != 0, scale, 1.0)
    return [div_rn(value, scale) for value in values], scale


@cute.jit
def _store(address: Int64, words: list[Int32], when: Boolean) -> None:
    """Store at any address."""
    if Int32(address) & 4 * len(words) - 1 == 0:
        store(address, *words, when=when)
    else:
        _store_bytes(address, words, when)


def _store_bytes(address: Int64, words: list[Int32], when: Boolean) -> None:
    for byte in range(4 * len(words)):
        store_narrow(address + byte, words[byte // 4] >> 8 * (byte % 4), 8, when=when)
