import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from cute_topk import KVCache, Selected, indexer_topk, sparse_attention
from cute_topk.distributed import sharded_attention, sharded_topk

from .cases import CASES

LOOPBACK = "lo"


class OneDeviceGroup:
    """Plays every rank in this process. A first pass collects their messages, so that a second can deliver them."""

    def __init__(self, monkeypatch, ranks):
        self.ranks, self.rank, self.messages, self.collectives = ranks, 0, {}, 0
        monkeypatch.setattr(dist, "get_rank", lambda group: self.rank)
        monkeypatch.setattr(dist, "get_world_size", lambda group: ranks)
        monkeypatch.setattr(dist, "all_gather_single", self.all_gather, raising=False)

    def all_gather(self, gathered, message, group):
        self.collectives += 1
        self.messages[self.rank] = message.clone()
        gathered.copy_(torch.cat([self.messages.get(rank, message) for rank in range(self.ranks)]))

    def results(self, run):
        return [run(self.rank) for self.rank in [*range(self.ranks)] * 2][self.ranks :]


@pytest.mark.parametrize("ranks", [2, 4])
def test_gloo_processes(ranks, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}
    options = {"cwd": Path(__file__).parents[2], "env": environment, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    commands = [[sys.executable, "-m", "tests.distributed.rank", str(rank), str(ranks), tmp_path / "rendezvous"] for rank in range(ranks)]
    processes = [subprocess.Popen(command, **options) for command in commands]
    try:
        outputs = [process.communicate(timeout=300)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * ranks, "\n".join(outputs)
    assert [output.count("right:") for output in outputs] == [len(CASES)] * ranks


@pytest.mark.parametrize("case", CASES, ids=str)
def test_shards_merged_on_one_device(case, device, monkeypatch):
    group = OneDeviceGroup(monkeypatch, ranks=3)
    results = group.results(lambda rank: case.run(rank, 3, device))
    assert group.collectives == 2 * 3  # one a call
    for rank, result in enumerate(results):
        case.verify(result, rank, 3, device)
        assert torch.equal(result[0], results[0][0])
    if getattr(case, "order", None):
        assert torch.equal(results[0][0], indexer_topk(*case.problem(device), case.k, order=case.order))


@pytest.mark.parametrize("layout", ["offsets", "page_size"])
@pytest.mark.parametrize(("rows", "width"), [(0, 8), (2, 0), (2, 8)])
def test_whole_and_empty_shards(rows, width, layout, device, monkeypatch):
    logits = torch.zeros(rows, width, device=device)

    def run(rank):
        where = {"offsets": torch.full((rows,), rank * 8, device=device)} if layout == "offsets" else {"page_size": 8}
        return sharded_topk(logits, None, 2048, **where)

    chosen, columns = OneDeviceGroup(monkeypatch, ranks=2).results(run)[1]
    assert chosen.tolist() == [[*range(2 * width), *[-1] * (2048 - 2 * width)]] * rows
    assert columns.tolist() == [[*[-1] * width, *range(width), *[-1] * (2048 - 2 * width)]] * rows


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a torch.Tensor"),
        ({"logits": torch.zeros(8)}, ValueError, "logits must have shape"),
        ({"lens": torch.zeros(2, 1, dtype=torch.int32)}, ValueError, "lens must have shape"),
        ({"k": 4097}, ValueError, "k must be from 1 to 4096, got 4097"),
        ({"order": "rank"}, ValueError, "order must be"),
        ({"page_size": None}, ValueError, "got neither"),
        ({"offsets": torch.zeros(2, dtype=torch.int32)}, ValueError, "got both"),
        ({"page_size": None, "offsets": torch.zeros(2)}, TypeError, "offsets must be"),
        ({"page_size": 0}, ValueError, "page_size must be from 1"),
        ({"page_size": 2**30}, ValueError, "fewer than 2\\^31 global positions"),
        ({"out_values": torch.zeros(2, 5)}, ValueError, "out_values must have shape"),
    ],
)
def test_bad_arguments_are_refused_before_the_collective(change, error, message, monkeypatch):
    group = OneDeviceGroup(monkeypatch, ranks=2)
    with pytest.raises(error, match=message):
        sharded_topk(**{"logits": torch.zeros(2, 8), "lens": None, "k": 4, "page_size": 4} | change)
    assert group.collectives == 0


@pytest.mark.cuda_only
def test_nccl_in_a_graph(gpu, tmp_path, monkeypatch):
    """With one rank, which is all that one GPU allows. A capture would fail on any host read."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", LOOPBACK)
    logits, lens = torch.randn(2, 8192, device=gpu), torch.tensor([8192, 100], device=gpu)
    q = torch.randn(2, 16, 576, dtype=torch.bfloat16, device=gpu)
    cache = KVCache(torch.randn(128, 64, 1, 576, dtype=torch.bfloat16, device=gpu), value_dim=512)
    sink, graph = torch.full((16,), 6.0, device=gpu), torch.cuda.CUDAGraph()

    def step():
        chosen, columns = sharded_topk(logits, lens, 2048, page_size=64, order="value")
        return chosen, sharded_attention(q, Selected(cache, columns), sink=sink)

    dist.init_process_group("nccl", init_method=f"file://{tmp_path / 'rendezvous'}", rank=0, world_size=1, device_id=gpu)
    try:
        step()
        with torch.cuda.graph(graph):
            chosen, out = step()
        for lengths in ([3000, 8000], [1, 2049]):
            logits.normal_()
            lens.copy_(torch.tensor(lengths))
            graph.replay()
            assert torch.equal(chosen, indexer_topk(logits, lens, 2048, order="value"))
            expected = sparse_attention(q, Selected(cache, chosen), sink=sink).float()
            assert ((out - expected).norm(dim=-1) < 1e-2 * expected.norm(dim=-1)).all()
    finally:
        graph.reset()  # NCCL waits for the graphs that use it
        dist.destroy_process_group()
