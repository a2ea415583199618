"""Each block of the kernel writes one token's rows to the cache.

The loads of the rows do not wait for the load of the slot, which only decides where and whether they are stored.
"""

from typing import Any

from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ..common.paging import Place, field_address, head_address, row_address
from ..common.vectors import CHANNELS, group_amax, load_vector, scale_by_power_of_two, store_vector, to_floats
from ..formats import BITS, E2M1_MAX, FORMATS, KINDS, SMALLEST_E4M3, Field, Segment
from ..primitives.arithmetic import div_rn, divide, fmax, in_range, minimum, to_u64, where, where_record
from ..primitives.asm import as_bits
from ..primitives.convert import narrow_to_e2m1, narrow_to_e4m3, pack_pairs, unpack, widen_e4m3
from ..primitives.memory import load_per_row, store, store_narrow
from ..primitives.threads import pdl_trigger, pdl_wait, thread
from .config import THREADS, AppendConfig, Arguments


@cute.jit
def append_kv(config: AppendConfig, arguments: Arguments) -> None:
    if const_expr(config.use_pdl):
        pdl_wait()
        pdl_trigger()
    token = cute.arch.block_idx()[0]
    slot = load_per_row(arguments.slots, token)
    if const_expr(config.format == "plain"):
        _append_plain(config, arguments, token, slot)
    else:
        _append_packed(config, arguments, token, slot)


def _locate(arguments: Arguments, slot: Int32) -> tuple[Place, Boolean]:
    """Return a slot's page and row, and whether the cache has such a slot."""
    page = divide(slot, arguments.page_size)
    return Place(page, slot - page * arguments.page_size), in_range(slot, arguments.pages * arguments.page_size)


@cute.jit
def _append_plain(config: AppendConfig, arguments: Arguments, token: Int32, slot: Int32) -> None:
    """Write a token to a plain cache. The threads take the channels of K and then of V, head after head."""
    per_head = arguments.key.channels + arguments.value.channels
    for first in range(thread() * CHANNELS, arguments.kv_heads * per_head, THREADS * CHANNELS):
        _append_vector(config, arguments, token, slot, divide(first, per_head), first - divide(first, per_head) * per_head)


def _append_vector(config: AppendConfig, arguments: Arguments, token: Int32, slot: Int32, head: Int32, channel: Int32) -> None:
    """Copy 8 channels of one head. `channel` counts through K's channels and then V's."""
    of_key = channel < arguments.key.channels
    part = where_record(of_key, arguments.key, arguments.value)
    channel = where(of_key, channel, channel - arguments.key.channels)
    words = load_vector(head_address(part.new, token, head) + to_u64(channel) * 2)
    place, exists = _locate(arguments, slot)
    store_vector(config.dtype, config.stored, words, row_address(part.rows, place, head), part.scale, head, channel, exists)


def _append_packed(config: AppendConfig, arguments: Arguments, token: Int32, slot: Int32) -> None:
    """Write a token to a packed cache, 8 channels a thread. Neighbouring lanes share a scale.

    Threads past the row's end load its last channels again, so that whole warps take part in the shuffles.
    """
    format = FORMATS[config.format]
    channel = thread() * CHANNELS
    words = load_vector(head_address(arguments.key.new, token, 0) + to_u64(minimum(channel, format.dim - CHANNELS)) * 2)
    values = to_floats(config.dtype, words)
    place, exists = _locate(arguments, slot)

    def address(field: Field, element: Any = 0) -> Int64:
        return field_address(format, field, arguments.key.rows, place, arguments.page_size, element)

    for span, segment in format.by_channels.items():
        data, scales = segment
        within = channel - span.start
        wanted = exists & in_range(within, len(span))
        if scales:
            stored, scale = _quantise(segment, values)
            stores_scale = within & segment.group - 1 == 0
            store_narrow(address(scales, divide(within, segment.group)), scale, BITS[scales.dtype], when=wanted & stores_scale)
        else:
            stored = words if KINDS[config.dtype] == data.dtype else pack_pairs(data.dtype, values)
        store(address(data, within), *stored, when=wanted)
    for byte in format.padding:
        store_narrow(address(byte), Int32(0), 8, when=exists & (thread() == 0))


def _quantise(segment: Segment, values: list[Float32]) -> tuple[list[Int32], Int32]:
    """Quantise a thread's channels. Returns the words that the segment stores, and the bits of their group's scale."""
    assert segment.scales
    amax = group_amax(values, segment.group // CHANNELS)
    if segment.data.dtype == "e2m1":
        code = narrow_to_e4m3([fmax(div_rn(amax, E2M1_MAX), SMALLEST_E4M3)] * 4)
        scale = unpack("f16", widen_e4m3(code)[0])[0]
        return [narrow_to_e2m1([div_rn(value, scale) for value in values])], code
    scaled, scale = scale_by_power_of_two(values, amax)
    return [narrow_to_e4m3(scaled[:4]), narrow_to_e4m3(scaled[4:])], as_bits(scale) >> 23 * (segment.scales.dtype == "e8m0")
