"""Everything but the timer, on the CPU."""

import pytest
import torch

import cute_topk
from bench import attention, results
from bench.attention import AttentionCell
from bench.comparison import compare
from bench.plot import draw
from bench.runner import run_suite
from bench.scores import indexer_scores
from bench.suites import SUITES, host
from bench.topk import TopkCell
from cute_topk.signatures import Attention

from .tiny import cpu_bench, tiny_cells

CPU = torch.device("cpu")
TOPK = TopkCell("long", "float32", 8, 3, 100, 128)


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_is_right_and_saved(name, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(host, "CALLS", 1)
    monkeypatch.setattr(host, "ROUNDS", 3)
    suite = SUITES[name]._replace(cells=tiny_cells(SUITES[name]))
    run = run_suite(name, suite, suite.cells, cpu_bench(), "NVIDIA Test GPU", False, tmp_path)
    assert [record for record in run.records if not record.right] == []
    assert [record.cell for record in run.records] == [str(cell) for cell in suite.cells]
    assert results.load_all(tmp_path) == [run]
    printed, page = capsys.readouterr().out, (tmp_path / "test-gpu.md").read_text()
    assert all(str(cell) in printed and str(cell) in page for cell in suite.cells)
    assert all(cell.signatures() or cell.group == "start-up" for cell in SUITES[name].cells)
    if name == "lengths":
        draw(run, tmp_path / "lengths.svg")
        assert "torch.topk" in (tmp_path / "lengths.svg").read_text()


@pytest.mark.parametrize("model", attention.LAYOUTS)
def test_the_signature_that_is_warmed_up_is_the_one_called(model):
    cell = AttentionCell("few", model, 4, 1, context=64, k=16)
    caches = [source.cache for source in cell.problem(0, CPU).sources()]
    assert cell.signatures() == [Attention(dtype=torch.bfloat16, heads=4, caches=caches)]


def test_an_output_that_lacks_tokens_is_wrong_unless_only_those_were_asked_for():
    problem = AttentionCell("few", "mla_bf16", 4, 3, context=64, k=16).problem(0, CPU)
    assert problem.is_close(problem.expected) and problem.is_close(problem.expected[:2], tokens=2)
    assert not any(problem.is_close(problem.expected[:tokens]) for tokens in (0, 1, 2))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda out, logits: out[:, 0].copy_(out[:, 1]),
        lambda out, logits: out[:, 0].copy_(logits[:, :100].argmin(1)),
        lambda out, logits: out[0, 0].fill_(-1),
        lambda out, logits: out[0, 0].fill_(100),
    ],
    ids=["repeated", "too low", "missing", "outside"],
)
def test_a_wrong_selection_is_marked(spoil, monkeypatch):
    def faulty(logits, lens, k, out):
        spoil(cute_topk.reference.indexer_topk(logits, lens, k, out=out), logits)
        return out

    monkeypatch.setattr(cute_topk, "indexer_topk", faulty)
    assert [record.wrong for record in compare([TOPK], cpu_bench())] == [["ours"]]


def test_an_empty_slot_does_not_pass_for_a_masked_score():
    problem = TopkCell("long", "float32", 50, 3, 100, 128, data="mostly_masked").problem(0, CPU)
    indices = problem.select()
    assert problem.is_selection(indices)
    assert not problem.is_selection(indices.masked_fill(problem.logits.gather(1, indices.long()).isinf(), -1))


def test_a_call_that_ignores_new_data_is_marked(monkeypatch):
    first_results = {}

    def stale(logits, lens, k, out):
        return out.copy_(first_results.setdefault(logits.data_ptr(), cute_topk.reference.indexer_topk(logits, lens, k)))

    monkeypatch.setattr(cute_topk, "indexer_topk", stale)
    assert [record.wrong for record in compare([TOPK], cpu_bench())] == [["ours"]]


@pytest.mark.parametrize("fault", [{"sink": None}, {"scale": 0.05}, {"out": None}], ids=str)
def test_wrong_attention_is_marked(fault, monkeypatch):
    def faulty(q, *sources, **options):
        cute_topk.sparse_attention(q, *sources, **options | fault)
        return options["out"]

    monkeypatch.setattr(attention, "sparse_attention", faulty)
    assert [record.wrong for record in compare([AttentionCell("few", "v4_fp8", 4, 1, 64, 16)], cpu_bench())] == [["ours"]]


def test_a_failing_cell_leaves_the_others_their_results():
    def timer(contenders):
        if any(turns[0]().shape[1] == 7 for turns in contenders):
            raise RuntimeError("lost events")
        return [float(turns[0]().shape[1]) for turns in contenders]

    cells = [TopkCell("long", "float32", k, 3, 100, 128) for k in (5, 7, 9, 200, 11)]  # k = 200 cannot even be built
    records = list(compare(cells, cpu_bench(timer)))
    assert [record.us.get("ours") for record in records] == [5, None, 9, None, 11]
    assert [record.right for record in records] == [True, False, True, False, True]
    assert "lost events" in records[1].error


def test_the_floor_is_a_launch_plus_the_bytes():
    (record,) = compare([TOPK], cpu_bench())
    assert record.floor_us == pytest.approx(2 + 3 * (100 + 8) * 4 / 1e3)


def test_indexer_scores_resemble_their_neighbours():
    torch.manual_seed(0)
    (row,) = indexer_scores(1, 1 << 15, CPU)
    near, far = (torch.corrcoef(torch.stack([row[:-gap], row[gap:]]))[0, 1] for gap in (1, 1000))
    assert near > 0.3 > 0.15 > abs(far)
