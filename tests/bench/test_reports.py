import pytest

from bench.__main__ import main
from bench.comparison import Record
from bench.peers.build import REPOSITORY
from bench.report import rewrite_pages
from bench.results import FOLDER, Results
from bench.suites import data, rows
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
    assert row["worst step"] == "+50% at 3 rows (4.4 to 6.6 µs)"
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
    Results("GPU", "topk", True, {}, 9, RECORDS).save(tmp_path)
    assert rewrite_pages([page], tmp_path) == [page]
    assert page.read_text() == (
        "before\n<!-- bench topk short -->\nGPU, cold code, 5 of 9 cells:\n\n"
        "| group | cells right | speed-up over PyTorch | time / floor |\n| --- | --- | --- | --- |\n| short | 1 of 2 | 3.0 | 2.00 |\n\n"
        "<!-- /bench -->\nbetween\n<!-- bench rows -->\nNot measured.\n\n<!-- /bench -->\nafter\n"
    )
    assert rewrite_pages([page], tmp_path) == []


def test_the_manual_shows_the_kept_results(tmp_path):
    pages = [*REPOSITORY.glob("README.md"), *REPOSITORY.glob("docs/*.md")]
    for page in pages:
        (tmp_path / page.name).write_bytes(page.read_bytes())
    assert rewrite_pages([tmp_path / page.name for page in pages], FOLDER) == [], "run `python -m bench report`"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sort"], "SUITE must be 'all' or some of host, topk"),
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
