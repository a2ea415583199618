"""What the Hopper kernel's idle warps fetch into the L2 cache, so that memory is busy while the producer still works out its runs.

All of it is a guess at what some block will read: a wrong one costs only time.
"""

from cutlass import Boolean, Int32, cute

from ..common.paging import request_row
from ..common.row_bounds import row_bounds
from ..primitives.arithmetic import fast_divmod, in_range, minimum, to_u64
from ..primitives.cluster import prefetch_bulk, prefetch_bulk_tensor, prefetch_tensor_map
from ..primitives.memory import load_per_row, prefetch
from ..primitives.threads import lane, thread
from .arguments import TILE, HopperArguments
from .config import SWIZZLE, HopperConfig
from .operands import first_key_in_page, load_tile_page, prefetch_lens_and_table, prefetch_weight
from .schedule import lone_tile

EARLY_BYTES = 16 << 10  # of keys for each block: about what memory can deliver until the producers' first copies


def prefetch_descriptors(arguments: HopperArguments) -> None:
    """Prefetch the TMA descriptors, and the first lengths. A prefetch is safe while the kernel before still writes."""
    lens = arguments.problem.bounds.lens.address
    prefetch(lens, when=lens != 0)
    prefetch_tensor_map(arguments.key_map)
    prefetch_tensor_map(arguments.scale_map, when=arguments.problem.keys.scales != 0)


def prefetch_inputs(arguments: HopperArguments) -> None:
    """With warps 1 to 3, prefetch the first queries and the table's first 1.6 MB."""
    prefetch_lens_and_table(arguments.problem, arguments.table_lines, thread() - 32)
    row = arguments.problem.first_row + cute.arch.block_idx()[0]
    prefetch_query(arguments, row, (thread() == 64) & (row < arguments.problem.bounds.rows))


def prefetch_query(arguments: HopperArguments, row: Int32, when: Boolean) -> None:
    """Prefetch one row's query and weights."""
    problem = arguments.problem
    prefetch_bulk(
        problem.query.address + to_u64(row) * problem.query.token_stride, arguments.query_bytes, when=when & (arguments.query_bytes != 0)
    )
    for head in (0, problem.heads - 1):
        prefetch_weight(problem, row, head, when)


@cute.jit
def prefetch_first_tiles(config: HopperConfig, arguments: HopperArguments) -> None:
    """Prefetch the first tiles of every group, dealt out over the blocks in turn. So a page's number need not wait for a length."""
    problem, schedule = arguments.problem, arguments.schedule
    if lane() < EARLY_BYTES // (TILE * config.key_bytes):
        tile, group = fast_divmod(lone_tile(schedule, lane()), arguments.groups)
        span, within = fast_divmod(schedule.first_group + group, schedule.span_groups)
        row = span * schedule.span_rows + within * schedule.group_rows
        page = load_tile_page(arguments, *request_row(problem.table, load_per_row(problem.table.requests, row, span)), tile)
        start, length = row_bounds(problem.bounds, row)
        length = minimum(length, problem.width)
        if in_range(tile * TILE + (TILE - 1) - start, length) & (length > problem.skip_up_to) & in_range(page, problem.keys.pages):
            _prefetch_tile(config, arguments, tile, page)


@cute.jit
def prefetch_lone_tiles(config: HopperConfig, arguments: HopperArguments, page: Int32) -> None:
    """Prefetch the first tiles of a `lone_run`, whose pages the lanes hold, without waiting to learn how many it has."""
    if (lane() < EARLY_BYTES // (TILE * config.key_bytes)) & in_range(page, arguments.problem.keys.pages):
        _prefetch_tile(config, arguments, lone_tile(arguments.schedule, lane()), page)


def _prefetch_tile(config: HopperConfig, arguments: HopperArguments, tile: Int32, page: Int32) -> None:
    first_key = first_key_in_page(arguments, tile)
    for byte in range(0, config.key_bytes, SWIZZLE):
        prefetch_bulk_tensor(arguments.key_map, [byte, first_key, page])
    prefetch_bulk_tensor(arguments.scale_map, [first_key, page], when=arguments.problem.keys.scales != 0)
