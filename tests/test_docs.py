"""The manual's code runs, and its links lead somewhere.

A page's Python blocks run in order in one namespace, on the GPU if there is one. The line above a fence may be
`<!-- needs a GPU -->`, which skips the block without one, or `<!-- not run -->` for a fragment, which need only parse.
"""

import re
import sys
import textwrap
import types
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("README.md"), *ROOT.glob("docs/*.md")])
FENCED = re.compile(
    r"^(?: *<!-- (?P<note>needs a GPU|not run) -->\n+)?(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```",
    re.DOTALL | re.MULTILINE,
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_blocks(page, namespace):
    text = page.read_text(encoding="utf-8")
    for block in FENCED.finditer(text):
        if block["language"] == "python":
            lines_above = "\n" * text.count("\n", 0, block.start("code"))  # so that a traceback names the page's line
            code = compile(lines_above + textwrap.dedent(block["code"]), str(page), "exec")
            if block["note"] is None or (block["note"] == "needs a GPU" and torch.cuda.is_available()):
                exec(code, namespace)


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.strip().lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^)\s]+)", re.sub(r"`[^`\n]*`", "", prose(page))):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if not parts.scheme and not (
            target.exists() and (not parts.fragment or target.suffix != ".md" or parts.fragment in anchors(target))
        ):
            broken.append(link)
    return broken


@each_page
def test_code_blocks_run(page, monkeypatch, tmp_path):
    module = types.ModuleType("manual_page")  # torch.compile looks a function's module up by name
    monkeypatch.setitem(sys.modules, module.__name__, module)
    monkeypatch.chdir(tmp_path)
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # a page's process group stays on this machine
        monkeypatch.setenv(variable, "lo")
    run_blocks(page, vars(module))


@each_page
def test_relative_links_resolve(page):
    assert broken_links(page) == []


def test_a_faulty_page_is_noticed(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `top-k` call\n[here](#the-top-k-call) [gone](gone.md) [lost](page.md#lost) [web](https://example.com/x)\n"
        "```python\nx = 1\n```\n<!-- not run -->\n```python\nx = unknown[0](y)\n```\n- item\n  ```python\n  x / 0\n  ```\n"
    )
    assert broken_links(page) == ["gone.md", "page.md#lost"]
    with pytest.raises(ZeroDivisionError) as caught:
        run_blocks(page, {})
    assert caught.traceback[-1].lineno + 1 == 12
