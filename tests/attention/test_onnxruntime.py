"""The SparsePagedAttention adapter, against an oracle that follows the operator's rules one token and position at a time."""

import itertools
import math

import pytest
import torch

from cute_topk import jit
from cute_topk.compat.onnxruntime import _portions, sparse_paged_attention

from .problems import BF16, F16, INT8, INT32, INT_MAX, INT_MIN, assert_near, dense_attention, integers

HEADS, KV_HEADS, DIM, PAGES, PAGE_SIZE, BLOCKS, CAPACITY, K = 6, 2, 72, 16, 8, 4, 20, 24
SLOTS = PAGES * PAGE_SIZE

FEATURES = [
    "",
    "packed norm rope sink softcap",
    "norm interleaved window noncausal",
    "slots",
    "slots noncausal rope",
    "slots window packed",
    "slots everything noncausal norm",
    "everything int8 norm rope",
    "slots window int8 f16 sink",
    "auxiliary sink",
    "auxiliary shared window slots rope",
]


def make_call(features, device, lengths=(3, 0, 1, 5), past=(9, 4, 0, 26)):
    torch.manual_seed(0)
    has, tokens, requests = set(features.split()), sum(lengths), len(lengths)

    def normal(*shape):
        return torch.randn(shape, device=device).to(F16 if "f16" in has else BF16)

    def listed(values):
        return torch.tensor(values, dtype=INT32, device=device)

    table = torch.randperm(max(PAGES, requests * BLOCKS), device=device).to(INT32).view(-1, BLOCKS)[:requests]
    table[-1, 1] = -1
    call = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "is_causal": int("noncausal" not in has), "block_table": table}
    call |= {"cumulative_sequence_length": listed([0, *itertools.accumulate(lengths)]), "past_seqlens": listed(past)}
    call |= {"selected_indices": integers(-2, 34, tokens, K, device=device), "selected_counts": integers(-1, K + 9, tokens, device=device)}
    qkv = normal(tokens, (HEADS + 2 * KV_HEADS) * DIM + 1)[:, 1:]
    separate = dict(zip(("query", "key", "value"), qkv.split([HEADS * DIM, KV_HEADS * DIM, KV_HEADS * DIM], 1), strict=True))
    call |= {"query": qkv.contiguous()} if "packed" in has else separate
    for name in ("key_cache", "value_cache"):
        rows = normal(PAGES, PAGE_SIZE, KV_HEADS, DIM)
        call[name] = (rows * 24).clamp(-127, 127).to(INT8) if "int8" in has else rows
    if "int8" in has:
        call |= {"k_quant_type": "PER_CHANNEL", "k_scale": (1 + torch.rand(KV_HEADS, 1, DIM, device=device)) / 40}
        call |= {"v_quant_type": "PER_TENSOR", "v_scale": torch.tensor([0.02], device=device)}
    if "slots" in has:  # none agrees with the block table, and two are out of range
        call["slot_mapping"] = torch.randperm(SLOTS, device=device)[:tokens].to(INT32)
        call["slot_mapping"][1], call["slot_mapping"][-3] = -1, SLOTS
    if "norm" in has:
        call |= {"q_norm_weight": 1 + normal(DIM) / 4, "k_norm_weight": 1 + normal(DIM) / 4, "qk_norm_epsilon": 0.1}
    if has & {"rope", "interleaved"}:
        call |= {"cos_cache": normal(40, 22).cos(), "sin_cache": normal(40, 23).sin()[:, 1:], "rotary_offset": 16}
        call |= {"do_rotary": 1, "rotary_interleaved": int("interleaved" in has)}
    if "sink" in has:
        call["head_sink"] = normal(HEADS) + 2
    if "softcap" in has:
        call |= {"softcap": 1.5, "scale": 0.2}
    if has & {"window", "everything"}:
        call |= {"attention_mode": "local_plus_selected", "local_window_size": 4 if "window" in has else -1}
    if "auxiliary" in has:
        shape = (requests, CAPACITY, 1 if "shared" in has else KV_HEADS, DIM)
        call |= {"selected_kv_source": "auxiliary", "auxiliary_key": normal(*shape), "auxiliary_lengths": listed([7, 0, 99, 15])}
        call |= {"auxiliary_kv_shared": 1} if "shared" in has else {"auxiliary_value": normal(*shape)}
    return call


def transformed(call, rows, weight, positions):
    dtype, rows = rows.dtype, rows.double()
    if weight is not None:
        rows = (rows / (rows.square().mean(2, keepdim=True) + call["qk_norm_epsilon"]).sqrt() * weight).to(dtype).double()
    if call.get("do_rotary"):
        turn = torch.complex(call["cos_cache"].double(), call["sin_cache"].double())[positions, None]
        pairs = torch.arange(2 * turn.shape[2], device=rows.device) + call["rotary_offset"]
        real, imaginary = pairs.view(-1, 2).T if call["rotary_interleaved"] else pairs.view(2, -1)
        turned = torch.complex(rows[..., real], rows[..., imaginary]) * turn
        rows[..., real], rows[..., imaginary] = turned.real, turned.imag
    return rows.to(dtype)


def follow_the_rules(call):
    """Each token's position, the slot that it writes, and how often it reads each slot and each auxiliary row."""
    starts, past, table = (call[name].tolist() for name in ("cumulative_sequence_length", "past_seqlens", "block_table"))
    mapping, indices = call["slot_mapping"].tolist() if "slot_mapping" in call else None, call["selected_indices"].tolist()
    positions, written = [0] * len(indices), [-1] * len(indices)
    main, auxiliary = torch.zeros(len(indices), SLOTS), torch.zeros(len(indices), len(past), CAPACITY)

    def table_slot(request, position):
        page = table[request][position // PAGE_SIZE] if 0 <= position < BLOCKS * PAGE_SIZE else -1
        return page * PAGE_SIZE + position % PAGE_SIZE if 0 <= page < PAGES else -1

    for request, (first, end) in enumerate(itertools.pairwise(starts)):
        for token in range(first, end):
            positions[token] = position = past[request] + token - first
            written[token] = table_slot(request, position) if mapping is None else mapping[token]
            visible = range(min(BLOCKS * PAGE_SIZE, position + 1 if call["is_causal"] else past[request] + end - first))
            size = call.get("local_window_size")
            window = [p for p in visible if size is not None and (size <= 0 or p > position - size)]
            selection = indices[token][: max(0, int(call["selected_counts"][token]))]
            if "auxiliary_key" in call:
                for row in selection:
                    auxiliary[token, request, row % CAPACITY] += 0 <= row < min(CAPACITY, call["auxiliary_lengths"][request].item())
                selection = []
            for read in window + [p for p in selection if p in visible and p not in window]:
                slot = table_slot(request, read)
                if slot >= 0 and mapping is not None and read >= past[request] and mapping[first + read - past[request]] >= 0:
                    slot = mapping[first + read - past[request]]
                main[token, slot % SLOTS] += 0 <= slot < SLOTS
    return positions, written, main, auxiliary.flatten(1)


def check(call, run=sparse_paged_attention):
    device = call["query"].device
    qkv = torch.cat([call[name] for name in ("query", "key", "value") if name in call], 1).unflatten(1, (-1, DIM))
    q, key, value = qkv.split([HEADS, KV_HEADS, KV_HEADS], 1)
    positions, written, main, auxiliary = follow_the_rules(call)
    q, key = transformed(call, q, call.get("q_norm_weight"), positions), transformed(call, key, call.get("k_norm_weight"), positions)
    before = [call[name].clone().view(SLOTS, KV_HEADS, DIM) for name in ("key_cache", "value_cache")]
    out = run(**call)

    tokens = [token for token, slot in enumerate(written) if 0 <= slot < SLOTS]
    slots, rows = [written[token] for token in tokens], []
    for name, expected, new, scale in zip(("key", "value"), before, (key, value), (call.get("k_scale"), call.get("v_scale")), strict=True):
        stored, scale = call[f"{name}_cache"].view_as(expected), 1 if scale is None else scale.squeeze()
        expected[slots] = new[tokens] if stored.dtype != INT8 else (new[tokens].float() * (1 / scale)).round().clamp(-128, 127).to(INT8)
        if name == "key" and ("q_norm_weight" in call or "do_rotary" in call):  # float32 and float64 round a few of these apart
            torch.testing.assert_close(stored[slots].float(), expected[slots].float(), rtol=0, atol=1 if stored.dtype == INT8 else 0.04)
            assert (stored[slots] != expected[slots]).float().mean() < 0.01
            expected[slots] = stored[slots]
        assert torch.equal(stored, expected)
        rows.append(stored.double() * scale)
    parts = [(*rows, main.to(device))]
    if "auxiliary_key" in call:
        keys, values = (call.get(name, call["auxiliary_key"]).flatten(0, 1).double() for name in ("auxiliary_key", "auxiliary_value"))
        parts.append((keys, values, auxiliary.to(device)))
    expected, _ = dense_attention(q, parts, call.get("scale"), call.get("softcap", 0), call.get("head_sink"))
    assert out.dtype == q.dtype and out.shape == (len(q), HEADS * DIM)
    assert_near(out.view_as(q), expected)


@pytest.fixture(params=[None, 4000, 1], ids=["whole", "few_tokens", "one_token"])
def in_portions(request, monkeypatch):
    """With so little scratch memory that these small calls are split, also within a request."""
    if request.param:
        monkeypatch.setattr(_portions, "SCRATCH_BYTES", request.param)


@pytest.mark.usefixtures("in_portions")
@pytest.mark.parametrize("features", FEATURES)
def test_features(device, features):
    check(make_call(features, device))


@pytest.mark.usefixtures("in_portions")
@pytest.mark.parametrize("features", ["window", "slots window", "slots everything noncausal"])
def test_lengths_beyond_the_table_and_padding_tokens(device, features):
    call = make_call(features, device, lengths=(4, 2, 2, 5), past=(30, INT_MAX, INT_MIN, -2))
    call["cumulative_sequence_length"][-1] -= 2
    check(call)


@pytest.mark.usefixtures("in_portions")
def test_more_requests_than_a_warp_searches_at_once(device):
    lengths = [request % 3 for request in range(70)]
    call = make_call("slots window", device, lengths=lengths, past=[request % 29 for request in range(70)])
    call["block_table"] %= PAGES
    check(call)


@pytest.mark.usefixtures("in_portions")
@pytest.mark.parametrize("features", ["slots window packed rope", "auxiliary shared window slots rope"])
def test_disordered_offsets_stay_within_the_tensors(device, features):
    call = make_call(features, device)
    for name in ("cumulative_sequence_length", "past_seqlens"):
        call[name][:4] = torch.tensor([INT_MIN, 7, 2, INT_MAX])
    assert sparse_paged_attention(**call).isfinite().all()


@pytest.mark.parametrize("features", ["slots window rope", "slots everything noncausal"])
@pytest.mark.parametrize("room", [6000, 9000, 14000])
def test_portions_of_a_long_request_between_short_ones(device, monkeypatch, features, room):
    monkeypatch.setattr(_portions, "SCRATCH_BYTES", room)
    check(make_call(features, device, lengths=(2, 0, 27, 8), past=(9, 4, 3, 20)))


def large_call(device, tokens, requests, heads, k, blocks, **attributes):
    """With a slot mapping, which needs the most scratch memory."""
    rows = torch.randn(tokens, (heads + 2 * KV_HEADS) * DIM, dtype=BF16, device=device)
    caches = torch.randn(2, tokens // 256 + 8, 256, KV_HEADS, DIM, dtype=BF16, device=device)
    return {
        **{"query": rows, "key_cache": caches[0], "value_cache": caches[1], "num_heads": heads, "kv_num_heads": KV_HEADS},
        "cumulative_sequence_length": torch.arange(requests + 1, dtype=INT32, device=device) * (tokens // requests),
        "past_seqlens": integers(0, 1000, requests, device=device),
        "block_table": integers(0, caches.shape[1], requests, blocks, device=device),
        "slot_mapping": torch.arange(tokens, dtype=INT32, device=device),
        "selected_indices": integers(0, 1000, 1, k, device=device).expand(tokens, k),
        "selected_counts": integers(0, 64, tokens, device=device),
        **attributes,
    }


LARGE = {
    "many heads": (20_000, 4, 32, 8, 32, {}),
    "long lists": (20_000, 4, HEADS, 2048, 32, {}),
    "many tokens": (400_000, 100, HEADS, 8, 32, {"attention_mode": "local_plus_selected", "local_window_size": 16}),
    "wide tables": (512, 256, HEADS, 8, 512, {"attention_mode": "local_plus_selected", "is_causal": 0}),
}


@pytest.mark.cuda_only
@pytest.mark.parametrize("case", LARGE)
def test_scratch_memory_stays_under_32_mib(gpu, monkeypatch, case):
    call = large_call(gpu, *LARGE[case][:-1], **LARGE[case][-1])
    torch.cuda.reset_peak_memory_stats()
    out = sparse_paged_attention(**call)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 32 << 20

    monkeypatch.setattr(_portions, "SCRATCH_BYTES", 1 << 40)
    whole = sparse_paged_attention(**call)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() > 32 << 20
    assert_near(out.view(len(out), -1, DIM), whole.view(len(out), -1, DIM).double())


def test_no_tokens(device):
    assert sparse_paged_attention(**make_call("sink", device, lengths=(0,), past=(3,))).shape == (0, HEADS * DIM)


def test_under_torch_compile(device):
    check(make_call("packed norm rope sink softcap", device), torch.compile(sparse_paged_attention, fullgraph=True, backend="aot_eager"))


@pytest.mark.usefixtures("in_portions")
@pytest.mark.cuda_only
def test_a_graph_replays_with_new_lengths(gpu):
    call = make_call("slots window packed", gpu)
    sparse_paged_attention(**call)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = sparse_paged_attention(**call)
    call["past_seqlens"].copy_(torch.tensor([20, 1, 7, 2]))
    call["query"].normal_()
    check(call, lambda **_: (graph.replay(), out)[1])


def with_gaps(cache):
    return torch.stack([cache, cache], 1)[:, 0]


REFUSALS = [
    ("", {"num_heads": 3}, "num_heads"),
    ("", {"num_heads": 2048}, "num_heads"),
    ("", {"num_heads": 12}, "head size"),
    ("packed", {"num_heads": 10}, "query"),
    ("", {"value": None}, "key and value"),
    ("", {"is_causal": 2}, "is_causal"),
    ("", {"local_window_size": -2}, "local_window_size"),
    ("", {"softcap": math.nan}, "softcap"),
    ("", {"attention_mode": "local"}, "attention_mode"),
    ("", {"do_rotary": 1}, "do_rotary"),
    ("rope", {"sin_cache": None}, "sin_cache"),
    ("rope", {"rotary_offset": 4}, "rotary_offset"),
    ("rope", {"rotary_offset": 32}, "rotary_offset"),
    ("norm", {"k_norm_weight": None}, "k_norm_weight"),
    ("int8", {"v_scale": None}, "v_scale"),
    ("int8", {"k_quant_type": "NONE"}, "k_quant_type"),
    ("int8", {"k_quant_type": "PER_TENSOR"}, "k_scale"),
    ("", {"k_quant_type": "PER_TENSOR"}, "k_quant_type"),
    ("auxiliary", {"selected_kv_source": "main"}, "auxiliary_key"),
    ("auxiliary", {"auxiliary_kv_shared": 1}, "auxiliary_value"),
    ("auxiliary", {"auxiliary_lengths": None}, "auxiliary_lengths"),
    ("auxiliary", {"auxiliary_key": lambda rows: torch.nn.functional.pad(rows, (1, 0))[..., 1:]}, "auxiliary_key"),
    ("", {"selected_counts": lambda counts: counts[1:]}, "selected_counts"),
    ("sink", {"head_sink": lambda sink: sink[1:]}, "head_sink"),
    ("slots window", {"value_cache": with_gaps}, "value_cache"),
]


@pytest.mark.parametrize(("features", "changes", "message"), REFUSALS)
def test_a_refused_call_leaves_the_cache_untouched(device, features, changes, message):
    call = make_call(features, device)
    call |= {name: change(call[name]) if callable(change) else change for name, change in changes.items()}
    before = call["key_cache"].clone(), call["value_cache"].clone()
    with pytest.raises((ValueError, TypeError), match=message):
        sparse_paged_attention(**call)
    assert torch.equal(call["key_cache"], before[0]) and torch.equal(call["value_cache"], before[1])


def test_a_failed_compile_of_the_attention_leaves_the_cache_untouched(gpu, monkeypatch, no_plans):
    def kernels(signature, device, build=jit.kernels):
        if type(signature).__name__ == "Attention":
            raise RuntimeError("no compiler")
        return build(signature, device)

    monkeypatch.setattr(jit, "kernels", kernels)
    call = make_call("", gpu)
    before = call["key_cache"].clone()
    with pytest.raises(RuntimeError, match="no compiler"):
        sparse_paged_attention(**call)
    assert torch.equal(call["key_cache"], before)
