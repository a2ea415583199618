"""vLLM's own loader finds the plugin in the installed wheel. Whatever passes out of that loader ends vLLM's start-up."""

import logging
import sys
from unittest import mock

import pytest

from .engines.process import ROOT, in_process_of
from .engines.start_up import edit, start

before_vllm = in_process_of("vllm", started=False)
RENAMED = "model_executor/layers/indexer_topk.py", "        row_ends: torch.Tensor,\n", "        row_lengths: torch.Tensor,\n"


@before_vllm
def test_without_the_variable_nothing_is_hooked_and_no_other_package_imported():
    loaded = start("vllm", None)
    assert not loaded.hooked and loaded.packages == {"cute_topk"}, loaded.packages
    assert [name for name in loaded.modules if name.startswith("cute_topk.integrations.vllm")] == ["cute_topk.integrations.vllm"]
    assert not sys.modules["cute_topk"].__file__.startswith(str(ROOT / "cute_topk"))


@before_vllm
def test_a_misspelt_stage_stops_the_start_up():
    with pytest.raises(RuntimeError, match="CUTE_TOPK_PLUGIN must be all or a list out of indexer,topk,attention, got 'atention'"):
        start("vllm", "topk,atention")


@before_vllm
def test_a_changed_hook_stops_the_start_up(tmp_path):
    edit("vllm", tmp_path, *RENAMED)
    message = r"needs vLLM 0\.35.*indexer_topk\.SparseIndexerTopk\.forward_prefill must have .* row_ends, .* got .* row_lengths, "
    with pytest.raises(RuntimeError, match=message):
        start("vllm", "all")


@before_vllm
def test_only_the_named_stages_are_hooked_and_none_imports_the_engine(tmp_path):
    edit("vllm", tmp_path, *RENAMED)
    loaded = start("vllm", "indexer, attention")
    assert loaded.hooked and loaded.packages == {"cute_topk"}, loaded.packages


@before_vllm
def test_another_release_with_the_same_hooks_gets_a_warning():
    import vllm.plugins  # noqa: F401

    with (
        mock.patch("importlib.metadata.version", return_value="0.36.0"),
        mock.patch.object(logging.getLogger("vllm.cute_topk"), "handle") as log,
    ):
        assert start("vllm", "topk").hooked
    assert [call.args[0].getMessage() for call in log.call_args_list] == [
        "cute_topk: the plugin is tested with vLLM 0.35, and this is 0.36.0"
    ]
