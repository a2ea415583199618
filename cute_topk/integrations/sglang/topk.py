"""The top-k of every model that goes through SGLang's "v2" kernels, with its mapping of positions in the same launch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import indexer_topk
from ...signatures import TopK
from ..plugin import first_reason
from . import PLUGIN, is_deterministic

stage = PLUGIN.topk

MODULE = "sglang.kernels.ops.attention.dsv4.topk"
LARGEST_K = 4096  # one signature serves every k up to this, and SGLang's own kernels stop at 2048
REPRODUCIBLE_MODE = 2


def order() -> Any:
    """In its reproducible mode SGLang gives ties to the lowest positions, as an ordered selection does.

    Deterministic inference needs the order too, since attention sums its rows in the order of their list.
    """
    from sglang.srt.environ import envs

    return "index" if envs.SGLANG_TOPK_V2_MODE.get() == REPRODUCIBLE_MODE or is_deterministic() else None


@stage.builds("sglang.srt.layers.attention.dsa_backend", "DeepseekSparseAttnBackend")
@stage.builds("sglang.srt.layers.attention.deepseek_v4_backend", "DeepseekV4AttnBackend")
def _built(backend: Any) -> None:
    from sglang.srt.layers.attention.dsa.utils import use_bf16_indexer_logits

    kernels = backend.dsa_topk_backend
    obstacle = first_reason(
        {
            f"--dsa-topk-backend is {kernels.value}": not kernels.is_sgl_kernel(),
            "SGLANG_OPT_USE_TOPK_V2 is off": not kernels.should_use_topk_v2(),
            "the model's top-k also expands pools of keys": getattr(backend, "dsa_index_kpool", 1) > 1,
        }
    )
    dtypes = (torch.float32, torch.bfloat16) if use_bf16_indexer_logits() else (torch.float32,)
    stage.admit(None, obstacle, lambda: [TopK(dtype=dtype, k=LARGEST_K, order=order()) for dtype in dtypes])


def _serves(deterministic: bool) -> bool:
    """Only decode context parallelism passes `deterministic`, and the other half of its selection is SGLang's in any case."""
    if deterministic:
        stage.report("the selections of decode context parallelism")
    return not deterministic and stage.runs_here()


def _select(scores: Tensor, lens: Tensor, out: Tensor, **mapping: Any) -> None:
    indexer_topk(scores, lens.reshape(-1), out.shape[1], order=order(), out=out, **mapping)


@stage.replaces(MODULE, "topk_transform_paged_v2")
def _paged(
    stock: Callable[..., None],
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor | None,
    out_page_indices: Tensor,
    page_size: int,
    metadata: Tensor,
    out_raw_indices: Tensor | None = None,
    *,
    deterministic: bool = False,
    trigger_at_entry: bool = False,
) -> None:
    if not _serves(deterministic):
        options = {"deterministic": deterministic, "trigger_at_entry": trigger_at_entry}
        return stock(scores, seq_lens, page_tables, out_page_indices, page_size, metadata, out_raw_indices, **options)
    paging = {} if page_tables is None else {"page_table": page_tables[: len(scores)], "page_size": page_size}
    _select(scores, seq_lens, out_page_indices, out_positions=out_raw_indices, **paging)


@stage.replaces(MODULE, "topk_transform_ragged_v2")
def _ragged(
    stock: Callable[..., None],
    scores: Tensor,
    seq_lens: Tensor,
    *,
    out_offsets: Tensor,
    out_indices: Tensor,
    row_starts: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    if not _serves(deterministic):
        return stock(scores, seq_lens, out_offsets=out_offsets, out_indices=out_indices, row_starts=row_starts, deterministic=deterministic)
    _select(scores, seq_lens, out_indices, starts=row_starts, offsets=out_offsets)


@stage.replaces(MODULE, "topk_transform_packed_v2")
def _packed(
    stock: Callable[..., None],
    scores: Tensor,
    seq_lens: Tensor,
    page_tables: Tensor,
    out_page_indices: Tensor,
    page_size: int,
    *,
    row_starts: Tensor,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
) -> None:
    if not _serves(deterministic):
        options = {"row_starts": row_starts, "row_to_batch": row_to_batch, "deterministic": deterministic}
        return stock(scores, seq_lens, page_tables, out_page_indices, page_size, **options)
    table = page_tables[: len(scores)] if row_to_batch is None else page_tables
    _select(scores, seq_lens, out_page_indices, starts=row_starts, page_table=table, page_size=page_size, requests=row_to_batch)


@stage.replaces("sglang.srt.layers.attention.dsa.dsa_topk_backend", "DSATopKBackend.topk_func")
def _unmapped(
    stock: Callable[..., Tensor], self: Any, score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    """What HiSparse and SGLANG_DSA_FUSE_TOPK=0 call: positions, which the attention backend maps later."""
    if not (self.should_use_topk_v2() and stage.runs_here()):
        return stock(self, score, lengths, topk, row_starts)
    return indexer_topk(score, lengths[: len(score)], topk, starts=row_starts, order=order())
