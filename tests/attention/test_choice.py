"""The launches that the host chooses for a call."""

import itertools

import pytest

from cute_topk.jit.devices import shrink
from cute_topk.kernels.attention import config as dispatch
from cute_topk.kernels.attention.arguments import LARGEST_SHARING_CLUSTER
from cute_topk.kernels.attention.decode import config as decode
from cute_topk.ops import workspace

from ..recording import H100, WAVES
from .problems import MODELS, signature_of

WINDOW = None
SHAPES = {name: signature_of(model)._shape() for name, model in MODELS.items()}


def choose(model, tokens, positions=2048, batch_invariant=False, device=H100):
    lengths = (dispatch.Lengths(positions),) * len(SHAPES[model].sources)
    options = {"aligned": True, "batch_invariant": batch_invariant, "room": workspace.MOST_LIST_BYTES}
    return dispatch.choose(SHAPES[model], device, tokens, lengths, **options)


@pytest.mark.parametrize("model", ["v32_h8", "v32_h64", "v4_h16", "gqa"])
def test_a_batch_that_fits_one_wave_gets_one(model):
    for tokens in range(1, 33):
        for choice in choose(model, tokens):
            assert 16 <= choice.grid[0] * choice.grid[1] <= WAVES[choice.cluster] * choice.cluster, tokens


@pytest.mark.parametrize(("model", "wave"), [("v32_h64", 66), ("v32_h64", 132), ("v4_h64", 132), ("mla_h128", 66), ("mla_h128", 132)])
def test_a_token_beyond_whole_waves_gets_a_launch_of_its_own(model, wave):
    assert [choice.tokens for choice in choose(model, wave)] == [range(wave)]
    assert [choice.tokens for choice in choose(model, wave + 1)] == [range(wave), range(wave, wave + 1)]


@pytest.mark.parametrize("family", ["sm_90a", "sm_120", "sm_89"])
@pytest.mark.parametrize("positions", [2048, WINDOW])
@pytest.mark.parametrize("model", ["v32_h8", "v4_h64", "mla_h128", "gqa", "dim1024", "mixed_heads"])
def test_launches_cover_the_tokens_and_fit_the_workspace(model, positions, family):
    for tokens in (*range(1, 140, 3), 1000, 4096, 4097, 70_000):
        choices = choose(model, tokens, positions, device=shrink(H100, family))
        assert [token for choice in choices for token in choice.tokens] == list(range(tokens))
        for choice in (choice for choice in choices if choice.sharing.spare):
            assert len(choices) == 1 and choice.config.least_part and choice.counters <= workspace.MOST_HEADERS
            assert choice.sharing.slots * dispatch.slot_bytes(SHAPES[model]) <= workspace.MOST_LIST_BYTES


@pytest.mark.parametrize("model", ["v32_h16", "v4_h64", "gqa"])
def test_windows_get_spare_places_and_lists_do_not(model):
    for tokens in (32, 67, 132, 1000):
        assert all(choice.sharing.spare for choice in choose(model, tokens, WINDOW))
        assert not any(choice.sharing.spare for choice in choose(model, tokens))


@pytest.mark.parametrize("model", ["v32_h8", "v32_h16", "v4_h64", "gqa"])
def test_lists_pay_for_the_sharing_code_only_in_blocks_of_middle_size(model):
    built = decode.variants(SHAPES[model], H100.limits)
    for choice in (choice for tokens in range(1, 140, 3) for choice in choose(model, tokens)):
        assert choice.config in built and choice.config.shares == (built[0].heads < choice.config.heads < built[-1].heads)


@pytest.mark.parametrize("model", ["v32_h8", "v32_h16", "v32_h64", "v4_h64", "gqa"])
def test_windows_are_shared_out_in_all_but_large_clusters(model):
    built = decode.variants(SHAPES[model], H100.limits)
    for tokens in range(1, 140):
        [choice] = choose(model, tokens, WINDOW)
        assert choice.config in built and (choice.config.shares or not choice.sharing.spare)
        assert bool(choice.sharing.spare) == (choice.cluster <= LARGEST_SHARING_CLUSTER)
    [choice] = choose(model, dispatch.MOST_SHARING_TOKENS + 1, WINDOW)
    assert not choice.config.shares and not choice.sharing.spare


@pytest.mark.parametrize("model", ["v32_h8", "v32_h64", "gqa", "dim72"])
def test_a_batch_invariant_choice_ignores_the_batch(model):
    calls = itertools.product((1, 50, 133, 70_000), (64, 4096, WINDOW))
    choices = [choice for tokens, positions in calls for choice in choose(model, tokens, positions, batch_invariant=True)]
    assert len({(choice.config, choice.cluster) for choice in choices}) == 1
    assert all(choice.grid[1] <= 65535 and choice.grid[0] % choice.cluster == 0 and not choice.sharing.spare for choice in choices)


@pytest.mark.parametrize("model", ["no_rope_h64", "v41_h64", "v41_fp4_h64", "pair_h64", "mixed_formats"])
def test_the_decode_kernel_takes_small_batches_of_every_mla_cache(model):
    assert all(isinstance(choice.config, decode.DecodeConfig) for choice in choose(model, 4))
