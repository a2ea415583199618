"""Draws top-k latency against length from the results of the `lengths` suite."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .comparison import OURS, TORCH, Record
from .results import Results
from .topk import K, M

LINES = {  # contender: (label, colour)
    TORCH: ("torch.topk", "#999999"),
    "deepselect": ("DeepSelect", "#e69f00"),
    "sglang_v2": ("SGLang", "#009e73"),
    "gvr": ("GVR", "#cc79a7"),
    OURS: ("cute_topk", "#0072b2"),
}


def draw(results: Results, path: Path) -> None:
    """A panel for each dtype and row count. The file's suffix decides its format."""
    import matplotlib
    from matplotlib.figure import Figure

    panels: dict[str, list[Record]] = {}
    for record in (record for record in results.records if not record.error):
        shape = record.shape
        panels.setdefault(f"{shape['dtype']}, k = {shape['k']}, {shape['rows']} row{'s' * (shape['rows'] > 1)}", []).append(record)
    if not panels:
        raise ValueError(f"no cell of the lengths suite was measured on {results.title}")

    # Text stays text and identifiers stay fixed, so that an SVG is small and changes only with the results.
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "bench"}):
        figure = Figure(figsize=(2.5 * len(panels), 3.2), layout="constrained")
        axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for panel, (title, records) in zip(axes, panels.items(), strict=True):
            _draw_panel(panel, title, records)
        axes[0].set_ylabel(f"µs on {results.title}")
        lines = {line.get_label(): line for panel in axes for line in panel.get_lines()}
        figure.legend(lines.values(), lines.keys(), loc="outside upper center", ncols=len(lines), frameon=False)
        figure.savefig(path, dpi=120, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_panel(panel: Any, title: str, records: Sequence[Record]) -> None:
    lengths = [record.shape["length"] for record in records]
    panel.plot(lengths, [record.floor_us for record in records], label="floor", color="black", linestyle=":", linewidth=1)
    for name, (label, colour) in LINES.items():
        if points := [(record.shape["length"], record.us[name]) for record in records if name in record.us and name not in record.wrong]:
            panel.plot(*zip(*points, strict=True), label=label, color=colour, linewidth=2.4 if name == OURS else 1.3)
    panel.set(title=title, xlabel="scores in a row", xscale="log", yscale="log")
    panel.set_xticks(lengths[::2], [f"{length // M}M" if length >= M else f"{length / K:g}K" for length in lengths[::2]])
    panel.yaxis.get_major_locator().set_params(subs=(1, 2, 5))
    panel.yaxis.set_major_formatter("{x:g}")
    panel.minorticks_off()
    panel.grid(alpha=0.25)
    panel.spines[["top", "right"]].set_visible(False)
