"""What a suite is, and the summaries that several share."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ..comparison import OURS, TORCH, Bench, Cell, Record, compare
from ..peers import RANKED

Table = list[dict[str, str]]
"""Rows of text by column heading. A row may leave columns out."""

FLOOR, BEST_PEER = "floor", "best peer"


def times_of(record: Record) -> dict[str, str]:
    """Each contender's microseconds, with ! on a wrong result, and the floor."""
    times = {name: f"{us:.1f}{'!' * (name in record.wrong)}" for name, us in record.us.items()}
    return times if record.floor_us is None else times | {FLOOR: f"{record.floor_us:.1f}"}


class Suite(NamedTuple):
    about: str
    cells: Sequence[Cell]
    summarise: Callable[[Sequence[Record]], Table]
    describe: Callable[[Record], dict[str, str]] = times_of  # one cell's row
    measure: Callable[[Iterable[Any], Bench], Iterator[Record]] = compare
    has_groups: bool = False  # whether `group_lines` applies


def compare_by_class(cells: Iterable[Cell], bench: Bench) -> Iterator[Record]:
    """As `compare`, but cells of two classes never share a graph. A prefill lowers the clock, which would slow a decode beside it."""
    for _, alike in itertools.groupby(cells, type):
        yield from compare(alike, bench)


def best_peer(record: Record) -> str | None:
    """A peer that gave a wrong result does not count."""
    return min((name for name in record.us if name in RANKED and name not in record.wrong), key=record.us.__getitem__, default=None)


def best_peer_us(record: Record) -> float | None:
    return record.us[name] if (name := best_peer(record)) else None


class GroupScore(NamedTuple):
    """Of the cells where cute_topk was right. Means are geometric."""

    group: str
    cells: int
    right: int
    over_peer: list[float]
    over_torch: list[float]
    of_floor: list[float]


def group_scores(records: Sequence[Record]) -> Iterator[GroupScore]:
    for group in dict.fromkeys(record.group for record in records):
        own = [record for record in records if record.group == group]
        timed = [record for record in own if OURS in record.us and OURS not in record.wrong]
        yield GroupScore(
            group,
            cells=len(own),
            right=sum(record.right for record in own),
            over_peer=[best / record.us[OURS] for record in timed if (best := best_peer_us(record))],
            over_torch=[record.us[TORCH] / record.us[OURS] for record in timed if TORCH in record.us and TORCH not in record.wrong],
            of_floor=[record.us[OURS] / record.floor_us for record in timed if record.floor_us],
        )


def group_lines(records: Sequence[Record]) -> Iterator[str]:
    mean = statistics.geometric_mean
    for score in group_scores(records):
        parts = [f"{score.group:8} {score.right} of {score.cells} cells right"]
        if score.over_peer:
            parts.append(f"speed-up over the best peer: mean {mean(score.over_peer):.2f}, worst {min(score.over_peer):.2f}")
        if score.of_floor:
            parts.append(f"{mean(score.of_floor):.2f} x floor")
        if score.over_torch:
            parts.append(f"{mean(score.over_torch):.1f} x as fast as PyTorch")
        yield "; ".join(parts)


def group_table(records: Sequence[Record]) -> Table:
    mean, table = statistics.geometric_mean, []
    for score in group_scores(records):
        row = {"group": score.group, "cells right": f"{score.right} of {score.cells}"}
        if score.over_peer:
            row |= {"speed-up over the best peer": f"{mean(score.over_peer):.2f}", "worst cell": f"{min(score.over_peer):.2f}"}
        if score.over_torch:
            row["speed-up over PyTorch"] = f"{mean(score.over_torch):.1f}"
        if score.of_floor:
            row["time / floor"] = f"{mean(score.of_floor):.2f}"
        table.append(row)
    return table


def cell_table(records: Sequence[Record], describe: Callable[[Record], dict[str, str]]) -> Table:
    """A row for each cell. One that failed or was wrong says so."""
    table = []
    for record in records:
        row = {"cell": f"{record.group} {record.cell}"} | ({} if record.error else describe(record))
        table.append(row if record.right else row | {"fault": (record.error or f"wrong: {', '.join(record.wrong)}")[:200]})
    return table
