"""Every operation under each of PyTorch's tracers."""

import itertools
import threading

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import cute_topk

from .operations import NAMES, calls

each_operation = pytest.mark.parametrize("name", NAMES)
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


TRACERS = {
    "make_fx": lambda function, tensors: make_fx(function)(*tensors),
    "make_fx with fake tensors": lambda function, tensors: make_fx(function, tracing_mode="fake")(*tensors),
    "make_fx before dispatch": lambda function, tensors: make_fx(function, pre_dispatch=True)(*tensors),
    "jit.trace": lambda function, tensors: torch.jit.trace(function, tensors, check_trace=False),
    "export": lambda function, tensors: torch.export.export(Module(function), tensors, strict=False).module(),
}
each_trace = pytest.mark.parametrize(
    ("name", "tracer"), [pair for pair in itertools.product(NAMES, TRACERS) if pair != ("sparse_attention", "jit.trace")]
)


def result_of(call):
    place = list(call.tensors).index(call.written)

    def run(*tensors):
        call.run(*tensors)
        return tensors[place] + 0

    return run


@each_trace
def test_a_trace_holds_the_call_though_its_plan_is_warm(device, name, tracer):
    call, other, expected = calls(device)[name], calls(device, seed=1)[name], calls(device, seed=1)[name]
    call()
    traced = TRACERS[tracer](result_of(call), tuple(call.tensors.values()))
    assert torch.equal(traced(*other.tensors.values()), result_of(expected)(*expected.tensors.values()))


@each_trace
def test_a_warm_plan_does_not_hide_a_call_from_a_tracer(recorder, name, tracer):
    call = calls("cpu")[name]
    for _ in range(2):
        call()
        traced = TRACERS[tracer](result_of(call), tuple(call.tensors.values()))
        assert name in str(traced.graph)


def test_jit_trace_refuses_attention(device):
    call = calls(device)["sparse_attention"]
    call()
    with pytest.raises(RuntimeError, match="cannot record sparse_attention"):
        torch.jit.trace(call.run, tuple(call.tensors.values()))


def test_fake_tensors_get_a_fake_result(device):
    logits = torch.zeros(2, 100, device=device)
    with FakeTensorMode() as mode:
        out = cute_topk.indexer_topk(mode.from_tensor(logits), None, 8)
    assert (out.shape, out.dtype, out.device) == ((2, 8), torch.int32, logits.device)


@each_operation
def test_a_call_while_another_thread_compiles_and_from_a_backend_that_runs_its_graph(device, name):
    call, beside, expected = (calls(device)[name] for _ in range(3))
    expected()

    def backend(graph, examples):
        thread = threading.Thread(target=beside)
        thread.start()
        thread.join()
        graph(*examples)
        return graph

    torch.compile(call.run, backend=backend, fullgraph=True)(*call.tensors.values())
    assert all(torch.equal(own.tensors[call.written], expected.tensors[call.written]) for own in (call, beside))


@each_operation
@pytest.mark.parametrize("how", ["indexed", "indexed, with dynamic shapes", "passed in"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_each_layer_of_a_pool_is_written_in_its_own_place(device, name, how, mode):
    call, expected = calls(device)[name], calls(device)[name]
    expected()
    result = expected.tensors[call.written]
    pool = result.new_zeros(4, *result.shape)
    inputs = [tensor for argument, tensor in call.tensors.items() if argument != call.written]
    if how == "passed in":
        compiled = torch.compile(lambda layer: call.run(*inputs, layer.view(result.shape)), fullgraph=True)
    else:
        compiled = torch.compile(lambda pool, i: call.run(*inputs, pool[i]), fullgraph=True, dynamic=how != "indexed" or None)
    for i in (1, 2, 3):
        with mode():
            compiled(*((pool[i].flatten(),) if how == "passed in" else (pool, i)))
        assert [torch.equal(layer, result) for layer in pool] == [0 < j <= i for j in range(4)] and not pool[0].any()


def test_a_layer_that_is_passed_in_whole_is_not_copied(device):
    call, graphs = calls(device)["append_kv"], []
    key, slots, cache = call.tensors.values()
    backend = aot_autograd(fw_compiler=lambda graph, _: graphs.append(graph.code) or make_boxed_func(graph))
    torch.compile(call.run, backend=backend, fullgraph=True)(key, slots, torch.stack([cache, cache])[1])
    assert "append_kv" in graphs[0] and "clone" not in graphs[0]
