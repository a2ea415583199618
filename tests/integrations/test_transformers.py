"""An accelerated model agrees with the stock one, however it is called."""

import copy

import pytest
import torch

from cute_topk.integrations.transformers import dense, minimax, rope, step

from .tiny_transformers import (
    MAIN_MODELS,
    MODELS,
    TOLERANCE,
    accelerated,
    build,
    cast,
    check_against_stock,
    errors,
    indexers,
    members,
    prompts,
    recorded_selections,
    run,
    stock,
    transformers,
)

each_model = pytest.mark.parametrize("model_type", MODELS)
each_main_model = pytest.mark.parametrize("model_type", MAIN_MODELS)
each_cache = pytest.mark.parametrize("cache_kind", ["dynamic", "static"])


def new_cache(kind, model, capacity=50):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=capacity)
    return transformers.DynamicCache(config=model.config)


def check_forward(original, device, padding, dtype=torch.float16, **options):
    model, (tokens, mask) = accelerated(original, device, dtype), prompts(41, padding)
    with recorded_selections(model) as selections:
        logits = run(model, tokens, mask, **options)
    check_against_stock(original, tokens, mask, logits, selections, dtype)


@each_model
@pytest.mark.parametrize("padding", ["none", "anywhere"])
def test_forward(model_type, padding, device):
    check_forward(stock(model_type), device, padding)


@each_model
def test_a_long_prompt_without_a_cache_is_taken_in_chunks(model_type, device, monkeypatch):
    monkeypatch.setattr(step, "CHUNK_TOKENS", 3 * 20)
    monkeypatch.setattr(dense, "MASK_TOKENS", 3 * 10)
    monkeypatch.setattr(minimax, "MOST_SCORES", 3 * 8 * 2 * 41)
    monkeypatch.setattr(rope, "LEAST_HEADS", 2)
    monkeypatch.setattr(rope, "LEAST_ROWS", 3 * 20)
    check_forward(stock(model_type), device, "anywhere", use_cache=False)


@pytest.mark.parametrize("name", ["apply_rotary_pos_emb", "apply_rotary_pos_emb_interleave"])
@pytest.mark.parametrize("angle_batch", [1, 2])
def test_rope_as_a_matrix_product_rounds_once(name, angle_batch, device, monkeypatch):
    monkeypatch.setattr(rope, "LEAST_ROWS", 1)
    function = getattr(transformers.models.deepseek_v32.modeling_deepseek_v32, name)
    x = torch.randn(2, 5, 32, 192, dtype=torch.bfloat16, device=device)[..., 128:]
    angles = (7 * torch.rand(angle_batch, 5, 32, device=device)).repeat(1, 1, 2)
    cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()
    expected = function(x.float(), x.float(), cos.float(), sin.float(), unsqueeze_dim=2)[0]
    torch.testing.assert_close(rope.rotate(function, x, cos, sin).float(), expected, rtol=2**-8, atol=1e-6)


@each_main_model
def test_bfloat16(model_type):
    """On the CPU alone: a GPU would compile every kernel again. The example runs bfloat16 there."""
    check_forward(stock(model_type), "cpu", "left", torch.bfloat16)


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("deepseek_v32", {"index_topk": 64, "attention_bias": True}),
        ("deepseek_v4", {"sliding_window": 64, "index_topk": 16}),
        ("glm5_next", {"index_kpool_always_select_tail": False}),
        ("minimax_m3_vl", {"index_local_blocks": 0}),
        ("minimax_m3_vl", {"index_local_blocks": 2}),
        ("minimax_m3_vl", {"attn_implementation": "eager"}),
    ],
    ids=str,
)
def test_other_configurations(model_type, changes, device):
    check_forward(build(model_type, **changes), device, "anywhere")


@each_model
@each_cache
def test_chunked_prefill_and_single_steps(model_type, cache_kind, device):
    """The chunks end within a group, and before and after the sliding window fills."""
    model, (tokens, mask), ends = accelerated(stock(model_type), device), prompts(41), [3, 5, 22, 39, 40, 41]
    cache = new_cache(cache_kind, model)
    with recorded_selections(model) as selections:
        logits = [run(model, tokens, mask, start, end, cache=cache) for start, end in zip([0, *ends], ends, strict=False)]
    check_against_stock(stock(model_type), tokens, mask, torch.cat(logits, 1), selections)


def check_generate(model_type, device, **options):
    """Follow each returned sequence back through the beams, and have the stock model score it."""
    model, (tokens, mask), steps = accelerated(stock(model_type), device), prompts(26), 4
    options = {"max_new_tokens": steps, "output_logits": True, "output_scores": True, "return_dict_in_generate": True} | options
    with recorded_selections(model) as selections:
        result = model.generate(tokens.to(device), attention_mask=mask.to(device), do_sample=False, disable_compile=True, **options)
    beams = result.beam_indices.cpu().long().T if "num_beams" in options else torch.arange(3).expand(steps, -1)
    logits = torch.stack([own.float().cpu()[rows] for own, rows in zip(result.logits, beams, strict=True)], 1)
    for calls in selections.values():
        prefill = torch.cat(calls[: 1 - steps], 1)
        calls[:] = [own[rows] for own, rows in zip([prefill, *calls[1 - steps :]], beams, strict=True)]
    sequences, mask = result.sequences.cpu(), torch.nn.functional.pad(mask, (0, steps - 1), value=1)
    check_against_stock(stock(model_type), sequences[:, :-1], mask, logits, selections)
    return sequences[:, -steps:], logits, beams


@each_model
def test_greedy_generate(model_type, device):
    generated, logits, _ = check_generate(model_type, device)
    assert torch.equal(generated, logits.argmax(2))


@each_model
def test_beam_search(model_type, device):
    _, _, beams = check_generate(model_type, device, num_beams=3)
    assert (beams != beams[0]).any(), "no sequence moved to another beam, so the cache was not reordered"


@each_main_model
@pytest.mark.parametrize(
    "options",
    [{"cache_implementation": "static"}, {"cache_implementation": "static", "num_beams": 3}, {"prefill_chunk_size": 10}],
    ids=["static", "static-beams", "chunked"],
)
def test_generate_with(model_type, options, device):
    check_generate(model_type, device, **options)


@pytest.mark.cuda_only
def test_an_offloaded_cache(gpu):
    check_generate("deepseek_v32", gpu, cache_implementation="offloaded")


@each_main_model
@each_cache
def test_rejected_drafts_are_cropped_from_every_cache(model_type, cache_kind, device):
    compressed = ["compressed_sparse_attention"] * 2 + ["heavily_compressed_attention"]  # a static sliding layer cannot be cropped
    original = build(model_type, layer_types=compressed) if model_type == "deepseek_v4" else stock(model_type)
    model, (tokens, mask) = accelerated(original, device), prompts(41)
    drafts, cache = tokens.clone(), new_cache(cache_kind, model)
    drafts[:, 31:] = 5
    with recorded_selections(model) as selections:
        run(model, tokens, mask, 0, 29, cache=cache)
        cache.activate_past_recording()
        run(model, drafts, torch.ones_like(mask).where(torch.arange(41) >= 31, mask), 29, 37, cache=cache)
        cache.crop(-6)
        for calls in selections.values():
            calls[-1] = calls[-1][:, :2]
        logits = run(model, tokens, mask, 31, cache=cache)
    check_against_stock(original, tokens, mask, logits, selections)


@each_model
def test_the_stock_model_continues_from_an_accelerated_cache(model_type, device):
    model, (tokens, mask) = accelerated(stock(model_type), device), prompts(41, "none")
    cache = new_cache("dynamic", model)
    run(model, tokens, mask, 0, 30, cache=cache)
    ours = run(model, tokens, mask, 30, cache=copy.deepcopy(cache))
    theirs = run(cast(copy.deepcopy(stock(model_type)), device), tokens, mask, 30, cache=cache)
    assert errors(ours, theirs).median() < TOLERANCE[torch.float16]


@pytest.mark.parametrize("model_type", ["deepseek_v32", "glm_moe_dsa", "hy_v4"], ids=["halves", "interleaved", "last-channels"])
def test_the_selection_is_the_model_s_own(model_type, device):
    """Given the same inputs, with k = 2 on 16 tokens and the heads' weights in float32."""
    original, (tokens, mask) = cast(build(model_type, index_topk=2, indexer_types=["full"] * 2), device), prompts(16, "none")
    for indexer in indexers(original).values():
        indexer.weights_proj.float()
    model = accelerated(original, device, dtype=None)
    with recorded_selections(original) as theirs, recorded_selections(model) as ours:
        run(original, tokens, mask)
        run(model, tokens, mask)
    first = next(iter(ours))
    assert torch.equal(members(ours[first][0], 16), members(theirs[first][0], 16))


def test_head_weights_are_not_rounded(device):
    """Heads 0 and 1 have the same query, and weights that cancel in 16 bits. What float32 leaves of them makes the whole score."""
    original, (tokens, mask) = cast(build("deepseek_v32", index_topk=2), device), prompts(16, "none")
    name, indexer = next(iter(indexers(original).items()))
    weights = torch.tensor([1 + 2**-12, -1] + [0] * 14, device=device)
    indexer.weights_proj.float().register_forward_hook(lambda module, inputs, output: weights.expand_as(output).contiguous())
    indexer.wq_b.weight.data[128:256] = indexer.wq_b.weight.data[:128]
    model = accelerated(original, device, dtype=None)
    with recorded_selections(model) as cancelling:
        run(model, tokens, mask)
    weights[:2] = torch.tensor([1, 0])
    with recorded_selections(original) as one_head:
        run(original, tokens, mask)
    assert torch.equal(members(cancelling[name][0], 16)[:, 10:], members(one_head[name][0], 16)[:, 10:])


@pytest.mark.parametrize("fault", ["selection", "logits"])
def test_the_oracle_notices_a_fault(fault):
    original, (tokens, mask) = stock("deepseek_v32"), prompts(41)
    model = accelerated(original, "cpu")
    layer = model.model.layers[1].self_attn
    if fault == "selection":
        layer.indexer.k_norm.bias.data += 0.2
    else:
        layer.scaling *= 1.05
    with recorded_selections(model) as selections:
        logits = run(model, tokens, mask)
    with pytest.raises(AssertionError):
        check_against_stock(original, tokens, mask, logits, selections)
