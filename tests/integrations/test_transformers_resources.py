"""An accelerated model takes linear memory, reads nothing on the host, compiles as one graph, and needs no kernel but those it warmed."""

import contextlib
import sys

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cute_topk import jit
from cute_topk.integrations.transformers import step

from .tiny_transformers import MODELS, TOLERANCE, accelerated, errors, positions, prompts, run, stock, transformers

CHUNK, SHORT, LONG = 20, 40, 280  # tokens; no size that follows from LONG is also one of a model's own


class Allocations(TorchDispatchMode):
    """Records the shape of every tensor that an operator returns, unless it is a view."""

    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if not function.is_view:
            self.shapes |= {tensor.shape for tensor in tree_leaves(result) if isinstance(tensor, torch.Tensor)}
        return result


def quadratic_shapes(model, **options):
    """The shapes in a long prompt's `generate` that have two sizes which a short prompt's lacks, or that grow faster than the prompt."""
    recorded = []
    for length in (SHORT, LONG):
        tokens, mask = prompts(length, "none")
        mask[:, 2] = 0  # with a pad, no mask can be skipped
        with Allocations() as allocations:
            model.generate(tokens.to(model.device), attention_mask=mask.to(model.device), max_new_tokens=1, **options)
        recorded.append(allocations.shapes)
    short, long = recorded
    known, largest = {size for shape in short for size in shape}, max(shape.numel() for shape in short)
    return [shape for shape in long if sum(size not in known for size in shape) > 1 or shape.numel() > largest * LONG / SHORT * 1.5]


@pytest.mark.parametrize(
    ("model_type", "cache"), [(name, "dynamic") for name in MODELS] + [(name, "static") for name in ("deepseek_v4", "minimax_m3_vl")]
)
def test_no_tensor_has_tokens_x_tokens(model_type, cache, device, monkeypatch):
    monkeypatch.setattr(step, "CHUNK_TOKENS", CHUNK)
    assert quadratic_shapes(accelerated(stock(model_type), device), cache_implementation=cache, disable_compile=True) == []


def test_the_stock_model_has_such_tensors():
    assert (1, 1, LONG, LONG) in quadratic_shapes(stock("deepseek_v4"))


class HostReads(TorchFunctionMode):
    """Records where a tensor's value is brought to the host, or decides a shape. The CPU's reference operations may do so."""

    NAMES = ("item", "tolist", "numpy", "cpu", "nonzero", "masked_select", "equal", "__bool__", "__int__", "__float__", "__index__")

    def __init__(self):
        super().__init__()
        self.places = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, caller = getattr(function, "__name__", ""), sys._getframe(1).f_globals.get("__name__", "")
        by_mask = name.endswith("etitem__") and any(getattr(index, "dtype", None) == torch.bool for index in tree_leaves(args[1]))
        if (name in self.NAMES or by_mask) and not caller.startswith("cute_topk.reference"):
            self.places.append((caller, name))
        return function(*args, **(kwargs or {}))


def prefilled(model, cache, length=24):
    """The inputs of each of a few decode steps, after the prompt has filled the cache."""
    tokens, mask = prompts(length + 3)
    mask[:, length:] = 1
    run(model, tokens, mask, 0, length, cache=cache)
    tokens, mask, position_ids = (tensor.to(model.device) for tensor in (tokens, mask, positions(mask)))
    return [
        {"input_ids": tokens[:, [at]], "attention_mask": mask[:, : at + 1], "position_ids": position_ids[:, [at]]}
        for at in range(length, length + 3)
    ]


@pytest.mark.parametrize("model_type", MODELS)
def test_a_step_reads_no_value_on_the_host(model_type, device):
    model = accelerated(stock(model_type), device)
    inputs = prefilled(model, cache := transformers.DynamicCache(config=model.config))[0]
    with torch.no_grad(), HostReads() as reads:
        int(model(**inputs, cache=cache).logits.argmax())
    assert reads.places == [(__name__, "__int__")]


@contextlib.contextmanager
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def static_steps(model, call):
    """The logits of some steps whose masks are made beforehand, as `generate` makes them for a static cache."""
    cache, logits = transformers.StaticCache(config=model.config, max_cache_len=32), []
    for inputs in prefilled(model, cache):
        inputs = model.prepare_inputs_for_generation(**inputs, cache=cache)
        with torch.no_grad():
            logits.append(call(**inputs).logits.float().cpu())
    return torch.cat(logits, 1)


@pytest.mark.parametrize("model_type", ["deepseek_v32", "deepseek_v4", "qwen4_exp", "minimax_m3_vl", "dots3_note"])
def test_a_static_step_compiles_as_one_graph(model_type, device):
    model, graphs = accelerated(stock(model_type), device), []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    with fresh_compiler():
        logits = static_steps(model, torch.compile(model.__call__, fullgraph=True, backend=backend))
    assert errors(logits, static_steps(model, model)).median() < TOLERANCE[torch.float16]
    assert any("sparse_attention" in str(node.target) for node in graphs[0].graph.nodes)
    assert len(graphs) == (
        2 if model_type in ("deepseek_v4", "dots3_note") else 1
    )  # a static sliding cache keeps its length in a Python integer


@pytest.mark.cuda_only
def test_generate_replays_a_static_step_from_a_cuda_graph(gpu):
    model, (tokens, mask) = accelerated(stock("deepseek_v32"), gpu), prompts(24)
    options = {"max_new_tokens": 6, "cache_implementation": "static", "output_logits": True, "return_dict_in_generate": True}
    with fresh_compiler():
        config = transformers.CompileConfig(fullgraph=True)
        result = model.generate(tokens.to(gpu), attention_mask=mask.to(gpu), compile_config=config, **options)
        logits = torch.stack(result.logits, 1).float().cpu()
    assert hasattr(model, "_compiled_call")
    expected = run(model, result.sequences[:, :-1].cpu(), torch.nn.functional.pad(mask, (0, 5), value=1))[:, -6:]
    assert errors(logits, expected).median() < TOLERANCE[torch.float16]


@pytest.mark.parametrize("model_type", MODELS)
def test_the_signatures_that_are_warmed_are_those_of_the_calls(model_type, recorder, monkeypatch):
    model, called, kernels = accelerated(stock(model_type), "cpu"), set(), jit.kernels
    monkeypatch.setattr(jit, "kernels", lambda signature, device: called.add(signature) or kernels(signature, device))
    inputs = prefilled(model, cache := transformers.DynamicCache(config=model.config))[0]
    with torch.no_grad():
        model(**inputs, cache=cache)
    replacements = [vars(module)["forward"].__self__ for module in model.modules() if "forward" in vars(module)]
    assert called == {signature for replacement in replacements for signature in replacement.signatures(torch.float16)}
