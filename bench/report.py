"""Markdown from the JSON results: a page of all cells for each GPU, and the summaries in the README and the manual."""

import re
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from .results import Results, load_all, slug
from .suites import SUITES
from .suites.suite import Table, cell_table, group_scores

MARKED = re.compile(r"(?P<opening><!-- bench (?P<words>\w[\w =-]*) -->\n).*?(?P<closing><!-- /bench -->)", re.DOTALL)
MANUAL_GPU = "NVIDIA H200"  # any other has only its page in bench/results

HEADLINE = "headline"
HEADLINE_ROWS = {  # by suite and group
    ("layer", "few"): "a whole DeepSeek V3.2 layer, 16 heads",
    ("layer", "many"): "a whole DeepSeek V3.2 layer, 128 heads",
    ("indexer", "select"): "score and select, decode",
    ("indexer", "select_prefill"): "score and select, prefill",
    ("topk", "long"): "top-k, 1 to 66 rows of 128K to 1M",
    ("topk", "short"): "top-k, rows of 8K to 32K",
    ("topk", "mixed"): "top-k, mixed lengths",
    ("topk", "wide"): "top-k, 256 to 4096 rows",
    ("topk", "hard"): "top-k, plateaus, slopes and periodic scores",
    ("attention", "few"): "attention, FP8 MLA, 8 or 16 heads",
    ("attention", "many"): "attention, FP8 MLA, 64 or 128 heads",
    ("attention", "bf16"): "attention, bfloat16 MLA",
    ("attention", "gqa"): "attention, GQA",
    ("attention", "prefill"): "attention, prefill",
}


def markdown(table: Table) -> str:
    headings = list(dict.fromkeys(heading for row in table for heading in row))
    rows = [headings, ["---"] * len(headings), *([row.get(heading, "") for heading in headings] for row in table)]
    return "".join("| " + " | ".join(text.replace("|", "\\|") for text in row) + " |\n" for row in rows)


def write_gpu_pages(folder: Path) -> None:
    found = load_all(folder)
    for gpu in dict.fromkeys(results.gpu for results in found):
        sections = [f"# {gpu}\n\nWritten by `python -m bench`. Times are in microseconds; ! marks a wrong result.\n"]
        for name, suite in SUITES.items():
            for results in (results for results in found if (results.gpu, results.suite) == (gpu, name)):
                environment = ", ".join(f"{key} {value}" for key, value in results.environment.items())
                table = markdown(cell_table(results.records, suite.describe))
                sections.append(f"## {name}: {results.title}\n\n{suite.about}; {environment}.\n\n{table}")
        (folder / f"{slug(gpu)}.md").write_text("\n".join(sections), encoding="utf-8")


def summary(found: Sequence[Results], suite: str, groups: Sequence[str] = ()) -> str:
    """A suite's table for each run of it on the manual's GPU, or only the part on some groups of its cells."""
    if suite not in SUITES:
        raise ValueError(f"a marker must name {HEADLINE} or one of the suites {', '.join(SUITES)}, got {suite!r}")
    tables, elsewhere = [], []
    for results in (results for results in found if results.suite == suite):
        if not (records := [record for record in results.records if not groups or record.group in groups]):
            continue
        if results.gpu == MANUAL_GPU:
            tables.append(f"{results.title}:\n\n{markdown(SUITES[suite].summarise(records))}")
        else:
            elsewhere.append(f" `bench/results/{slug(results.gpu)}.md` has the {results.gpu}'s cells.")
    return "\n".join(tables) or f"Not measured on the {MANUAL_GPU}.{''.join(dict.fromkeys(elsewhere))}\n"


def headline(found: Sequence[Results]) -> str:
    """The README's table. It leaves out a suite that has no whole run beside the peers, with warm code, on the manual's GPU."""
    runs = {results.suite: results for results in found if results.gpu == MANUAL_GPU and results.is_whole and not results.cold_code}
    table = []
    for (suite, group), label in HEADLINE_ROWS.items():
        records = [record for record in runs[suite].records if record.group == group] if suite in runs else []
        for score in (score for score in group_scores(records) if score.over_peer):
            label += f" ({score.right} of {score.cells} cells right)" * (score.right < score.cells)
            mean, worst = statistics.geometric_mean(score.over_peer), min(score.over_peer)
            table.append({"operation": label, "mean": f"{mean:.2f}", "worst": f"{worst:.2f}"})
    caption = f"Speed-up on an {MANUAL_GPU} over the fastest peer in each cell, as the geometric mean and the worst cell:"
    return f"{caption}\n\n{markdown(table)}" if table else f"Not measured on the {MANUAL_GPU}.\n"


def rewrite_pages(pages: Iterable[Path], folder: Path) -> list[Path]:
    """Refill what stands between `<!-- bench SUITE [GROUP ...] -->` or `<!-- bench headline -->` and `<!-- /bench -->`.

    Returns the pages that changed.
    """
    found, changed = load_all(folder), []

    def refill(match: re.Match[str]) -> str:
        name, *groups = match["words"].split()
        return f"{match['opening']}{headline(found) if name == HEADLINE else summary(found, name, groups)}\n{match['closing']}"

    for page in pages:
        before = page.read_text(encoding="utf-8")
        if (after := MARKED.sub(refill, before)) != before:
            page.write_text(after, encoding="utf-8")
            changed.append(page)
    return changed
