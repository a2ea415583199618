"""What the plugin warms and logs as SGLang builds its layers and backends, and what it leaves to SGLang's own kernels."""

import dataclasses
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from cute_topk.signatures import Attention, CacheLayout, Indexer, IndexLayout, TopK

from .engines.problems import E4M3, HEADS, INDEX_HEADS, K
from .engines.process import in_process_of
from .engines.watching import stage_of, watching
from .test_sglang import v32_scoring

in_sglang = in_process_of("sglang")
CPU = torch.device("cpu")
PLAIN, V32, V4 = CacheLayout(dim=576, value_dim=512), CacheLayout(format="deepseek_v32"), CacheLayout(format="deepseek_v4")


def left(stage, reason):
    return f"cute_topk {stage}: left to SGLang's own kernel: {reason}"


@pytest.mark.parametrize(
    ("row_bytes", "prefill", "caches"),
    [
        (1152, "flashmla_sparse", [[PLAIN]]),
        (656, "flashmla_kv", [[V32]]),
        (656, "flashmla_auto", [[V32], [PLAIN]]),
        (584, None, [[V4], [V4, V4]]),
    ],
)
@in_sglang
def test_building_warms_the_kernels_and_logs_one_line_a_stage(row_bytes, prefill, caches):
    from .engines.sglang_layers import serving, v4_backend, v4_indexer, v32_backend, v32_indexer

    with serving(dsa_prefill_backend=prefill), watching("sglang") as seen:
        for _ in range(2):
            (v4_indexer(), v4_backend()) if row_bytes == 584 else (v32_indexer(), v32_backend(row_bytes))
    assert seen.lines == [f"cute_topk {stage}: served by cute_topk" for stage in ("indexer", "topk", "attention")]
    assert seen.signatures == {
        TopK(dtype=torch.float32, k=4096),
        Indexer(dtype=E4M3, heads=INDEX_HEADS, cache=IndexLayout(), k=None if row_bytes == 584 else K),
        *(Attention(dtype=torch.bfloat16, heads=HEADS, caches=each) for each in caches),
    }


@pytest.mark.parametrize(
    ("model", "arguments", "stage", "reason"),
    [
        ("V3.2", {"dsa_topk_backend": "torch"}, "topk", "--dsa-topk-backend is torch"),
        ("V3.2", {"dsa_decode_backend": "tilelang"}, "attention", "--dsa-decode-backend is tilelang"),
        ("V3.2", {"enable_deterministic_inference": True}, "indexer", "deterministic inference is on"),
        ("V4", {"enable_deepseek_v4_fp4_indexer": True}, "indexer", "the index cache is FP4"),
        ("V4", {"dsv4_prefill_backend": "flashmla_sparse_q8"}, "attention", "another prefill kernel was asked for"),
    ],
)
@in_sglang
def test_an_argument_that_cannot_be_served_is_named(model, arguments, stage, reason):
    from sglang.srt.runtime_context import override_platform

    from .engines.sglang_layers import serving, v4_backend, v4_indexer, v32_backend, v32_indexer

    with serving():
        pool = v4_backend().token_to_kv_pool
    with serving(**arguments), override_platform(is_sm90=True), watching("sglang") as seen:
        (v4_indexer(), v4_backend(pool=pool)) if model == "V4" else (v32_indexer(), v32_backend())
    assert [line for line in seen.lines if "served by" not in line] == [left(stage, reason)]


@in_sglang
def test_decode_context_parallelism_keeps_sglang_s_kernels():
    from sglang.kernels.ops.attention.dsv4 import topk
    from sglang.srt.layers.attention import dsa_backend
    from sglang.srt.layers.attention.dsa import dsa_indexer

    from .engines.sglang_layers import serving, v32_backend, v32_indexer

    with (
        serving(),
        watching("sglang") as seen,
        mock.patch.multiple(
            dsa_backend, dsa_shards_index_k=lambda: True, init_dcp_topk_merge=mock.DEFAULT, init_dcp_fused_topk=mock.DEFAULT
        ),
        mock.patch.object(dsa_indexer, "dsa_shards_index_k", lambda: True),
        mock.patch.object(topk, "_jit_topk_v2_module") as kernels,
    ):
        indexer, backend = v32_indexer(), v32_backend()
        topk.topk_transform_paged_v2("scores", "lens", "table", "out", 64, "plan", deterministic=True)
    kernels.return_value.topk_transform_paged.assert_called_once_with("scores", "lens", "table", "out", 64, "plan", None)
    assert not stage_of("sglang", "indexer").serves(indexer) and not stage_of("sglang", "attention").serves(backend)
    assert [line for line in seen.lines if "served by" not in line] == [
        left("indexer", "decode context parallelism shards the keys"),
        left("attention", "decode context parallelism is on"),
        left("topk", "the selections of decode context parallelism"),
    ]


@in_sglang
def test_a_size_without_a_kernel_is_named():
    from .engines.sglang_layers import MODEL, serving, v4_indexer

    with serving(), watching("sglang") as seen, mock.patch.dict(MODEL, index_n_heads=256):
        assert not stage_of("sglang", "indexer").serves(v4_indexer())
    assert seen.lines == [left("indexer", "heads must be from 1 to 128, got 256")]


@in_sglang
def test_another_layout_of_v4_s_cache_is_named():
    from .engines.sglang_layers import serving, v4_backend

    with serving(), watching("sglang") as seen:
        backend = v4_backend(layout="v41")
    assert left("attention", "the KV cache's layout is v41") in seen.lines
    assert not stage_of("sglang", "attention").serves(backend)


@in_sglang
def test_a_subclass_keeps_its_own_kernels():
    from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
    from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend

    from .engines.sglang_layers import serving, v32_backend, v32_indexer

    with serving(), watching("sglang") as seen:
        indexer, backend = v32_indexer(type("Other", (Indexer,), {})), v32_backend(kind=type("Other", (DeepseekSparseAttnBackend,), {}))
    assert [line for line in seen.lines if "served by" not in line] == [
        left("indexer", "the indexer is Other"),
        left("attention", "the backend is Other"),
    ]
    q = torch.zeros(1, 64, 576)
    with mock.patch.object(backend, "_call_flash_mla_sparse_fwd", return_value=("result", None, None)):
        assert backend._forward_flashmla_sparse(q, None, 512, torch.zeros(1, K), 1.0) == "result"
    with mock.patch("sglang.srt.layers.attention.dsa.dsa_indexer.resolve_fp8_mqa_logits_fn") as resolve:
        assert indexer._mqa_logits(q, None, None, None, None) is resolve.return_value.return_value


@pytest.mark.parametrize("change", ["ragged", "unfused", "own table", "forced tokens", "shared out", "pool"])
@in_sglang
def test_an_unusual_prefill_is_left_to_gather_its_keys(change):
    from sglang.srt.layers.attention.dsa.dsa_topk_backend import TopkTransformMethod

    from .engines.sglang_layers import serving, stepping, v32_indexer

    with serving():
        _, scoring, backend, forward_batch = v32_scoring("prefills", CPU)
        indexer = v32_indexer(index_local_tokens=int(change == "forced tokens"))
        pool = backend.token_to_kv_pool
        pool.get_index_k_scale_buffer = mock.Mock(side_effect=NotImplementedError("SGLang's gather"))
        if change == "pool":
            pool.__class__ = type("Other", (type(pool),), {})
        step = dataclasses.replace(backend.forward_metadata, indexer_k_start_end=(None, None), prefill_cp_sharded=change == "shared out")
        fields = {
            "ragged": {"topk_transform_method": TopkTransformMethod.RAGGED},
            "unfused": {"force_unfused_topk": True},
            "own table": {"indexer_page_table": step.real_page_table.clone()},
        }
        metadata = dataclasses.replace(backend.get_indexer_metadata(0, forward_batch), attn_metadata=step, **fields.get(change, {}))
        q = SimpleNamespace(shape=scoring.q.shape, device=torch.device("cpu", 0))  # SGLang asks for a device with an index
        with stepping(backend), pytest.raises(NotImplementedError, match="SGLang's gather"):
            indexer._get_topk_ragged(forward_batch, 0, q, scoring.weights[:, :, None], metadata)
