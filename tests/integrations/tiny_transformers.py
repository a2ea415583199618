"""Tiny models with random weights, and the stock model as an oracle. Importing this skips a test module that has no transformers to use.

All the models have the same few head sizes, which the tuned kernels serve, so that a GPU compiles few kernels for them.
"""

import contextlib
import copy
import functools
import importlib

import pytest
import torch

from cute_topk.integrations.transformers import accelerate

transformers = pytest.importorskip("transformers", minversion="5.26", reason="the integration needs transformers 5.26 or later")

VOCABULARY, PAD = 96, 0
TOLERANCE = {torch.float16: 0.01, torch.bfloat16: 0.06}  # of each token's logits, in the 2-norm, given the same selection
AGREEMENT = {torch.float16: 0.9, torch.bfloat16: 0.75}  # the least share of equal selections: rounding swaps the k-th key now and then

COMMON = {"vocab_size": VOCABULARY, "hidden_size": 48, "num_hidden_layers": 2, "pad_token_id": PAD, "bos_token_id": 1, "eos_token_id": 2}
DENSE_MLPS = {"intermediate_size": 32, "mlp_layer_types": ["dense"] * 2}
EXPERTS = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}  # both of two, so that rounding cannot change the routing
INDEXER = {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 8}
LATENT = {"num_attention_heads": 4, "num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 24, "v_head_dim": 16}
MLA = DENSE_MLPS | INDEXER | LATENT | {"q_lora_rank": 32, "qk_rope_head_dim": 64}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 40.0, "original_max_position_embeddings": 4096, "mscale_all_dim": 1.0}
GQA = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
QWEN = GQA | {
    "layer_types": ["indexed_attention"] * 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [6, 5, 5]},
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 128,
    "indexer_budget": 12,
    "indexer_compress_ratio": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
QWEN_EXPERTS = QWEN | EXPERTS | {"num_experts": 2, "shared_expert_intermediate_size": 16}

# For each model type: its class, its text configuration's class, and that configuration.
MODELS = {
    "deepseek_v32": ("DeepseekV32ForCausalLM", "DeepseekV32Config", MLA | {"rope_parameters": YARN}),
    "glm_moe_dsa": ("GlmMoeDsaForCausalLM", "GlmMoeDsaConfig", MLA | {"indexer_types": ["full", "shared"]}),
    "deepseek_v4": (
        "DeepseekV4ForCausalLM",
        "DeepseekV4Config",
        INDEXER
        | EXPERTS
        | {
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
            "mlp_layer_types": ["moe"] * 3,
            "n_routed_experts": 2,
            "num_attention_heads": 4,
            "head_dim": 64,
            "partial_rotary_factor": 0.25,
            "q_lora_rank": 32,
            "o_groups": 2,
            "o_lora_rank": 16,
            "hc_mult": 2,
            "hc_sinkhorn_iters": 2,
            "sliding_window": 6,
            "index_topk": 3,
        },
    ),
    "qwen4_exp": ("Qwen4ExpForCausalLM", "Qwen4ExpTextConfig", QWEN_EXPERTS),
    "minimax_m3_vl": (
        "MiniMaxM3VLForCausalLM",
        "MiniMaxM3VLTextConfig",
        DENSE_MLPS
        | GQA
        | {
            "layer_types": ["full_attention", "indexed_attention"],
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
            "dense_intermediate_size": 32,
            "index_n_heads": 2,
            "index_block_size": 4,
            "index_topk_blocks": 3,
        },
    ),
    "hy_v4": ("HYV4ForCausalLM", "HYV4Config", MLA | {"indexer_types": ["full", "shared"], "hc_mult": 2}),
    "axk2": ("AXK2ForCausalLM", "AXK2Config", MLA),
    "dots3_note": (
        "Dots3NoteForCausalLM",
        "Dots3NoteTextConfig",
        MLA
        | {
            "layer_types": ["indexed_attention", "sliding_attention"],
            "head_dim": 88,
            "sliding_window": 6,
            "swa_num_attention_heads": 2,
            "swa_num_key_value_heads": 2,
            "swa_q_lora_rank": 32,
            "swa_kv_lora_rank": 32,
            "swa_head_dim": 32,
            "swa_qk_nope_head_dim": 16,
            "swa_v_head_dim": 16,
        },
    ),
    "mistral_large4": (
        "MistralLarge4ForConditionalGeneration",
        "MistralLarge4TextConfig",
        {name: value for name, value in MLA.items() if name != "q_lora_rank"}
        | {
            "num_hidden_layers": 4,
            "mlp_layer_types": ["dense"] * 4,
            "no_rope_layers": [1, 0, 1, 0],
            "kv_source_layers": [0, 1, 0, 1],
            "indexer_types": ["full", "full", "full", "shared"],
        },
    ),
    "glm5_next": (
        "Glm5NextForConditionalGeneration",
        "Glm5NextTextConfig",
        MLA
        | {
            "num_hidden_layers": 3,
            "mlp_layer_types": ["dense"] * 3,
            "layer_types": ["indexed_attention", "indexed_attention", "linear_attention"],
            "indexer_types": ["full", "shared", "full"],
            "qk_rope_head_dim": 0,
            "index_kpool": 4,
            "index_topk": 12,
            "hc_mult": 2,
            "hc_sinkhorn_iters": 2,
            "linear_head_dim": 16,
            "linear_num_heads": 2,
        },
    ),
    "qwen4": ("Qwen4ForCausalLM", "Qwen4TextConfig", QWEN | {"intermediate_size": 32}),
    "qwen4_moe": ("Qwen4MoeForCausalLM", "Qwen4MoeTextConfig", QWEN_EXPERTS | {"layer_types": ["linear_attention", "indexed_attention"]}),
}
MAIN_MODELS = list(MODELS)[:5]
VISION = {  # these two have no class for text alone
    "mistral_large4": {
        "model_type": "pixtral",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "glm5_next": {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16, "projection_intermediate_size": 16},
}


def build(model_type, seed=0, **changes):
    """A new stock model in float32 on the CPU. Its weights are large enough for each layer, and each part of one, to matter."""
    model_name, config_name, fields = MODELS[model_type]
    package = importlib.import_module(f"transformers.models.{model_type}")
    model_class, config = getattr(package, model_name), getattr(package, config_name)(**copy.deepcopy(COMMON | fields | changes))
    if model_type in VISION:
        config = model_class.config_class(text_config=config, vision_config=dict(VISION[model_type]))
    model = model_class._from_config(config, experts_implementation="batched_mm" if "num_experts_per_tok" in fields else "eager")
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            values = noise if "embed_tokens" in name else noise / parameter.shape[-1] ** 0.5
        else:
            values = parameter.data + noise * (1.0 if name.endswith("sinks") else 0.1)
        parameter.data = values.bfloat16().float()  # so that either 16-bit type holds them
    model.generation_config.eos_token_id = None
    return model.eval()


def cast(model, device, dtype=torch.float16):
    """Move a model, and narrow the weights that `from_pretrained` would. With no dtype they stay as they are."""
    kept = [name for module in model.modules() for name in getattr(module, "_keep_in_fp32_modules_strict", None) or ()]
    for name, parameter in model.named_parameters():
        if not any(part in name for part in kept):
            parameter.data = parameter.data.to(dtype or parameter.dtype)
    return model.to(device)


@functools.cache
def stock(model_type):
    """Shared among the tests, which leave it as it is."""
    return build(model_type)


def accelerated(original, device, dtype=torch.float16):
    return accelerate(cast(copy.deepcopy(original), device, dtype))


def prompts(length, padding="left"):
    """Three requests' tokens and their mask; or, with "none", one request's."""
    tokens = torch.randint(3, VOCABULARY, (1 if padding == "none" else 3, length), generator=torch.Generator().manual_seed(length))
    mask = torch.ones_like(tokens)
    if padding == "left":
        mask[1, :7] = 0
        mask[2, : length - 2] = 0
    elif padding == "anywhere":
        mask[0, :5] = 0
        mask[1, -9:] = 0
        mask[2, 3:13] = 0
        mask[2, 14::5] = 0
    return tokens.masked_fill(mask == 0, PAD), mask


def positions(mask):
    return (mask.cumsum(1) - 1).clamp_min(0)


def run(model, tokens, mask, start=0, end=None, **options):
    """The logits of some of the tokens. A cache among the options must hold those before them."""
    inputs = {"input_ids": tokens[:, start:end], "attention_mask": mask[:, :end], "position_ids": positions(mask)[:, start:end]}
    with torch.no_grad():
        return model(**{name: tensor.to(model.device) for name, tensor in inputs.items()}, **options).logits.float().cpu()


def errors(logits, expected):
    return (logits - expected).norm(dim=-1) / expected.norm(dim=-1)


def indexers(model):
    return {name: module for name, module in model.named_modules() if type(module).__name__.endswith("Indexer")}


def selection_of(output):
    """An indexer's output as `[batch, tokens, lists, k]`. MiniMax's has a list of blocks for each KV head."""
    return (output[0].transpose(1, 2) if isinstance(output, tuple) else output[:, :, None]).long().cpu()


@contextlib.contextmanager
def hooked(model, hook):
    with contextlib.ExitStack() as stack:
        for name, module in indexers(model).items():
            stack.enter_context(module.register_forward_hook(functools.partial(hook, name)))
        yield


@contextlib.contextmanager
def recorded_selections(model):
    """For each indexer's name, a list of what each call selected."""
    selections = {name: [] for name in indexers(model)}
    with hooked(model, lambda name, module, inputs, output: selections[name].append(selection_of(output))):
        yield selections


def members(selection, size):
    """`[..., size]`: how often each index is in a list."""
    return torch.zeros(*selection.shape[:-1], size + 1).scatter_add_(-1, selection + 1, torch.ones(selection.shape))[..., 1:]


def check_against_stock(original, tokens, mask, logits, selections, dtype=torch.float16):
    """Compare the logits of the last tokens, and every token's selections, with those of one call of the stock model.

    Where rounding swaps the k-th key, a token's logits change by far more than a fault might change them. So each stock indexer's
    selection is compared with the one that was recorded, and then replaced by it. Every real token's logits must then be close.
    """
    length, real, compared = tokens.shape[1], mask.bool(), []

    def compare_and_replace(name, module, inputs, output):
        ours, theirs, group_size = torch.cat(selections[name], 1), selection_of(output), getattr(module, "compress_ratio", None)
        is_minimax = isinstance(output, tuple)
        differences = (members(ours, length) - members(theirs, length))[real]
        assert (differences.sum(-1) == 0).all(), f"{name} selects another number of keys"
        swaps = differences.clamp_min(0).sum(-1) / (group_size or getattr(module, "index_kpool", 1))
        assert swaps.max() <= 2, name
        compared.append((swaps == 0).flatten())
        if not is_minimax:
            return ours[:, :, 0]
        rows = torch.arange(length)
        visible = members(ours, length)[..., rows // module.block_size].bool() & (rows <= rows[:, None, None]) & real[:, None, None]
        return None, rows.where(visible, -1).transpose(1, 2)

    with hooked(original, compare_and_replace):
        expected = run(original, tokens, mask, use_cache=False)
    assert len(compared) == len(selections) > 0
    assert torch.cat(compared).float().mean() >= AGREEMENT[dtype]
    count = logits.shape[1]
    assert errors(logits, expected[:, -count:])[real[:, -count:]].max() < TOLERANCE[dtype]
    assert logits.isfinite().all()
