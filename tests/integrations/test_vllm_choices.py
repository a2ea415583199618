"""What the plugin warms and logs as vLLM builds its layers, and what it leaves to vLLM's own kernels."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from cute_topk.signatures import Attention, CacheLayout, Indexer, IndexLayout, TopK

from .engines.problems import E4M3, HEADS, INDEX_HEADS, Batch, K, Scoring, ints
from .engines.process import in_process_of
from .engines.watching import stage_of, watching

in_vllm = in_process_of("vllm")
CPU = torch.device("cpu")


def served(*stages):
    return [f"cute_topk {stage}: served by cute_topk" for stage in stages]


def left(stage, reason):
    return f"cute_topk {stage}: left to vLLM's own kernel: {reason}"


@pytest.mark.parametrize("model", ["V3.2", "V4"])
@in_vllm
def test_building_layers_warms_their_kernels_and_logs_one_line_a_stage(model):
    from .engines.vllm_layers import v4_layer, v32_layer

    with watching("vllm") as seen:
        for ratio in (4, 128, 1):
            v32_layer(CPU) if model == "V3.2" else v4_layer(CPU, ratio)
    packed = CacheLayout(format="deepseek_v4")
    caches = [[CacheLayout(dim=576, value_dim=512)]] if model == "V3.2" else [[packed], [packed, packed]]
    assert seen.lines == served("topk", "indexer", "attention")
    assert seen.signatures == {
        TopK(dtype=torch.float32, k=4096),
        Indexer(dtype=E4M3, heads=INDEX_HEADS, cache=IndexLayout(), k=K),
        *(Attention(dtype=torch.bfloat16, heads=HEADS, caches=each) for each in caches),
    }


@pytest.mark.parametrize(
    ("setting", "value", "reasons"),
    [
        ("parallel_config.prefill_context_parallel_size", 2, dict.fromkeys(("indexer", "attention"), "context parallelism is on")),
        ("cache_config.cache_dtype", "nvfp4_ds_mla", {"attention": "the KV cache is nvfp4_ds_mla"}),
        ("cache_config.kv_cache_dtype_skip_layers", ["1"], {"attention": "the layers' caches differ in type"}),
        ("kernel_config.sparse_indexer_topk_backend", "torch", {"topk": "sparse_indexer_topk_backend is torch"}),
    ],
)
@in_vllm
def test_a_setting_that_cannot_be_served_is_named(setting, value, reasons):
    from .engines.vllm_layers import v32_layer

    with watching("vllm") as seen:
        layer, _ = v32_layer(CPU, **{setting: value})
    assert seen.lines == [left(name, reasons[name]) if name in reasons else served(name)[0] for name in ("topk", "indexer", "attention")]
    assert stage_of("vllm", "indexer").serves(layer.indexer.k_cache) == ("indexer" not in reasons)
    assert stage_of("vllm", "attention").serves(layer.impl) == ("attention" not in reasons)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        ("vllm.models.deepseek_v4.attention.dsa_indexer_uses_fp4", "the index cache is FP4"),
        ("vllm.utils.deep_gemm.mqa_logits_use_mx_scales", "the index cache has MX scales on this GPU"),
    ],
)
@in_vllm
def test_blackwell_s_index_caches_are_named(function, reason):
    from .engines.vllm_layers import v4_layer

    with watching("vllm") as seen, mock.patch(function, return_value=True):
        v4_layer(CPU, 4)
    assert left("indexer", reason) in seen.lines


@in_vllm
def test_a_subclass_keeps_its_own_attention():
    from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

    from .engines.vllm_layers import v4_layer

    with watching("vllm") as seen:
        layer, _ = v4_layer(CPU, 1, type("Other", (DeepseekV4FlashMLAAttention,), {}))
    assert seen.lines == [left("attention", "the backend is Other")]
    q = torch.zeros(1, 64, 512)
    with mock.patch("vllm.models.deepseek_v4.nvidia.flashmla.flash_mla_with_kvcache", return_value=(q, None)) as kernel:
        layer._forward_decode(q, None, mock.Mock(), None, True, q)
    assert kernel.call_count == 1


@in_vllm
def test_a_backend_asked_for_by_name_keeps_the_top_k():
    from vllm.model_executor.layers.indexer_topk import SparseIndexerTopk

    out = ints([[7, 7]], CPU)
    SparseIndexerTopk("torch")(torch.tensor([[1.0, 2.0]]), ints([[2]], CPU), 1, out, 2, 2)
    assert out.tolist() == [[1, 0]]  # by score; the plugin gives a row of k scores by position


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("ragged", "steps whose decoding requests have unequal numbers of tokens"),
        ("candidates", "calls with candidate blocks"),
        ("insert", "calls that also write the keys"),
        ("invariant", None),
    ],
)
@in_vllm
def test_other_calls_of_the_indexer_reach_vllm_s_kernels(change, reason):
    from .engines.vllm_layers import indexer_metadata, stepping, v32_layer

    with mock.patch.dict(os.environ, VLLM_BATCH_INVARIANT=str(int(change == "invariant"))), watching("vllm"):
        layer, config = v32_layer(CPU)
    batch = Batch((200, 1))
    scoring = Scoring(batch, CPU)
    op, step = layer.indexer.indexer_op, indexer_metadata(batch, scoring, 1, CPU)
    op.k_cache.kv_cache = scoring.cache.view(-1, 64, 132)
    op.skip_k_cache_insert = change != "insert"
    step.decode.requires_padding = change == "ragged"
    if change == "candidates":
        op.candidate_blocks, op.candidate_block_size = ints([[0]], CPU), 8
    kernel = mock.Mock(side_effect=NotImplementedError("vLLM's kernel"))
    with (
        watching("vllm") as seen,
        stepping(config, {op.k_cache.prefix: step}),
        mock.patch.multiple("vllm.model_executor.layers.sparse_attn_indexer", fp8_fp4_paged_mqa_logits=kernel, pack_seq_triton=kernel),
        mock.patch("vllm._custom_ops.indexer_k_quant_and_cache", kernel),
        pytest.raises(NotImplementedError, match="vLLM's kernel"),
    ):
        op.forward_cuda(scoring.weights, scoring.q, torch.zeros(1, 128), scoring.weights)
    assert seen.lines == ([left("indexer", reason)] if reason else [])


@pytest.mark.parametrize("run", ["profile", "dense prefill"])
@in_vllm
def test_nothing_is_selected_where_vllm_selects_nothing(run):
    from vllm.v1.attention.backends.mla.sparse_utils import SparseMLAPrefillRoute

    from .engines.vllm_layers import STALE, indexer_metadata, stepping, v32_layer

    layer, config = v32_layer(CPU)
    batch = Batch((20, 20))
    scoring = Scoring(batch, CPU)
    op = layer.indexer.indexer_op
    op.skip_k_cache_insert, op.dense_mha_metadata_layer_name = True, layer.layer_name
    dense = SimpleNamespace(prefill=SimpleNamespace(route=SparseMLAPrefillRoute.DENSE_MHA), num_decode_tokens=0)
    with stepping(
        config, None if run == "profile" else {op.k_cache.prefix: indexer_metadata(batch, scoring, 0, CPU), layer.layer_name: dense}
    ):
        op.forward_cuda(scoring.weights, scoring.q, None, scoring.weights)
    assert (layer.topk_indices_buffer == STALE).all()


@in_vllm
def test_a_model_without_sparse_attention_is_reported():
    from vllm.model_executor.model_loader.utils import initialize_model

    from .engines.vllm_layers import V32, building

    class Dense(torch.nn.Module):
        def __init__(self, vllm_config, prefix):
            super().__init__()

    with watching("vllm") as seen, building(V32, CPU, {}) as (config, _):
        assert isinstance(initialize_model(config, model_class=Dense), Dense)
    assert seen.lines == [left(name, "no layer of this model reaches the plugin's hooks") for name in ("indexer", "topk", "attention")]
