"""The indexer's and the layer's cells: their checks notice a wrong result, and their contenders are what they claim to be."""

import sys
from dataclasses import replace

import pytest
import torch

import cute_topk
from bench import indexer, layer
from bench.__main__ import gvr_shapes
from bench.comparison import compare
from bench.floor import Rates
from bench.indexer import IndexerCell
from bench.layer import LayerCell
from bench.suites import SUITES
from cute_topk.kernels.indexer.config import HopperConfig, PortableConfig

from .stand_ins import FLASH_MLA, StandIns
from .tiny import cpu_bench, tiny_cells

CPU = torch.device("cpu")
SCORES = IndexerCell("decode", 16, 2, 2, 100, 192)
SELECTION = replace(SCORES, group="select", k=8)
LAYER = LayerCell("few", 4, 2, 100, 192, 8)
KEYS = ["float8_e4m3fn", "bfloat16"]
TOP_KS = ["deepselect", "sglang_v2", "vllm_cooperative", "vllm_persistent"]  # GVR has no kernel for so small a k


@pytest.fixture
def peers(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_mla", FLASH_MLA)
    return StandIns()


def wrong(cell, peers=None):
    (record,) = compare([cell], cpu_bench(peers=peers))
    assert record.error is None
    return record.wrong


@pytest.mark.parametrize(
    ("suite", "others"),
    [
        ("layer", {"few": TOP_KS, "many": TOP_KS}),
        ("indexer", {"decode": ["deepgemm"], "prefill": ["deepgemm"], "select": TOP_KS, "select_prefill": TOP_KS}),
        ("uneven", {"fp8_prefill": ["flashmla"]}),
    ],
)
def test_the_peers_are_given_the_same_problem(suite, others, peers):
    records = list(SUITES[suite].measure([cell for cell in tiny_cells(SUITES[suite]) if cell.group in others], cpu_bench(peers=peers)))
    assert [record for record in records if not record.right] == []
    assert {record.group: list(record.us)[1:] for record in records} == others


def test_gvr_is_built_for_every_selection():
    cells = [*SUITES["indexer"].cells, *(cell.selection for cell in SUITES["layer"].cells)]
    assert {(cell.rows, cell.width, cell.k) for cell in cells if cell.k} <= {shape[:3] for shape in gvr_shapes()}


@pytest.mark.parametrize("spoil", [lambda out: out.mul_(1.01), lambda out: out[1, 99].fill_(torch.nan)], ids=["1% off", "unwritten"])
@pytest.mark.parametrize("keys", KEYS)
def test_wrong_scores_are_marked(spoil, keys, monkeypatch):
    def faulty(*inputs, **options):
        spoil(cute_topk.indexer_logits(*inputs, **options))
        return options["out"]

    monkeypatch.setattr(indexer, "indexer_logits", faulty)
    assert wrong(replace(SCORES, keys=keys)) == ["ours"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out, logits: out[:, 0].copy_(out[:, 1]),
        lambda out, logits: out[:, 0].copy_(logits[:, :99].argmin(1)),
        lambda out, logits: out[0, 0].fill_(-1),
        lambda out, logits: out[0, 0].fill_(100),
    ],
    ids=["repeated", "too low", "missing", "outside"],
)
@pytest.mark.parametrize("cell", [SELECTION, LAYER], ids=["alone", "in a layer"])
def test_a_wrong_selection_is_marked(spoil, cell, monkeypatch):
    def faulty(*inputs, out, **options):
        spoil(cute_topk.indexer_select(*inputs, out=out, **options), cute_topk.indexer_logits(*inputs[:4], **options))
        return out

    monkeypatch.setattr(indexer, "indexer_select", faulty)
    assert wrong(cell) == ["ours"]


def test_a_row_shorter_than_k_is_right():
    assert wrong(replace(SELECTION, k=128)) == []


def test_wrong_attention_in_a_layer_is_marked(monkeypatch):
    monkeypatch.setattr(layer, "sparse_attention", lambda *inputs, scale, out: cute_topk.sparse_attention(*inputs, out=out))
    assert wrong(LAYER) == ["ours"]


def test_a_stack_that_reads_another_requests_slots_is_marked(peers):
    right = peers.to_slots
    peers.to_slots = lambda positions, table, *rest: right(positions, table.flip(0), *rest)
    assert wrong(LAYER, peers) == [name for name in TOP_KS if name != "sglang_v2"]


@pytest.mark.parametrize("cell", [cell for cell in tiny_cells(SUITES["indexer"]) if cell.group in ("portable", "bfloat16")], ids=str)
def test_only_the_portable_contender_takes_the_portable_kernel(cell, recorder):
    contenders = cell.problem(0, CPU).contenders(None)
    for contender in [*contenders.values()] * 2:
        contender.call()
    expected = [HopperConfig, PortableConfig] if cell.group == "portable" else [HopperConfig]
    assert [type(launch.config) for launch in recorder.launches] == expected * 2


def test_the_floor_counts_fp8_products_at_twice_the_rate():
    rates = Rates(bytes_per_us=1e9, flops_per_us=1e6)
    floors = [rates.floor_us(replace(SCORES, keys=keys).problem(0, CPU).work()) for keys in KEYS]
    assert floors == pytest.approx([2 + 2 * (99 + 100) * 16 * 128 * 2 / rate for rate in (2e6, 1e6)])
