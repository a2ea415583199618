"""Chooses the scoring kernel for a checked call, cuts the rows into groups, and describes each launch."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import jit
from ..kernels.contract import Device, Divisor, TiledTensor
from ..kernels.indexer import config
from ..kernels.indexer.arguments import TILE, HopperArguments, PortableArguments, Problem
from ..kernels.indexer.config import HopperConfig, PortableConfig
from . import records
from .plans import VECTOR_BYTES, KernelCall, Offset

MOST_DECODE_ROWS = 512  # with `requests`, more rows than this are taken for a prefill, however many rows the table has
TABLE_LINE_ENTRIES = 32


class Scoring:
    """How one call's rows are scored. The problem holds tensors where the kernel wants addresses."""

    def __init__(
        self,
        signature: jit.Signature,
        hopper: Sequence[HopperConfig],
        portable: Sequence[PortableConfig],
        device: Device,
        problem: Problem,
        most_rows: int = 32,
    ) -> None:
        self._signature, self._device = signature, device
        table, rows = problem.table, problem.bounds.rows
        self._span_rows = table.rows_per_request if table.address is not None and table.requests.address is None else rows
        self._sharing, alignment = _rows_sharing_keys(problem), _alignment(problem)
        self.kernel: HopperConfig | PortableConfig
        if hopper and _suits_tma(problem, alignment):
            self.kernel = next((kernel for kernel in hopper if kernel.group_rows >= self._sharing), hopper[-1])
            self._group_rows = min(self.kernel.group_rows, self._span_rows, most_rows)
        else:
            self.kernel = next(kernel for kernel in portable if alignment % kernel.access == 0)
            self._group_rows = min(self.kernel.group_rows(problem.heads), self._span_rows, most_rows)
        self._span_groups = math.ceil(self._span_rows / self._group_rows)
        self.groups = rows // self._span_rows * self._span_groups

    def rows_of(self, groups: range) -> range:
        places = (divmod(group, self._span_groups) for group in (groups.start, groups.stop))
        return range(*(span * self._span_rows + within * self._group_rows for span, within in places))

    def portions(self, most_rows: int) -> list[range]:
        """The fewest ranges of groups, of about equal size, that have at most so many rows each."""
        count = math.ceil(self.groups / (most_rows // self._group_rows)) if len(self.rows_of(range(self.groups))) > most_rows else 1
        return [range(self.groups * number // count, self.groups * (number + 1) // count) for number in range(count)]

    def call(self, groups: range, problem: Problem) -> KernelCall:
        """The launch for some groups, whose first row is the first of the problem's output."""
        kernel, blocks, keys = self.kernel, self._device.sm_count, problem.keys
        problem = problem._replace(first_row=self.rows_of(groups).start)
        schedule = config.schedule(self._span_rows, self._group_rows, groups, blocks, kernel.query_cost)
        table_lines = Divisor.of(max(math.ceil(problem.table.width / TABLE_LINE_ENTRIES), 1))
        if isinstance(kernel, PortableConfig):
            head_tiles = Divisor.of(kernel.head_tiles(problem.heads))
            arguments: Any = PortableArguments(problem, schedule, Divisor.of(keys.page_size), table_lines, head_tiles)
            return KernelCall(self._signature, kernel, (blocks, 1), arguments)
        q = problem.query.address
        arguments = HopperArguments(
            *_tensor_maps(kernel, problem),
            problem=problem,
            schedule=schedule,
            page_tiles=Divisor.of(math.ceil(keys.page_size / TILE)),
            groups=Divisor.of(len(groups)),
            table_lines=table_lines,
            query_bytes=q[0].nbytes * q[0].is_contiguous(),
            lone=int(self.groups == 1 and problem.table.requests.address is None and problem.bounds.starts.address is None),
            read_once=int(self._sharing <= self._group_rows),
        )
        return KernelCall(self._signature, kernel, (blocks, 1), arguments)


def _rows_sharing_keys(problem: Problem) -> int:
    """A guess at how many neighbouring rows read the same keys. It picks a kernel, and a wrong one costs only time."""
    table, bounds = problem.table, problem.bounds
    if table.requests.address is not None:
        return (
            bounds.rows
            if bounds.rows > max(MOST_DECODE_ROWS, table.rows)
            else max(math.ceil(bounds.rows / max(table.rows, 1)), bounds.next_n)
        )
    if table.address is not None:
        return table.rows_per_request
    return bounds.next_n if bounds.starts.address is not None and bounds.lens.address is not None else bounds.rows


def _address(value: Tensor | Offset | None) -> int:
    return 0 if value is None else value.data_ptr() if isinstance(value, Tensor) else value.tensor.data_ptr() + value.bytes


def _alignment(problem: Problem) -> int:
    """The largest power of two up to 16 that divides every key's address. A scale's is then a multiple of that, or of 4."""
    keys = problem.keys
    return math.gcd(VECTOR_BYTES, _address(keys.address), keys.page_stride, keys.row_stride)


def _suits_tma(problem: Problem, alignment: int) -> bool:
    """A tile must lie within one page, and TMA needs multiples of 16 bytes."""
    keys, table = problem.keys, problem.table
    one_page = (keys.pages if table.address is None else table.width) == 1
    aligned = math.gcd(alignment, _address(keys.scales), keys.scale_stride) == VECTOR_BYTES and records.is_aligned(problem.query.address)
    distinct = (keys.row_stride > 0 or keys.page_size == 1) and (keys.pages == 1 or keys.page_stride > 0)  # not expanded from one
    return aligned and distinct and keys.pages > 0 and (one_page or keys.page_size % TILE == 0)


def _tensor_maps(kernel: HopperConfig, problem: Problem) -> tuple[TiledTensor, TiledTensor | None]:
    """A dimension of size 1 has a stride of 0 here, in place of which TMA gets that of a dense tensor."""
    keys = problem.keys
    row_stride, sizes = keys.row_stride or kernel.key_bytes, (keys.page_size, keys.pages)
    strides = row_stride, keys.page_stride or row_stride * keys.page_size
    key_map = TiledTensor(keys.address, 1, (kernel.key_bytes, *sizes), strides, (config.SWIZZLE, TILE, 1), config.SWIZZLE)
    scale_stride = keys.scale_stride if keys.pages > 1 else VECTOR_BYTES * math.ceil(keys.page_size / 4)
    return key_map, None if keys.scales is None else TiledTensor(keys.scales, 4, sizes, (scale_stride,), (TILE, 1))
