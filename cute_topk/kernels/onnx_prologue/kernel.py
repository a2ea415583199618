"""The blocks of one token share three jobs.

They normalise, rotate and store its heads of Q, K and V. They write the bounds of what it attends to. And under a slot
mapping, they turn the positions that it attends to into slots.
"""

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
    number, block_y, _ = cute.arch.block_idx()
    token = arguments.portion.first + number
    attends = number < arguments.portion.tokens
    request = find_request(arguments.batch, token)
    slot = written_slot(arguments.batch, request, token)
    first_row = where(attends, 0, arguments.heads)
    rows = arguments.heads + where(arguments.portion.first == 0, 2 * arguments.kv_heads, 0)
    token_blocks = cute.arch.grid_dim()[1]
    for row in range(first_row + block_y * WARPS + warp(), rows, token_blocks * WARPS):
        _write_head(config, arguments, request, token, slot, row)
    if attends:
        _prepare_attention(arguments, request, token, block_y * THREADS + thread(), token_blocks * THREADS)


@cute.jit
def _prepare_attention(arguments: Arguments, request: Request, token: Int32, rank: Int32, stride: Int32) -> None:
    """Write a token's bounds and slots. `rank` is this thread's index among the token's `stride` threads."""
    start, end = _window(arguments, request, token)
    selection_end = load_per_row(arguments.visibility.auxiliary_lengths, request.number, start, when=request.exists)
    if arguments.redirection.selected_slots != 0:
        _redirect_selection(arguments, request, token, selection_end, rank, stride)
    if arguments.redirection.window_slots != 0:
        shift = _redirect_window(arguments, request, token, end, rank, stride)
        start, end = start + shift, end + shift
    _write_bounds(arguments, request, token, start, end, selection_end, when=rank == 0)


@cute.jit
def _write_head(config: PrologueConfig, arguments: Arguments, request: Request, token: Int32, slot: Int32, row: Int32) -> None:
    """Transform and store one head, with one warp. `row` counts the heads of Q, then of K, then of V."""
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
    position = request.position(token)
    exists = in_range(slot, batch.pages * batch.page_size)
    for channel in range(lane() * CHANNELS, part.channels, WARP_CHANNELS):
        words = transformed_vector(config.dtype, transform, head, position, channel)
        if of_query:
            store(head_address(arguments.new_query, token - arguments.portion.first, number) + to_u64(channel) * 2, *words)
        else:
            store_vector(config.dtype, config.stored, words, target, part.scale, number, channel, exists)


def _window(arguments: Arguments, request: Request, token: Int32) -> tuple[Int32, Int32]:
    """Return the start and the end of a token's sliding window.

    A selection from the main cache stops at the start. So without a window, both are the end of the visible positions.
    """
    visibility = arguments.visibility
    position = request.position(token)
    capacity = Int64(where(request.exists, arguments.batch.capacity, 0))
    end = Int32(clamp(where(visibility.causal != 0, position + 1, request.past + Int64(request.length)), Int64(0), capacity))
    start = where(visibility.window > 0, Int32(clamp(position + 1 - visibility.window, Int64(0), Int64(end))), end)
    return start, end


@cute.jit
def _redirect_selection(arguments: Arguments, request: Request, token: Int32, end: Int32, rank: Int32, stride: Int32) -> None:
    """Write the slots of a token's selected positions, or -1 for those outside [0, `end`).

    Entries past the token's count are left as they were, because the attention is given the same count.
    """
    lists = arguments.redirection
    indices = lists.indices + to_u64(token) * lists.index_stride
    slots = lists.selected_slots + to_u64(token - arguments.portion.first) * to_u64(lists.k) * 4
    for entry in range(rank, clamp(load_per_row(lists.counts, token), 0, lists.k), stride):
        position = load_if(end > 0, indices + to_u64(entry) * 4, -1)
        store(slots + to_u64(entry) * 4, read_slot(arguments.batch, request, Int64(position), in_range(position, end)))


@cute.jit
def _redirect_window(arguments: Arguments, request: Request, token: Int32, end: Int32, rank: Int32, stride: Int32) -> Int32:
    """Write the slots that a token's window adds to the previous token's. Returns the offset from a position to its entry.

    Each request has `history` entries, and one more for each of its tokens. If there are more requests than tokens in
    the portion, a request's entries are placed by its first token and not by its number.
    """
    lists, batch, portion = arguments.redirection, arguments.batch, arguments.portion
    first = maximum(request.first, portion.first)
    segment = where(batch.requests <= portion.tokens, request.number, first - portion.first)
    lowest = _window(arguments, request, first)[0]
    listed = where(token > first, _window(arguments, request, token - 1)[1], lowest)
    shift = segment * lists.history + first - portion.first - lowest
    for entry in range(listed + shift + rank, end + shift, stride):
        store(lists.window_slots + to_u64(entry) * 4, read_slot(batch, request, Int64(entry - shift)))
    return shift


def _write_bounds(arguments: Arguments, request: Request, token: Int32, start: Int32, end: Int32, last: Int32, when: Boolean) -> None:
    """Write a token's column of the `Bound` table."""
    number = where(request.exists, request.number, -1)
    portion = arguments.portion
    for bound, value in ((Bound.REQUEST, number), (Bound.WINDOW_START, start), (Bound.WINDOW_END, end), (Bound.SELECTION_END, last)):
        store(arguments.visibility.bounds + (to_u64(portion.tokens) * bound.value + to_u64(token - portion.first)) * 4, value, when=when)
