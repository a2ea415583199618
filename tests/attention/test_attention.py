"""`sparse_attention` against the float64 oracle: every format, kernel and option."""

import math
from dataclasses import replace

import pytest
import torch

from cute_topk import Selected, Window, jit, sparse_attention

from .problems import INT32, MLA, MODELS, TUNED, Model, Problem, assert_near, integers

# One of each way to read a cache.
VARIED = ["v32_h8", "mla_h16", "v4_h16", "gqa", "gqa_int8_f16", "dim72", "mixed_heads"]


def heavy(*values):
    return pytest.param(*values, marks=pytest.mark.large)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize("model", MODELS)
def test_every_format(device, model, tokens):
    Problem(model, device, tokens, k=333).check()


@pytest.mark.parametrize(("tokens", "k"), [(1, 2048), (3, 2051), heavy(20, 2048), heavy(56, 1000), heavy(140, 640)])
@pytest.mark.parametrize("model", TUNED)
def test_token_counts_that_choose_different_kernels_and_clusters(device, model, tokens, k):
    problem = Problem(model, device, tokens, k)
    counts = integers(0, k + 1, tokens, device=device)
    counts[0] = k
    problem.change(counts=counts)
    problem.check(sink=torch.randn(problem.model.heads, device=device) + 6)


@pytest.mark.large
@pytest.mark.parametrize("heads", [64, 128])
def test_causal_prefill(device, heads):
    tokens = 300
    problem = Problem(Model(heads, (MLA,)), device, tokens, k=512)
    table = torch.randperm(8, device=device).to(INT32)[None]
    problem.change(page_table=table, ends=torch.arange(tokens, device=device) * 2 - 1)
    problem.check(scale=192**-0.5)


@pytest.mark.parametrize("model", MODELS)
def test_each_entry_counts_exactly_once(device, model):
    """With q = 0 the lse is the log of the number of rows, to far better than one row in a thousand."""
    counts = torch.tensor([1, 63, 65, 129, 700], device=device)
    problem = Problem(model, device, len(counts), k=700)
    problem.q.zero_()
    problem.change(counts=counts)
    _, lse = problem.check()
    torch.testing.assert_close(lse.exp(), (counts * len(problem.sources)).float()[:, None].expand_as(lse), atol=0.05, rtol=0)


@pytest.mark.parametrize("model", MODELS)
def test_scale_softcap_and_sink(device, model):
    problem = Problem(model, device, 2, k=150)
    options = {"scale": 2 * problem.q.shape[2] ** -0.5, "softcap": 2.5, "sink": torch.randn(problem.model.heads, device=device) + 6}
    out, lse = problem.check(**options)
    for ignored in options:
        with pytest.raises(AssertionError):
            problem.judge(out, lse, **{name: value for name, value in options.items() if name != ignored})


def test_the_judge_notices_one_missing_row(device):
    problem = Problem("mla_h16", device, 1, k=2048)
    out, lse = problem.check()
    problem.change(counts=torch.tensor([2047], device=device))
    with pytest.raises(AssertionError):
        problem.judge(out, lse)


@pytest.mark.parametrize("model", ["v32_h8", "mla_h128", "dim72"])
def test_extreme_sinks_and_a_negative_scale(device, model):
    problem = Problem(model, device, 2, k=70)
    problem.change(counts=torch.tensor([70, 0], device=device))
    sink = torch.tensor([math.inf, -math.inf, 1e4, -1e4], device=device).repeat(32)[: problem.model.heads]
    problem.check(sink=sink, scale=-0.05)
    problem.check(sink=sink.to(problem.q.dtype), scale=0.0)


@pytest.mark.parametrize("page_size", [1, 7, 48, 256])
@pytest.mark.parametrize("model", VARIED)
def test_page_tables(device, model, page_size):
    pages = 512 // page_size
    problem = Problem(model, device, 4, k=100, pages=pages, page_size=page_size)
    table = integers(0, pages, 4, pages + 5, device=device)[:, 3:]
    problem.change(page_table=table[:2])
    problem.check()
    problem.change(page_table=table, requests=torch.tensor([3, 0, 0, 2], device=device))
    problem.check()


@pytest.mark.parametrize("span", [3, 4, 100])
@pytest.mark.parametrize("model", VARIED)
def test_span_counts_and_ends(device, model, span):
    problem = Problem(model, device, 3, k=1, pages=12, page_size=40)
    k = 200 // span + 1
    indices = integers(-1, 480 // span + 2, 3, k + 3, device=device)[:, 1 : k + 1]
    counts, ends = torch.tensor([[k, 301], [k - 1, 2**40], [k + 9, 155]], device=device).T
    problem.change(indices=indices, span=span, counts=counts, ends=ends, page_table=integers(0, 12, 3, 11, device=device))
    problem.check()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("model", [*VARIED, "mla_h128"])
def test_windows(device, model, dtype):
    limits = torch.iinfo(dtype)
    bounds = [(0, 1), (5, 133), (100, 100), (90, 20), (-7, 30), (400, 9000), (limits.min, limits.max), (limits.max, limits.min)]
    starts, ends = torch.tensor(bounds, dtype=dtype, device=device).T
    problem = Problem(model, device, len(bounds), k=1)
    for table in (None, integers(-1, 8, 2, 7, device=device)):
        problem.sources = [Window(filled.cache, starts, ends, page_table=table) for filled in problem.filled]
        problem.check()


@pytest.mark.parametrize("window_first", [False, True])
@pytest.mark.parametrize("model", ["v4_h16", "v4_h64", "mixed_formats", "mixed_heads"])
def test_a_window_beside_a_selection(device, model, window_first):
    problem = Problem(model, device, 3, k=90)
    ends = torch.tensor([1, 100, 500], device=device)
    window, selection = (0, 1) if window_first else (1, 0)
    problem.sources[window] = Window(problem.filled[window].cache, ends - 128, ends, page_table=integers(0, 8, 3, 8, device=device))
    problem.sources[selection] = replace(problem.sources[selection], ends=ends - 128)
    problem.check(sink=torch.randn(problem.model.heads, device=device) + 3)


@pytest.mark.parametrize("model", ["v32_h8", "v32_h64", "v4_h16", "gqa", "dim72", heavy("mla_h128")])
def test_batch_invariance(device, model):
    problem = Problem(model, device, 40, k=300)
    problem.change(counts=integers(200, 301, 40, device=device))
    out, lse = problem.check(batch_invariant=True)
    q, sources = problem.q, problem.sources
    for tokens in (slice(0, 1), slice(17, 20)):
        problem.q, problem.sources = q[tokens], [replace(s, indices=s.indices[tokens], counts=s.counts[tokens]) for s in sources]
        alone, alone_lse = problem.run(batch_invariant=True)
        assert torch.equal(alone, out[tokens]) and torch.equal(alone_lse, lse[tokens])


@pytest.mark.parametrize("model", [*VARIED, "mla_h128"])
def test_strided_queries_and_outputs(device, model):
    problem = Problem(model, device, 3, k=80)
    (tokens, heads, dim), value_dim = problem.q.shape, problem.model.kinds[0].value_dim
    problem.q = problem.q.new_zeros(heads, tokens, dim + 24).transpose(0, 1)[..., 8 : dim + 8].copy_(problem.q)
    out_pool, lse_pool = problem.q.new_full((tokens + 1, heads + 1, value_dim + 16), 7), torch.full((heads, tokens, 3), 7.0, device=device)
    out, lse = out_pool[1:, :heads, 8:-8], lse_pool[..., 1].T
    sparse_attention(problem.q, *problem.sources, out=out, out_lse=lse)
    problem.judge(out, lse)
    out.fill_(7), lse.fill_(7)
    assert (out_pool == 7).all() and (lse_pool == 7).all()


@pytest.mark.parametrize("model", ["gqa", "gqa_fp8", "gqa_int8_f16", "dim72"])
def test_caches_with_free_strides_and_the_least_alignment(device, model):
    def relaid(rows, padding):
        pages, page_size, kv_heads, channels = rows.shape
        pool = rows.new_empty(pages, kv_heads, page_size, channels + padding)
        return pool[..., padding:].transpose(1, 2).copy_(rows)

    def offset(scale):
        return None if scale is None else scale.new_empty(*scale.shape[:-1], scale.shape[-1] + 1)[..., 1:].copy_(scale)

    problem = Problem(model, device, 2, k=100)
    cache = problem.filled[0].cache
    for paddings in ((16, 32), (8, 16), (16, 8)):
        key, value = map(relaid, (cache.key, cache.value), paddings)
        problem.change(cache=replace(cache, key=key, value=value, key_scale=offset(cache.key_scale), value_scale=offset(cache.value_scale)))
        problem.check()


def test_a_quantised_cache_without_scales(device):
    model = MODELS["gqa_fp8"]
    Problem(replace(model, kinds=(replace(model.kinds[0], scales=None),)), device, 2, k=100).check()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_packed_rows_under_another_byte_dtype(device, dtype):
    problem = Problem("v32_h8", device, 1, k=40)
    cache = problem.filled[0].cache
    problem.change(cache=replace(cache, key=cache.key.view(dtype)))
    problem.check()


@pytest.mark.parametrize("model", ["v32_h8", "dim72"])
def test_empty_tensors_select_nothing(device, model):
    problem = Problem(model, device, 2, k=9)
    [source] = problem.sources
    cache, requests = source.cache, torch.zeros(2, dtype=INT32, device=device)

    def cut(*slices):
        return replace(cache, key=cache.key[slices], value=None if cache.value is None else cache.value[slices])

    for fields in (
        {"indices": source.indices.new_empty(2, 0), "ends": requests + 9},
        {"page_table": source.indices.new_empty(2, 0)},
        {"page_table": source.indices.new_empty(0, 4), "requests": requests},
        {"cache": cut(slice(0))},
        {"cache": cut(slice(None), slice(0))},
    ):
        problem.sources = [replace(source, **fields)]
        out, lse = problem.run()
        assert (out == 0).all() and (lse == -math.inf).all(), list(fields)
    assert sparse_attention(problem.q[:0], Selected(cache, source.indices[:0])).shape == (0, *out.shape[1:])


def test_a_repeated_call_uses_its_own_tensors(device):
    """The first call passes one tensor twice, and the second has the same layouts."""
    problem = Problem("dim72", device, 2, k=50)
    bounds = torch.tensor([30, 45], device=device)
    problem.change(counts=bounds, ends=bounds)
    problem.check()
    problem = Problem("dim72", device, 2, k=50, seed=1)
    problem.change(counts=bounds, ends=bounds * 10)
    problem.check()
    assert_near(sparse_attention(problem.q, *problem.sources), problem.expected()[0])


@pytest.mark.parametrize(
    ("family", "model"),
    [
        *[("sm_80", model) for model in ("mla_h16", "gqa_int8_f16", "dim1024")],
        *[("sm_89", model) for model in ("v32_h64", "v4_h16", "dim1024")],
        *[("sm_120", model) for model in ("v32_h8", "gqa_fp8")],
    ],
)
def test_the_kernels_of_smaller_gpus(gpu, family, model):
    with jit.pretend(family=family):
        for tokens in (1, 5):
            problem = Problem(model, gpu, tokens, k=300)
            problem.check(sink=torch.randn(problem.model.heads, device=gpu) + 5)


@pytest.mark.parametrize("largest_cluster", [1, 4])
@pytest.mark.parametrize("model", ["v32_h8", "mla_h128", "gqa"])
def test_a_gpu_with_few_sms_and_small_clusters(gpu, model, largest_cluster):
    with jit.pretend(sm_count=16, largest_cluster=largest_cluster):
        Problem(model, gpu, 2, k=700).check()


@pytest.mark.parametrize("model", ["v32_h8", "gqa_fp8"])
def test_fp8_is_refused_on_sm_80(gpu, model):
    with jit.pretend(family="sm_80"), pytest.raises(ValueError, match="sm_89"):
        Problem(model, gpu, 1, k=8).run()
