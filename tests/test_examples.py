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
    outs = []
    for step in ("step", "step_in_pytorch"):
        torch.manual_seed(0)
        layer = example["Layer"](1, 2048, torch.device("cpu"))
        getattr(layer, step)()
        outs.append((layer.cache.key, layer.out.float()))
    (cache, out), (plain_cache, plain_out) = outs
    assert torch.equal(cache, plain_cache)
    assert ((out - plain_out).norm(dim=-1) < 5e-2 * out.norm(dim=-1)).all()


@pytest.mark.parametrize(("spoiled", "blamed"), [("new_row", "append_kv"), ("indices", "indexer_topk"), ("out", "sparse_attention")])
def test_deepseek_decode_notices_a_wrong_result(example, spoiled, blamed):
    layer = example["Layer"](1, 2048, torch.device("cpu"))
    layer.step()
    getattr(layer, spoiled)[0, 0] += 1
    with pytest.raises(AssertionError, match=blamed):
        layer.check()


@pytest.mark.cuda_only
def test_deepseek_decode_beside_a_busy_stream(gpu, run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (0, torch.cuda.memory_reserved()))  # other test processes share the GPU
    assert "200 replays" in run("deepseek_decode.py", "--steps=5", "--soak=200")
