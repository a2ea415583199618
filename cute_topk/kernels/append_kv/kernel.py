"""One block writes one token's rows. It loads them without waiting for their slot, which only decides whether they are stored."""

from functools import reduce

from cutlass import Boolean, Float32, Int32, Int64, const_expr, cute

from ..common.paging import Place, head_address, row_address
from ..common.vectors import CHANNELS, load_vector, store_vector, to_floats, to_words
from ..contract import PagedTensor
from ..formats import PACKED, SMALLEST_AMAX, PackedFormat
from ..primitives.arithmetic import divide, fabs, fmax, fmin, in_range, minimum, mul_rn, to_u64, where, where_record
from ..primitives.asm import as_bits, as_float
from ..primitives.convert import narrow_to_e4m3
from ..primitives.memory import load_per_row, store, store_narrow
from ..primitives.threads import pdl_trigger, pdl_wait, shfl_xor, thread
from .config import THREADS, AppendConfig, Arguments

LARGEST_FLOAT = 3.4028234663852886e38
V4_SCALE_BYTES = 8  # per row: seven scales and a zero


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
    page = divide(slot, arguments.page_size)
    return Place(page, slot - page * arguments.page_size), in_range(slot, arguments.pages * arguments.page_size)


@cute.jit
def _append_plain(config: AppendConfig, arguments: Arguments, token: Int32, slot: Int32) -> None:
    """The threads take the channels of K and then of V, head after head."""
    per_head = arguments.key.channels + arguments.value.channels
    for first in range(thread() * CHANNELS, arguments.kv_heads * per_head, THREADS * CHANNELS):
        _append_vector(config, arguments, token, slot, divide(first, per_head), first - divide(first, per_head) * per_head)


def _append_vector(config: AppendConfig, arguments: Arguments, token: Int32, slot: Int32, head: Int32, channel: Int32) -> None:
    of_key = channel < arguments.key.channels
    part, channel = where_record(of_key, arguments.key, arguments.value), where(of_key, channel, channel - arguments.key.channels)
    words = load_vector(head_address(part.new, token, head) + to_u64(channel) * 2)
    place, exists = _locate(arguments, slot)
    store_vector(config.dtype, config.stored, words, row_address(part.rows, place, head), part.scale, head, channel, exists)


def _scale_exponent(layout: PackedFormat, values: list[Float32]) -> Int32:
    """The biased exponent of the scale of this thread's group: max(amax, 1e-4) / 448, rounded up to a power of two. Ignores NaN."""
    amax = reduce(fmax, map(fabs, values), Float32(SMALLEST_AMAX))
    for step in range((layout.group // CHANNELS).bit_length() - 1):
        amax = fmax(amax, shfl_xor(amax, 1 << step))
    # 448 is 1.75 * 2^8, so a mantissa above 1.75 must carry into the exponent.
    return ((as_bits(fmin(amax, LARGEST_FLOAT)) + 0x1FFFFF) >> 23) - 8


def _field_addresses(config: AppendConfig, rows: PagedTensor, place: Place, page_size: Int32) -> tuple[Int64, Int64, Int64]:
    """Of a row's e4m3 channels, scales and RoPE channels."""
    layout = PACKED[config.format]
    if config.format == "deepseek_v32":
        row = row_address(rows, place)
        return row, row + layout.quantised, row + layout.quantised + 4 * layout.groups
    page = rows.address + to_u64(place.page) * rows.page_stride
    row = page + to_u64(place.row) * layout.data_bytes
    return row, page + to_u64(page_size) * layout.data_bytes + to_u64(place.row) * V4_SCALE_BYTES, row + layout.quantised


def _append_packed(config: AppendConfig, arguments: Arguments, token: Int32, slot: Int32) -> None:
    """Neighbouring lanes share a scale. Threads past the row's end load its last channels again, so that whole warps shuffle."""
    layout, channel = PACKED[config.format], thread() * CHANNELS
    words = load_vector(head_address(arguments.key.new, token, 0) + to_u64(minimum(channel, layout.dim - CHANNELS)) * 2)
    values = to_floats(config.dtype, words)
    exponent = _scale_exponent(layout, values)
    scaled = [mul_rn(value, as_float((254 - exponent) << 23)) for value in values]

    place, exists = _locate(arguments, slot)
    data, scales, rope = _field_addresses(config, arguments.key.rows, place, arguments.page_size)
    quantised, within = channel < layout.quantised, exists & (channel < layout.dim)
    store(data + to_u64(channel), narrow_to_e4m3(scaled[:4]), narrow_to_e4m3(scaled[4:]), when=exists & quantised)
    words = words if config.dtype == "bfloat16" else to_words("bfloat16", values)
    store(rope + Int64(channel - layout.quantised) * 2, *words, when=within & (channel >= layout.quantised))

    group, leads = to_u64(divide(channel, layout.group)), (channel & (layout.group - 1)) == 0
    if config.format == "deepseek_v32":
        store(scales + group * 4, exponent << 23, when=exists & quantised & leads)
    else:
        store_narrow(scales + group, where(quantised, exponent, 0), 8, when=within & leads)
