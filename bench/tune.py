"""Regenerates top-k's tuning table. From the table that the GPU has now, it keeps changing the one field that gains the most."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from cute_topk.kernels.contract import Device
from cute_topk.kernels.topk import tuning
from cute_topk.kernels.topk.tuning import Table, Tier

from .comparison import Bench, Contender, compare
from .forced import build, call_with, choice_for, described
from .peers import Peers
from .topk import MAIN, TopkCell, TopkProblem

LEAST_GAIN = 0.005  # about the noise in a mean over a tier's cells
COMPILED = {"threads": (256, 384, 512), "vectors": (2, 4), "stages": (2, 3, 4)}
SCALED = (
    *("max_resident_len", "single_block_bytes", "samples_in_top", "cluster_samples_in_top"),
    *("prefetched_bytes", "saturating_blocks", "split_cost_bytes", "min_split_bytes"),
)
# None is a length of the benchmark, so that its figures stay a fair test of the table.
WORKLOADS = (
    *((length, "equal", "typical") for length in (7_000, 12_000, 20_000, 90_000, 600_000)),
    (300_000, "equal", "runs"),
    (900_000, "mixed", "typical"),
)
WIDTH = 900_000


@dataclass(frozen=True)
class TuningCell(TopkCell):
    """Its contenders are tables."""

    tables: tuple[Table, ...] = ()

    def problem(self, seed: int, device: torch.device) -> TopkProblem:
        return _TuningProblem(self, device)


class _TuningProblem(TopkProblem):
    cell: TuningCell

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        choices = (choice_for(self.cell, described(self.logits.device), table) for table in self.cell.tables)
        return {str(number): Contender(call_with(self, choice), self.is_selection) for number, choice in enumerate(choices)}


def neighbours(tier: Tier, quick: bool) -> Iterator[Tier]:
    """The tier with one field changed."""
    for name in SCALED:
        if value := getattr(tier, name):
            unit = 16 if name.endswith("_bytes") else 1
            yield from (replace(tier, **{name: max(round(value * factor / unit), 1) * unit}) for factor in (2 / 3, 3 / 2))
    for name, values in () if quick else COMPILED.items():
        yield from (replace(tier, **{name: value}) for value in values if value != getattr(tier, name))


def _row_counts(tier: Tier, device: Device) -> list[int]:
    shares = (0, 0.05, 0.15, 0.4, 0.6) if tier.blocks_per_sm == 1 else (tier.blocks_per_sm - 0.9, tier.blocks_per_sm - 0.2)
    return [max(round(share * device.sm_count), 1) for share in shares]


def _mean_times(tables: Sequence[Table], rows: Sequence[int], bench: Bench) -> list[float]:
    device = described(bench.device)
    shapes = [(*kind, count, length, WIDTH, lens, data) for kind in MAIN for count in rows for length, lens, data in WORKLOADS]
    cells = [TuningCell("tune", *shape, tuple(tables)) for shape in shapes]
    build((choice_for(cell, device, table) for cell in cells for table in tables), device)
    records = list(compare(cells, bench))
    if failed := [record for record in records if not record.right]:
        raise ValueError(f"{failed[0].cell} went wrong while tuning: {failed[0].error or failed[0].wrong}")
    return [statistics.geometric_mean(record.us[str(number)] for record in records) for number in range(len(tables))]


def tuned_table(bench: Bench, rounds: int, quick: bool) -> Table:
    device = described(bench.device)
    table = tuning.table(device.limits.arch)
    for index in range(len(table)):
        for _ in range(rounds):
            tables = [table, *((*table[:index], tier, *table[index + 1 :]) for tier in neighbours(table[index], quick))]
            times = _mean_times(tables, _row_counts(table[index], device), bench)
            best = min(range(len(tables)), key=times.__getitem__)
            print(f"{times[0]:.2f} µs with {table[index]}\n{times[best]:.2f} µs with {tables[best][index]}", flush=True)
            if times[best] > times[0] * (1 - LEAST_GAIN):
                break
            table = tables[best]
    return table
