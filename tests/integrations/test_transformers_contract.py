"""What `accelerate` leaves as it is, and what it refuses."""

import copy
import importlib
import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

from cute_topk.integrations.transformers import accelerate
from cute_topk.integrations.transformers.families import FAMILIES

from .tiny_transformers import (
    COMMON,
    MAIN_MODELS,
    MODELS,
    accelerated,
    build,
    cast,
    check_against_stock,
    errors,
    positions,
    prompts,
    recorded_selections,
    run,
    stock,
    transformers,
)

TOKENS, MASK = prompts(20)


def half(model_type, **changes):
    return cast(build(model_type, **changes), "cpu")


def replaced(model):
    """All that is set on instances."""
    return [
        (name, own)
        for name, module in model.named_modules()
        for own in (vars(module).get("forward"), vars(module).get("create_masks_for_generate"), *module._forward_pre_hooks.values())
        if own is not None
    ]


def test_every_family_is_tested():
    assert set(FAMILIES) == set(MODELS)


def test_importing_leaves_transformers_alone():
    script = "import sys, cute_topk.integrations.transformers; print('transformers' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "False\n"


@pytest.mark.parametrize("model_type", MAIN_MODELS)
def test_only_the_instance_s_methods_change(model_type):
    model = half(model_type)
    other = type(model)._from_config(model.config).eval()  # of the same classes, and with the same configuration object
    weights, config, before = model.state_dict(), model.config.to_json_string(), run(other, TOKENS, MASK)
    assert accelerate(model) is model
    assert {name: own.data_ptr() for name, own in model.state_dict().items()} == {name: own.data_ptr() for name, own in weights.items()}
    assert model.config.to_json_string() == config
    assert torch.equal(run(other, TOKENS, MASK), before)

    once = replaced(model)
    assert once
    assert replaced(accelerate(model)) == once


@pytest.mark.parametrize("model_type", MAIN_MODELS)
@pytest.mark.parametrize("assign", [False, True])
def test_weights_that_are_loaded_afterwards_take_effect(model_type, assign, device):
    model, other = accelerated(stock(model_type), device), accelerated(build(model_type, seed=1), device)
    before = run(model, TOKENS, MASK)
    model.load_state_dict(other.state_dict(), assign=assign)
    after, expected = run(model, TOKENS, MASK), run(other, TOKENS, MASK)
    assert errors(before, expected).median() > 0.5
    assert errors(after, expected).median() < 1e-3


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["deepcopy", "pickle"])
def test_a_copy_is_accelerated_and_has_its_own_weights(duplicate):
    model = accelerated(stock("deepseek_v4"), "cpu")
    expected, other = run(model, TOKENS, MASK), duplicate(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert [name for name, _ in replaced(other)] == [name for name, _ in replaced(model)]
    assert torch.equal(run(other, TOKENS, MASK), expected)


def test_a_saved_model_loads_as_a_stock_one(tmp_path):
    model = accelerated(stock("deepseek_v32"), "cpu")
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float16)
    assert replaced(loaded) == []
    with recorded_selections(accelerate(loaded)) as selections:
        logits = run(loaded, TOKENS, MASK)
    check_against_stock(stock("deepseek_v32"), TOKENS, MASK, logits, selections)


def test_the_decoder_alone_takes_positional_arguments_and_embeddings():
    decoder = accelerate(half("deepseek_v4").model)
    with torch.no_grad():
        expected = decoder(input_ids=TOKENS, attention_mask=MASK, position_ids=positions(MASK)).last_hidden_state
        assert torch.equal(decoder(TOKENS, MASK, positions(MASK)).last_hidden_state, expected)
        assert torch.equal(decoder(inputs_embeds=decoder.embed_tokens(TOKENS), attention_mask=MASK).last_hidden_state, expected)


def test_the_hooks_of_a_device_map_still_run():
    hooks = pytest.importorskip("accelerate.hooks", reason="a device_map needs the accelerate package")
    model, calls = half("deepseek_v32"), []

    class Hook(hooks.ModelHook):
        def pre_forward(self, module, *args, **kwargs):
            calls.append(module)
            return args, kwargs

    layer = hooks.add_hook_to_module(model.model.layers[0].self_attn, Hook())
    assert torch.equal(run(accelerate(model), TOKENS, MASK), run(accelerated(stock("deepseek_v32"), "cpu"), TOKENS, MASK))
    assert calls == [layer]


@pytest.mark.parametrize("block_size", [None, (16, 32)])
def test_an_fp8_kv_b_proj_is_dequantised(block_size, device):
    fp8 = pytest.importorskip("transformers.integrations.finegrained_fp8")
    original = build("deepseek_v32")
    model = cast(copy.deepcopy(original), device)
    for layer, stock_layer in zip(model.model.layers, original.model.layers, strict=True):
        weight = stock_layer.self_attn.kv_b_proj.weight.data
        linear = fp8.FP8Linear(*reversed(weight.shape), block_size=block_size)
        linear.weight_scale_inv.data.uniform_(0.001, 0.004, generator=torch.Generator().manual_seed(0))
        scales = torch.kron(linear.weight_scale_inv.data, torch.ones(block_size)) if block_size else linear.weight_scale_inv.data
        linear.weight.data = (weight / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
        weight.copy_(linear.weight.float() * scales)
        layer.self_attn.kv_b_proj = linear.to(device)
    with recorded_selections(accelerate(model)) as selections:
        logits = run(model, TOKENS, MASK)
    check_against_stock(original, TOKENS, MASK, logits, selections)


class Adapted(nn.Linear):
    """Like an adapter or another quantisation, this has a `weight` that does not say what it does."""

    def forward(self, x):
        return 2 * super().forward(x)


class Wrapped(nn.Parameter):
    """Stands for a shard or a quantised tensor."""


KV_B_PROJ_CHANGES = {
    "Adapted: merge an adapter": lambda linear: setattr(linear, "__class__", Adapted),
    "of type Wrapped": lambda linear: setattr(linear, "weight", Wrapped(linear.weight.data)),
    "offloaded": lambda linear: linear.to("meta"),
    "a bias": lambda linear: setattr(linear, "bias", nn.Parameter(torch.ones(linear.out_features))),
    "forward hooks": lambda linear: linear.register_forward_hook(lambda module, inputs, output: 2 * output),
    "scales are missing": lambda linear: linear.to(torch.float8_e4m3fn),
}


@pytest.mark.parametrize("message", KV_B_PROJ_CHANGES)
def test_a_kv_b_proj_that_cannot_be_absorbed_is_refused_whenever_it_comes(message):
    before, after = half("deepseek_v32"), accelerate(half("deepseek_v32"))
    for model in (before, after):
        KV_B_PROJ_CHANGES[message](model.model.layers[1].self_attn.kv_b_proj)
    with pytest.raises(ValueError, match=f"kv_b_proj .*{message}"):
        accelerate(before)
    assert replaced(before) == []
    with pytest.raises(ValueError, match=f"kv_b_proj .*{message}"):
        run(after, TOKENS, MASK)


def llama():
    config = transformers.LlamaConfig(**COMMON, intermediate_size=16, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config).half()


def kolibri():
    package = importlib.import_module("transformers.models.kolibri1_1")
    config_class, model_class = (getattr(package, name) for name in ("Kolibri1_1Config", "Kolibri1_1ForCausalLM"))
    with torch.device("meta"):
        return model_class(config_class(num_hidden_layers=2)).half()


def changed(model_type, change):
    model = half(model_type)
    change(model, model.model.layers[1].self_attn)
    return model


REFUSED_MODELS = {
    "not a model": (lambda: "deepseek-ai/DeepSeek-V3.2", TypeError, "model must be a transformers model, got str"),
    "float32": (lambda: build("deepseek_v32"), TypeError, "float16 or torch.bfloat16, got torch.float32"),
    "dense": (llama, ValueError, "sparse-attention layer .* LlamaForCausalLM of type 'llama'"),
    "another sparse attention": (kolibri, ValueError, "of type 'kolibri1_1'"),
    "no sparse layer": (lambda: half("minimax_m3_vl", layer_types=["full_attention"] * 2), ValueError, "sparse-attention layer"),
    "indexer's channels": (lambda: half("deepseek_v32", index_head_dim=96), ValueError, "dim must be one of .* got 96"),
    "latent's channels": (lambda: half("deepseek_v32", kv_lora_rank=1024), ValueError, "dim .* got 1088"),
    "block size": (lambda: half("minimax_m3_vl", index_block_size=6), ValueError, "index_block_size"),
    "indexer's heads": (lambda: half("minimax_m3_vl", index_n_heads=4), ValueError, "index_n_heads must be num_key_value_heads"),
    "tensor-parallel": (lambda: changed("qwen4", lambda model, _: setattr(model, "_tp_size", 2)), ValueError, "tensor-parallel"),
    "flash attention": (
        lambda: changed("dots3_note", lambda model, _: setattr(model.config, "_attn_implementation", "flash_attention_2")),
        ValueError,
        "attn_implementation must be 'sdpa' or 'eager'",
    ),
    "subclass": (
        lambda: changed("deepseek_v4", lambda _, layer: setattr(layer, "__class__", type("Mine", (type(layer),), {}))),
        ValueError,
        "own DeepseekV4Attention, got its subclass Mine",
    ),
    "patched": (lambda: changed("qwen4", lambda _, layer: setattr(layer, "forward", print)), ValueError, "its class's own forward"),
}


@pytest.mark.parametrize("case", REFUSED_MODELS)
def test_a_model_is_refused_and_left_as_it_was(case):
    make, error, message = REFUSED_MODELS[case]
    model = make()
    before = replaced(model) if isinstance(model, nn.Module) else None
    with pytest.raises(error, match=message):
        accelerate(model)
    assert before is None or replaced(model) == before


def test_versions(monkeypatch):
    model = half("deepseek_v32")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.25.1")
    with pytest.raises(ImportError, match=r"transformers 5\.26 or later, got 5\.25\.1"):
        accelerate(model)
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.100.0.dev0")
    with pytest.warns(UserWarning, match=r"tested up to transformers 5\.27, got 5\.100"):
        accelerate(model)


DENSE_MASK = torch.ones(3, 1, 20, 20, dtype=torch.bool).tril()
REFUSED_CALLS = {
    "output_attentions must be False": {"output_attentions": True},
    r"padding mask \[batch, tokens\] .* got shape \[3, 1, 20, 20\]": {"attention_mask": DENSE_MASK},
    r"create_compression_mask's .* got torch.bool of shape \[3, 1, 20, 20\]": {"attention_mask": {"indexed_attention": DENSE_MASK}},
    "no packed sequences": {"cu_seq_lens_q": torch.tensor([0, 8, 20])},
    "is_causal must be True": {"is_causal": False},
}


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "qwen4_moe", "minimax_m3_vl"])
def test_a_call_is_refused_before_the_cache_is_written(model_type):
    model = accelerated(stock(model_type), "cpu")
    cache = transformers.DynamicCache(config=model.config)
    for message, options in REFUSED_CALLS.items():
        with pytest.raises(ValueError, match=message), torch.no_grad():
            model(TOKENS, cache=cache, **options)
    with pytest.raises(RuntimeError, match="no gradients"):
        model(TOKENS, cache=cache)
    with pytest.raises(RuntimeError, match="no gradients"):
        model.requires_grad_(False)(inputs_embeds=torch.zeros(3, 20, 48, dtype=torch.float16, requires_grad=True), cache=cache)
    with pytest.raises(RuntimeError, match="training mode"):
        model.train()(TOKENS, cache=cache)
    with pytest.raises(TypeError, match=r"got torch\.float32"):
        model.eval().float()(TOKENS, cache=cache)
    assert not any(isinstance(value, torch.Tensor) and value.ndim for layer in cache.layers for value in vars(layer).values())
    assert model.half()(TOKENS, cache=cache).logits.isfinite().all()  # without no_grad, since no weight asks for a gradient


def test_packed_positions_are_refused_where_a_stock_mask_would_heed_them():
    model, packed = accelerated(stock("deepseek_v4"), "cpu"), torch.arange(20)[None] % 8
    with pytest.raises(ValueError, match=r"position_ids .* packed sequences"), torch.no_grad():
        model(TOKENS, position_ids=packed, use_cache=False)


def test_a_layer_that_is_called_directly_checks_its_call():
    layer = accelerated(stock("glm_moe_dsa"), "cpu").model.layers[1].self_attn
    hidden, counts = torch.zeros(3, 20, 48, dtype=torch.float16), torch.arange(21).expand(3, -1)
    with pytest.raises(RuntimeError, match="no gradients"):
        layer(hidden, attention_mask=counts)
    layer.requires_grad_(False)
    with pytest.raises(ValueError, match=r"int64 \[3, more than 20\], got torch.int64 of shape \[3, 20\]"):
        layer(hidden, attention_mask=MASK)
    with pytest.raises(TypeError, match="past_key_values"):
        layer(hidden, attention_mask=counts, past_key_values=None)
    with pytest.raises(ValueError, match="prev_topk_indices"):
        layer(hidden, attention_mask=counts)
