"""A whole sparse layer beside the best stack of public kernels."""

import functools

from ..comparison import OURS, Record
from ..layer import LayerCell
from ..topk import K
from .suite import Suite, best_peer, cell_table

BATCHES = ((1, 32 * K), (1, 128 * K), (8, 128 * K), (32, 32 * K), (32, 128 * K), (128, 32 * K))  # (requests, length)
CELLS = [LayerCell(group, heads, *batch) for group, heads in (("few", 16), ("many", 128)) for batch in BATCHES]


def beside_the_best(record: Record) -> dict[str, str]:
    row = {"ours, µs": f"{record.us[OURS]:.1f}"}
    if best := best_peer(record):
        row |= {"best stack, µs": f"{record.us[best]:.1f}", "its top-k": best, "speed-up": f"{record.us[best] / record.us[OURS]:.2f}"}
    return row | {"floor, µs": f"{record.floor_us:.1f}"}


LAYER = Suite(
    "score, select and attend beside DeepGEMM, each top-k and FlashMLA",
    CELLS,
    functools.partial(cell_table, describe=beside_the_best),
    has_groups=True,
)
