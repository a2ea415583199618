"""The indexer beside DeepGEMM, and by itself on bfloat16 keys and with the portable kernel."""

from collections.abc import Sequence
from dataclasses import replace

from ..comparison import OURS, Record
from ..indexer import PORTABLE, IndexerCell, PrefillCell
from ..topk import K
from .suite import Suite, Table, cell_table, compare_by_class, group_table, times_of

SELECTED = 2048
WITHOUT_PEERS = ("bfloat16", PORTABLE)


def _prefill(group: str, heads: int, length: int) -> PrefillCell:
    """A prefill runs eagerly, so its table is no wider than its keys."""
    return PrefillCell(group, heads, 1, 2048, length, width=length)


DECODE = [
    *(IndexerCell("decode", 64, requests, 1, n * K) for requests, n in ((1, 8), (1, 128), (8, 32), (32, 8), (32, 128), (128, 32))),
    *(IndexerCell("decode", 32, requests, 1, n * K) for requests, n in ((8, 128), (128, 8))),
    IndexerCell("decode", 64, 8, 2, 128 * K),
    *(IndexerCell("decode", heads, 32, 4, 32 * K) for heads in (64, 32)),
    IndexerCell("decode", 64, 32, 1, 128 * K, lens="mixed"),
    IndexerCell("decode", 32, 128, 2, 128 * K, lens="mixed"),
]
PREFILL = [_prefill("prefill", heads, n * K) for heads, n in ((64, 8), (64, 32), (64, 128), (32, 32))]

CELLS = [
    *DECODE,
    *(replace(cell, group="select", k=SELECTED) for cell in DECODE),
    IndexerCell("bfloat16", 64, 32, 1, 128 * K, keys="bfloat16"),
    *(IndexerCell(PORTABLE, 64, requests, next_n, n * K) for requests, next_n, n in ((1, 1, 128), (32, 1, 128), (32, 4, 32))),
    *PREFILL,
    *(replace(cell, group="select_prefill", k=SELECTED) for cell in PREFILL),
    replace(_prefill("bfloat16", 64, 128 * K), keys="bfloat16"),
    _prefill(PORTABLE, 64, 32 * K),
]


def describe(record: Record) -> dict[str, str]:
    row, us = times_of(record), record.us[OURS]
    if record.group == "bfloat16":
        row["TFLOP/s"] = f"{record.figures['flops'] / us / 1e6:.0f}"
        row["share of the memory rate"] = f"{record.figures['least_us_for_bytes'] / us:.0%}"
    if record.group == PORTABLE:
        row["portable / ours"] = f"{record.us[PORTABLE] / us:.2f}"
    return row


def summarise(records: Sequence[Record]) -> Table:
    """A row for each group that has peers, and for each cell of the others."""
    with_peers = [record for record in records if record.group not in WITHOUT_PEERS]
    return group_table(with_peers) + cell_table([record for record in records if record.group in WITHOUT_PEERS], describe)


INDEXER = Suite("scores and selection beside DeepGEMM and the floor", CELLS, summarise, describe, compare_by_class, has_groups=True)
