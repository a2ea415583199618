"""The examples run, on the GPU if there is one, and their own checks notice a wrong result."""

import runpy
import sys
from pathlib import Path

import pytest
import torch

import cute_topk

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    def run_example(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        printed = capsys.readouterr().out
        assert (torch.cuda.get_device_name() if cute_topk.is_available() else "on the CPU") in printed
        return printed

    return run_example


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(EXAMPLES / "deepseek_decode.py"))


def test_decode_topk(run):
    assert run("decode_topk.py").count("equal to torch.topk's") == 5


def test_deepseek_decode(run):
    printed = run("deepseek_decode.py")
    assert printed.count("agree with the reference") == 3
    assert "in plain PyTorch" in printed


def test_the_plain_pytorch_step_does_the_same_work(example):
    """The second request has more than k tokens, so its output depends on the scores."""
    layers = []
    for step in ("step", "step_in_pytorch"):
        torch.manual_seed(0)
        layers.append(example["Layer"](2, 2560, torch.device("cpu")))
        getattr(layers[-1], step)()
    ours, plain = layers
    assert torch.equal(ours.rows, plain.rows) and torch.equal(ours.keys, plain.keys)
    errors = (ours.out.float() - plain.out).norm(dim=-1) / ours.out.float().norm(dim=-1)
    assert errors[0].max() < 5e-2 and errors[1].median() < 5e-2  # bfloat16 scores swap a few tokens near the k-th, which some heads feel


@pytest.mark.parametrize(
    ("spoiled", "blamed"),
    [("new_row", "append_kv"), ("new_key", "append_index"), ("indices", "indexer_select"), ("out", "sparse_attention")],
)
def test_deepseek_decode_notices_a_wrong_result(example, spoiled, blamed):
    layer = example["Layer"](1, 2048, torch.device("cpu"))
    layer.step()
    getattr(layer, spoiled)[0, 0] += 1
    with pytest.raises(AssertionError, match=blamed):
        layer.check()


def test_deepseek_decode_notices_a_selection_by_other_scores(example):
    layer = example["Layer"](2, 2560, torch.device("cpu"))
    layer.step()
    layer.weights[1, 0] += 1
    with pytest.raises(AssertionError, match="selected other scores"):
        layer.check()


@pytest.mark.cuda_only
def test_deepseek_decode_beside_a_busy_stream(gpu, run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, torch.cuda.memory_reserved()))  # other test processes share the GPU
    assert "200 replays" in run("deepseek_decode.py", "--steps=5", "--soak=200")
