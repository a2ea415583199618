"""How top-k's time depends on the scores: real ones, and ones built against the kernel's sample."""

from collections.abc import Sequence
from dataclasses import replace

from ..adversary import ATTACKS, UNPINNED, AdversaryCell
from ..comparison import OURS, Record
from ..topk import MAIN, K, M, TopkCell
from .suite import Suite, Table, best_peer_us

SHAPES = [TopkCell("scores", *kind, rows, length, M) for kind in MAIN for length in (128 * K, M) for rows in (1, 32)]
CELLS = [
    cell
    for shape in SHAPES
    for cell in (shape, replace(shape, data="indexer"), *(replace(AdversaryCell(**vars(shape)), data=attack) for attack in ATTACKS))
]


def summarise(records: Sequence[Record]) -> Table:
    """A row for each shape: the time on typical scores, and the others as multiples of it."""
    rows: dict[str, dict[str, str]] = {}
    typical: dict[str, float] = {}
    for record in records:
        data = record.shape["data"]
        shape = record.cell.removesuffix(f" {data}")
        row = rows.setdefault(shape, {"cell": shape})
        if record.error or {OURS, UNPINNED} & set(record.wrong):
            row[data] = "failed"
        elif data == "typical":
            typical[shape] = record.us[OURS]
            row["typical, µs"] = f"{typical[shape]:.1f}"
        elif shape in typical:
            row[data] = f"{record.us[OURS] / typical[shape]:.2f}x"
            if best := best_peer_us(record):
                row[f"{data}: speed-up over the best peer"] = f"{best / record.us[OURS]:.2f}"
            if UNPINNED in record.us:
                row[f"{data}, {UNPINNED}"] = f"{record.us[UNPINNED] / typical[shape]:.2f}x"
    return list(rows.values())


DATA = Suite("top-k on real indexer scores and on adversarial ones, as multiples of the typical time", CELLS, summarise)
