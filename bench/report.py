"""Markdown from the JSON results: a page of all cells for each GPU, and the summaries in the manual."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from .results import Results, load_all, slug
from .suites import SUITES
from .suites.suite import Table, cell_table

MARKED = re.compile(r"(<!-- bench (?P<suite>\w+)(?: (?P<group>\S+))? -->\n).*?(<!-- /bench -->)", re.DOTALL)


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


def summary(found: Sequence[Results], suite: str, group: str | None = None) -> str:
    """A suite's table for each run of it, or only the part on one group of its cells."""
    if suite not in SUITES:
        raise ValueError(f"a marker must name one of the suites {', '.join(SUITES)}, got {suite!r}")
    tables = []
    for results in (results for results in found if results.suite == suite):
        if records := [record for record in results.records if group in (None, record.group)]:
            tables.append(f"{results.title}:\n\n{markdown(SUITES[suite].summarise(records))}")
    return "\n".join(tables) or "Not measured.\n"


def rewrite_pages(pages: Iterable[Path], folder: Path) -> list[Path]:
    """Refill what stands between `<!-- bench SUITE [GROUP] -->` and `<!-- /bench -->`. Returns the pages that changed."""
    found, changed = load_all(folder), []
    for page in pages:
        before = page.read_text(encoding="utf-8")
        after = MARKED.sub(lambda match: f"{match[1]}{summary(found, match['suite'], match['group'])}\n{match[4]}", before)
        if after != before:
            page.write_text(after, encoding="utf-8")
            changed.append(page)
    return changed
