"""The transformers example runs at its sizes for a CPU, and notices a wrong result."""

import re
import runpy
import sys
from pathlib import Path

import pytest

from cute_topk.integrations.transformers import latent

from . import tiny_transformers  # noqa: F401 (skips this module without transformers)

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "accelerate_deepseek.py")


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--device=cpu", *arguments])
    runpy.run_path(EXAMPLE, run_name="__main__")


def test_it_prints_each_figure_for_both_models(monkeypatch, capsys):
    run(monkeypatch, "--prompt=64", "--context=128")
    printed = capsys.readouterr().out
    assert len(re.findall(r"(ms|GiB) +\d+\.\d\d +\d+\.\d\d +\d+\.\dx\n", printed)) == 4
    assert "at the median" in printed


def test_it_notices_a_wrong_result(monkeypatch):
    monkeypatch.setattr(latent, "_per_head", lambda x, weight, right=latent._per_head: right(x, weight).flip(1))
    with pytest.raises(SystemExit, match="more than 5%"):
        run(monkeypatch, "--prompt=8", "--context=8")
