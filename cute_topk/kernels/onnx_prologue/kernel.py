"""A token's blocks share three jobs: its heads of Q, K and V, its bounds, and under a slot mapping its slots."""

from cutlass import Boolean, Int32, Int64, const_expr, cute

from ..common.paging import Place, head_address, row_address
from ..common.vectors import CHANNELS, store_vector
from ..primitives.arithmetic import clamp, divide, in_range, maximum, to_u64, where, where_record
from ..primitives.memory import load_if, load_per_row, store
from ..primitives.threads import lane, pdl_trigger, pdl_wait, thread, warp
from .config import THREADS, WARPS, Arguments, Bound, PrologueConfig
from .requests import Request, find_request, read_slot, written_slot
from .rows import WARP_CHANNELS, Head, norm_factor, transformed_vector


@cute.jit
def onnx_prologue(config: PrologueConfig, arguments: Arguments) -> None:
    if const_expr(config.use_pdl):
        pdl_wait()
        pdl_trigger()
    number, turn, _ = cute.arch.block_idx()
    token, attends = arguments.portion.first + number, number < arguments.portion.tokens
    request = find_request(arguments.batch, token)
    slot = written_slot(arguments.batch, request, token)
    first_row, rows = where(attends, 0, arguments.heads), arguments.heads + where(arguments.portion.first == 0, 2 * arguments.kv_heads, 0)
    turns = cute.arch.grid_dim()[1]
    for row in range(first_row + turn * WARPS + warp(), rows, turns * WARPS):
        _write_head(config, arguments, request, token, slot, row)
    if attends:
        _prepare_attention(arguments, request, token, turn * THREADS + thread(), turns * THREADS)


@cute.jit
def _prepare_attention(arguments: Arguments, request: Request, token: Int32, own: Int32, stride: Int32) -> None:
    start, end = _window(arguments, request, token)
    selection_end = load_per_row(arguments.visibility.auxiliary_lengths, request.number, start, when=request.exists)
    if arguments.redirection.selected_slots != 0:
        _redirect_selection(arguments, request, token, selection_end, own, stride)
    if arguments.redirection.window_slots != 0:
        shift = _redirect_window(arguments, request, token, end, own, stride)
        start, end = start + shift, end + shift
    _write_bounds(arguments, request, token, start, end, selection_end, when=own == 0)


@cute.jit
def _write_head(config: PrologueConfig, arguments: Arguments, request: Request, token: Int32, slot: Int32, row: Int32) -> None:
    """`row` counts the heads of Q, then of K, then of V."""
    batch, transform = arguments.batch, arguments.transform
    of_query, of_value = row < arguments.heads, row >= arguments.heads + arguments.kv_heads
    number = row - where(of_query, 0, arguments.heads) - where(of_value, arguments.kv_heads, 0)
    part = where_record(of_value, arguments.value, arguments.key)
    address = head_address(where_record(of_query, arguments.query, part.new), token, number)
    weight = where(of_query, transform.query_weight, where(of_value, Int64(0), transform.key_weight))
    factor = norm_factor(config.dtype, transform, address, part.channels, weight != 0)
    head = Head(address, weight, factor, row < arguments.heads + arguments.kv_heads)

    page = divide(slot, batch.page_size)
    target = row_address(part.rows, Place(page, slot - page * batch.page_size), number)
    position, exists = request.position(token), in_range(slot, batch.pages * batch.page_size)
    for channel in range(lane() * CHANNELS, part.channels, WARP_CHANNELS):
        words = transformed_vector(config.dtype, transform, head, position, channel)
        if of_query:
            store(head_address(arguments.new_query, token - arguments.portion.first, number) + to_u64(channel) * 2, *words)
        else:
            store_vector(config.dtype, config.stored, words, target, part.scale, number, channel, exists)


def _window(arguments: Arguments, request: Request, token: Int32) -> tuple[Int32, Int32]:
    """Its start and end. Without one, both are where the visible positions end: a selection from the main cache stops at the start."""
    visibility, position = arguments.visibility, request.position(token)
    capacity = Int64(where(request.exists, arguments.batch.capacity, 0))
    end = Int32(clamp(where(visibility.causal != 0, position + 1, request.past + Int64(request.length)), Int64(0), capacity))
    start = where(visibility.window > 0, Int32(clamp(position + 1 - visibility.window, Int64(0), Int64(end))), end)
    return start, end


@cute.jit
def _redirect_selection(arguments: Arguments, request: Request, token: Int32, end: Int32, own: Int32, stride: Int32) -> None:
    """Entries past the token's count are left as they were: the attention is given the same count."""
    lists = arguments.redirection
    indices = lists.indices + to_u64(token) * lists.index_stride
    slots = lists.selected_slots + to_u64(token - arguments.portion.first) * to_u64(lists.k) * 4
    for entry in range(own, clamp(load_per_row(lists.counts, token), 0, lists.k), stride):
        position = load_if(end > 0, indices + to_u64(entry) * 4, -1)
        store(slots + to_u64(entry) * 4, read_slot(arguments.batch, request, Int64(position), in_range(position, end)))


@cute.jit
def _redirect_window(arguments: Arguments, request: Request, token: Int32, end: Int32, own: Int32, stride: Int32) -> Int32:
    """Each token lists what its window adds to its predecessor's. Returns what turns a position into its entry.

    A request has `history` entries and one for each token. Where requests outnumber the portion's tokens, they are ranked by those.
    """
    lists, batch, portion = arguments.redirection, arguments.batch, arguments.portion
    first = maximum(request.first, portion.first)
    rank = where(batch.requests <= portion.tokens, request.number, first - portion.first)
    lowest = _window(arguments, request, first)[0]
    listed = where(token > first, _window(arguments, request, token - 1)[1], lowest)
    shift = rank * lists.history + first - portion.first - lowest
    for entry in range(listed + shift + own, end + shift, stride):
        store(lists.window_slots + to_u64(entry) * 4, read_slot(batch, request, Int64(entry - shift)))
    return shift


def _write_bounds(arguments: Arguments, request: Request, token: Int32, start: Int32, end: Int32, last: Int32, when: Boolean) -> None:
    number, portion = where(request.exists, request.number, -1), arguments.portion
    for bound, value in ((Bound.REQUEST, number), (Bound.WINDOW_START, start), (Bound.WINDOW_END, end), (Bound.SELECTION_END, last)):
        store(arguments.visibility.bounds + (to_u64(portion.tokens) * bound.value + to_u64(token - portion.first)) * 4, value, when=when)
