"""The models that are served, and what replaces each of their classes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import deepseek_v4, latent, latent_indexers, minimax, qwen
from .dense import DenseAttention
from .replacement import Replacement


class Family(NamedTuple):
    """The classes of one file `transformers/models/<model_type>/modeling_<model_type>.py`, by name."""

    model_type: str
    decoder: str  # the stack of decoder layers, which makes the masks
    layers: dict[str, Callable[[Any], Replacement]]
    has_dense_masks: bool = False  # whether the decoder, left to itself, also makes a mask of tokens x tokens


def _dots3_attention(module: Any) -> Replacement:
    """The sliding layers' latents have 1024 + 64 channels, which is more than `sparse_attention` takes."""
    return DenseAttention(module) if module.indexer is None else latent.Dots3Attention(module)


def _qwen(model_type: str, prefix: str) -> Family:
    return Family(model_type, f"{prefix}Model", {f"{prefix}Attention": qwen.Attention, f"{prefix}QSAIndexer": qwen.Indexer})


_FAMILIES = (
    Family(
        model_type="deepseek_v32",
        decoder="DeepseekV32Model",
        layers={"DeepseekV32Attention": latent.Attention, "DeepseekV32Indexer": latent_indexers.Indexer},
    ),
    Family(
        model_type="glm_moe_dsa",
        decoder="GlmMoeDsaModel",
        layers={"GlmMoeDsaAttention": latent.GlmAttention, "GlmMoeDsaIndexer": latent_indexers.GlmIndexer},
    ),
    Family(
        model_type="hy_v4",
        decoder="HYV4Model",
        layers={"HYV4Attention": latent.HyAttention, "HYV4Indexer": latent_indexers.HyIndexer},
    ),
    Family(
        model_type="axk2",
        decoder="AXK2Model",
        layers={"AXK2Attention": latent.AxkAttention, "AXK2Indexer": latent_indexers.Indexer},
    ),
    Family(
        model_type="dots3_note",
        decoder="Dots3NoteTextModel",
        layers={"Dots3NoteTextAttention": _dots3_attention, "Dots3NoteTextIndexer": latent_indexers.GlmIndexer},
        has_dense_masks=True,
    ),
    Family(
        model_type="mistral_large4",
        decoder="MistralLarge4TextModel",
        layers={"MistralLarge4TextAttention": latent.MistralAttention, "MistralLarge4TextIndexer": latent_indexers.MistralIndexer},
    ),
    Family(
        model_type="glm5_next",
        decoder="Glm5NextTextModel",
        layers={"Glm5NextTextAttention": latent.Glm5NextAttention, "Glm5NextTextIndexer": latent_indexers.Glm5NextIndexer},
    ),
    Family(
        model_type="deepseek_v4",
        decoder="DeepseekV4Model",
        layers={
            "DeepseekV4Attention": deepseek_v4.Attention,
            "DeepseekV4Compressor": deepseek_v4.Compressor,
            "DeepseekV4Indexer": deepseek_v4.Indexer,
        },
        has_dense_masks=True,
    ),
    _qwen("qwen4", "Qwen4Text"),
    _qwen("qwen4_exp", "Qwen4ExpText"),
    _qwen("qwen4_moe", "Qwen4MoeText"),
    Family(
        model_type="minimax_m3_vl",
        decoder="MiniMaxM3VLTextModel",
        layers={"MiniMaxM3VLAttention": minimax.Attention, "MiniMaxM3VLIndexer": minimax.Indexer},
        has_dense_masks=True,
    ),
)
FAMILIES = {family.model_type: family for family in _FAMILIES}
