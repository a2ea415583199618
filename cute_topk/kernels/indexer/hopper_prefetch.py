"""What the Hopper kernel's idle warps fetch into the L2 cache, so that memory is busy while the producer still works out its runs.

All of it is a guess at what some block will read: a wrong one costs only time.
"""

from cutlass import Boolean, Int32, cute, range_constexpr

from ..common.paging import request_row
from ..common.row_bounds import row_bounds
from ..primitives.arithmetic import fast_divmod, in_range, minimum, to_u64, where
from ..primitives.cluster import prefetch_bulk, prefetch_bulk_tensor, prefetch_tensor_map
from ..primitives.memory import load_per_row, prefetch
from ..primitives.threads import lane, thread
from .arguments import TILE, HopperArguments
from .config import SWIZZLE, HopperConfig
from .operands import load_page

LINE_BYTES = 128
EARLY_BYTES = 32 << 10  # of keys for each block: about what memory can deliver until the producers' first copies


@cute.jit
def prefetch_inputs(arguments: HopperArguments) -> None:
    """Prefetch the first lengths and queries, the descriptors and the table's first 1.6 MB. That is safe while they are being written."""
    table, lens = arguments.problem.table, arguments.problem.bounds.lens.address
    if thread() < 32:
        prefetch(lens, when=lens != 0)
        prefetch_tensor_map(arguments.key_map)
        prefetch_tensor_map(arguments.scale_map, when=arguments.problem.keys.scales != 0)
    else:
        request, line = fast_divmod((thread() - 32) * cute.arch.grid_dim()[0] + cute.arch.block_idx()[0], arguments.table_lines)
        prefetch(table.address + to_u64(request) * table.stride + to_u64(line * LINE_BYTES), when=request < table.rows)
        row = arguments.problem.first_row + cute.arch.block_idx()[0]
        prefetch_query(arguments, row, (thread() == 64) & (row < arguments.problem.bounds.rows))


def prefetch_query(arguments: HopperArguments, row: Int32, when: Boolean) -> None:
    """Prefetch one row's query and weights."""
    problem = arguments.problem
    prefetch_bulk(
        problem.query.address + to_u64(row) * problem.query.token_stride, arguments.query_bytes, when=when & (arguments.query_bytes != 0)
    )
    size = where(problem.weights.dtype == 0, 4, 2)
    first = problem.weights.address + to_u64(row) * problem.weight_stride * to_u64(size)
    for head in (0, problem.heads - 1):
        prefetch(first + to_u64(head * size), when=when & (problem.weights.address != 0))


@cute.jit
def prefetch_first_tiles(config: HopperConfig, arguments: HopperArguments) -> None:
    """Prefetch the first tiles of every group, dealt out over the blocks in turn. So a page's number need not wait for a length."""
    problem, schedule = arguments.problem, arguments.schedule
    if lane() < EARLY_BYTES // (TILE * config.key_bytes):
        tile, group = fast_divmod(lane() * schedule.blocks.value + cute.arch.block_idx()[0], arguments.groups)
        span, within = fast_divmod(schedule.first_group + group, schedule.span_groups)
        row = span * schedule.span_rows + within * schedule.group_rows
        number, tile_in_page = fast_divmod(tile, arguments.page_tiles)
        page = load_page(problem, *request_row(problem.table, load_per_row(problem.table.requests, row, span)), number)
        start, length = row_bounds(problem.bounds, row)
        length = minimum(length, problem.width)
        if in_range(tile * TILE + (TILE - 1) - start, length) & (length > problem.skip_up_to) & in_range(page, problem.keys.pages):
            for byte in range_constexpr(0, config.key_bytes, SWIZZLE):
                prefetch_bulk_tensor(arguments.key_map, [byte, tile_in_page * TILE, page])
            prefetch_bulk_tensor(arguments.scale_map, [tile_in_page * TILE, page], when=problem.keys.scales != 0)
