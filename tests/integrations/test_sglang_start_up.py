"""SGLang's own loader finds the plugin in the installed wheel. It logs an `Exception` and goes on, so the plugin must exit."""

import pytest

from .engines.process import in_process_of
from .engines.start_up import edit, start

before_sglang = in_process_of("sglang", started=False)
PARAMETER = "        allow_small_heads: bool = False,\n"


@before_sglang
def test_without_the_variable_nothing_is_hooked_and_no_other_package_imported():
    loaded = start("sglang", None)
    assert not loaded.hooked and loaded.packages == {"cute_topk"}, loaded.packages
    assert [name for name in loaded.modules if name.startswith("cute_topk.integrations.sglang")] == ["cute_topk.integrations.sglang"]


@before_sglang
def test_a_misspelt_stage_stops_the_start_up():
    with pytest.raises(SystemExit, match="CUTE_TOPK_PLUGIN must be all or a list out of indexer,topk,attention, got 'top-k'"):
        start("sglang", "top-k")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (PARAMETER, f"{PARAMETER}        window: int = 0,\n", r"_forward_flashmla_sparse must have .* got .*=False, window=0\)"),
        ("    def _forward_fa3(", "    def _forward_fa4(", r"_forward_fa3 does not exist"),
    ],
    ids=["new parameter", "renamed"],
)
@before_sglang
def test_a_changed_hook_stops_the_start_up(tmp_path, old, new, message):
    edit("sglang", tmp_path, "srt/layers/attention/dsa_backend.py", old, new)
    with pytest.raises(SystemExit, match=rf"needs SGLang 1\.0\.1.*dsa_backend\.DeepseekSparseAttnBackend\.{message}"):
        start("sglang", "attention")
