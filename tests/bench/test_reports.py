import pytest

from bench.__main__ import main
from bench.comparison import Record
from bench.peers.build import REPOSITORY
from bench.report import HEADLINE_ROWS, MANUAL_GPU, MARKED, headline, rewrite_pages, summary
from bench.results import FOLDER, Results
from bench.suites import SUITES, data, indexer, rows, uneven
from bench.suites.suite import group_lines

RECORDS = [
    Record("long", "a", {}, {"ours": 5, "torch": 50, "gvr": 20, "sglang_v2": 30, "gvr_told": 1}, floor_us=5),
    Record("long", "b", {}, {"ours": 8, "torch": 80, "gvr": 8, "sglang_v2": 2}, floor_us=2, wrong=["sglang_v2"]),
    Record("long", "c", {}, {"ours": 1, "torch": 99, "gvr": 99}, floor_us=1, wrong=["ours"]),
    Record("short", "d", {}, {"ours": 4, "torch": 12}, floor_us=2),
    Record("short", "e", {}, error="RuntimeError()"),
]


def test_wrong_and_unranked_contenders_stay_out_of_the_means():
    assert list(group_lines(RECORDS)) == [
        "long     1 of 3 cells right; speed-up over the best peer: mean 2.00, worst 1.00; 2.00 x floor; 10.0 x as fast as PyTorch",
        "short    1 of 2 cells right; 2.00 x floor; 3.0 x as fast as PyTorch",
    ]


def test_the_worst_step_is_found():
    row = rows.describe(Record("sweep", "a", {}, {"1": 4, "2": 4.4, "3": 6.6, "4": 6, "5": 7.8}))
    assert row["worst step"] == "+50% at 3 (4.4 to 6.6 µs)"
    assert row["steps over 25%"] == "3, 5"


def test_other_scores_are_multiples_of_the_typical_time():
    records = [
        Record("scores", "a", {"data": "typical"}, {"ours": 5}),
        Record("scores", "a blind", {"data": "blind"}, {"ours": 15, "random seed": 6}),
        Record("scores", "a decoy", {"data": "decoy"}, {"ours": 5}, wrong=["ours"]),
    ]
    assert data.summarise(records) == [
        {"cell": "a", "typical, µs": "5.0", "blind": "3.00x", "blind, random seed": "1.20x", "decoy": "failed"}
    ]


def test_a_report_changes_only_what_is_marked(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("before\n<!-- bench topk short -->\nold\n<!-- /bench -->\nbetween\n<!-- bench rows -->\n<!-- /bench -->\nafter\n")
    Results(MANUAL_GPU, "topk", True, {}, 9, RECORDS).save(tmp_path)
    assert rewrite_pages([page], tmp_path) == [page]
    assert page.read_text() == (
        f"before\n<!-- bench topk short -->\n{MANUAL_GPU}, cold code, 5 of 9 cells:\n\n"
        "| group | cells right | speed-up over PyTorch | time / floor |\n| --- | --- | --- | --- |\n| short | 1 of 2 | 3.0 | 2.00 |\n\n"
        f"<!-- /bench -->\nbetween\n<!-- bench rows -->\nNot measured on the {MANUAL_GPU}.\n\n<!-- /bench -->\nafter\n"
    )
    assert rewrite_pages([page], tmp_path) == []


def test_the_manual_shows_one_gpu():
    own, other = (Results(gpu, "topk", False, {}, 5, RECORDS) for gpu in (MANUAL_GPU, "NVIDIA B200"))
    assert summary([own, other], "topk") == summary([own], "topk")
    assert summary([other], "topk") == f"Not measured on the {MANUAL_GPU}. `bench/results/b200.md` has the NVIDIA B200's cells.\n"


def test_the_headline_has_the_layer_first_and_only_whole_runs_with_warm_code():
    layer = [Record("few", "a", {}, {"ours": 10, "gvr": 15})]
    left_out = [Results(MANUAL_GPU, "layer", *run, layer) for run in ((True, {}, 1), (False, {}, 2))]
    left_out.append(Results("NVIDIA B200", "layer", False, {}, 1, layer))
    assert headline(left_out).startswith("Not measured")
    found = [Results(MANUAL_GPU, "topk", False, {}, 5, RECORDS), Results(MANUAL_GPU, "layer", False, {}, 1, layer)]
    assert headline(found).splitlines()[4:] == [
        "| a whole DeepSeek V3.2 layer, 16 heads | 1.50 | 1.50 |",
        "| top-k, 1 to 66 rows of 128K to 1M (1 of 3 cells right) | 2.00 | 1.00 |",
    ]


def test_every_marker_and_headline_row_names_groups_that_exist():
    markers = [match["words"].split() for match in MARKED.finditer((REPOSITORY / "docs/performance.md").read_text(encoding="utf-8"))]
    assert {suite for suite, *_ in markers} == set(SUITES)
    for suite, *groups in (*markers, *HEADLINE_ROWS):
        assert set(groups) <= {cell.group for cell in SUITES[suite].cells}


def test_rates_and_ratios_of_the_indexer():
    figures = {"flops": 6e9, "least_us_for_bytes": 9}
    plain = indexer.describe(Record("bfloat16", "a", {}, {"ours": 10}, figures=figures))
    assert (plain["TFLOP/s"], plain["share of the memory rate"]) == ("600", "90%")
    assert indexer.describe(Record("portable", "a", {}, {"ours": 10, "portable": 25}))["portable / ours"] == "2.50"


def test_an_uneven_cell_is_a_multiple_of_the_first_of_its_case():
    records = [Record(case, "a", {}, {"ours": us}) for case, us in (("x", 4), ("x", 6), ("x", 12), ("y", 5))]
    records += [Record("z", "a", {}, error="RuntimeError()"), Record("z", "b", {}, {"ours": 7})]
    assert [row.get("time / the first of its case") for row in uneven.summarise(records)] == [None, "1.50", "3.00", None, None, None]


def test_the_manual_shows_the_kept_results(tmp_path):
    pages = [*REPOSITORY.glob("README.md"), *REPOSITORY.glob("docs/*.md")]
    for page in pages:
        (tmp_path / page.name).write_bytes(page.read_bytes())
    assert rewrite_pages([tmp_path / page.name for page in pages], FOLDER) == [], "run `python -m bench report`"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sort"], "SUITE must be 'all' or some of host, layer"),
        (["--only", "no such cell"], "matches no cell"),
        (["--only", "("], "must be a regular expression"),
        (["--peers", "{folder}"], "holds no built peers"),
        (["peers", str(REPOSITORY / "peers")], "must lie outside the repository"),
        (["plot", "--results", "{folder}"], "no results of the lengths suite"),
    ],
)
def test_the_command_line_explains_a_mistake(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        raise SystemExit(main([argument.format(folder=tmp_path) for argument in arguments]))
    assert message in capsys.readouterr().err
