"""The plan cache that all operations share, on a recording GPU and on a real one."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import cute_topk
from cute_topk.jit import devices
from cute_topk.ops import op, plans

from .operations import NAMES, calls
from .recording import H100

each_operation = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(params=["recorded", "cuda"])
def launching(request):
    """A device on which calls are planned and launched."""
    if request.param == "cuda":
        return request.getfixturevalue("gpu")
    request.getfixturevalue("recorder")
    return torch.device("cpu")


def given_addresses(recorder):
    return {value for launch in recorder.launches for value in launch.arguments.values()}


@each_operation
def test_a_second_call_gets_the_first_ones_plan_and_its_own_addresses(recorder, name):
    first, second = calls("cpu")[name], calls("cpu")[name]
    first()
    made, recorder.launches[:] = recorder.plans_made, []
    second()
    assert recorder.plans_made == made
    assert not given_addresses(recorder) & {tensor.data_ptr() for tensor in first.tensors.values()}
    assert given_addresses(recorder) >= {tensor.data_ptr() for tensor in second.tensors.values()}


@each_operation
@pytest.mark.parametrize("inference", [False, True])
def test_a_repeated_call_passes_the_quick_test(launching, name, inference, monkeypatch):
    call = calls(launching)[name]
    with torch.inference_mode(inference):
        call()
        monkeypatch.setattr(op._Planner, "prepare", lambda *_, **__: pytest.fail("the call looked its plan up by the whole key"))
        call()


def test_each_call_without_out_gets_a_new_one(recorder):
    logits = torch.zeros(2, 100)
    outs = [cute_topk.indexer_topk(logits, None, 8) for _ in range(3)]
    assert [launch.arguments["problem.outputs.indices.address"] for launch in recorder.launches] == [out.data_ptr() for out in outs]
    assert len({out.data_ptr() for out in outs}) == 3 and {(out.shape, out.dtype) for out in outs} == {((2, 8), torch.int32)}


def test_a_tensor_that_was_given_twice_is_not_confused_with_two(recorder):
    logits, column, other = torch.zeros(2, 100), torch.zeros(2, dtype=torch.int32), torch.zeros(2, dtype=torch.int32)
    for ends in (column, other, column):
        cute_topk.indexer_topk(logits, None, 8, starts=column, ends=ends)
        addresses = recorder.addresses()
        assert (addresses["problem.bounds.starts"], addresses["problem.bounds.ends"]) == (column.data_ptr(), ends.data_ptr())
    assert recorder.plans_made == 1


@pytest.mark.parametrize("k", [8.0, True, [8], "8"], ids=repr)
def test_a_warm_plan_does_not_serve_an_equal_option_of_another_type(recorder, k):
    for good in (1, 8):
        cute_topk.indexer_topk(torch.zeros(2, 100), None, good)
    with pytest.raises(TypeError, match="k must be an integer"):
        cute_topk.indexer_topk(torch.zeros(2, 100), None, k)


def test_a_warm_plan_does_not_serve_a_misaligned_tensor(recorder):
    call = calls("cpu")["sparse_attention"]
    call()
    q = call.tensors["q"]
    with pytest.raises(ValueError, match="q must have rows aligned"):
        call(q=q.new_zeros(q.numel() + 1)[1:].view_as(q))


def test_a_warm_plan_still_refuses_out_lens_over_lens(recorder):
    logits, lens = torch.zeros(2, 100), torch.zeros(2, dtype=torch.int32)
    cute_topk.block_max(logits, lens, out_lens=lens.clone())
    with pytest.raises(ValueError, match="out_lens must not share memory"):
        cute_topk.block_max(logits, lens, out_lens=lens[:])
    assert len(recorder.launches) == 1


def test_each_thread_has_its_own_plan(recorder):
    call = calls("cpu")["indexer_topk"]
    call()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(call).result()
    assert recorder.plans_made == 2


def test_each_call_takes_the_current_stream(recorder):
    call = calls("cpu")["indexer_topk"]
    for recorder.stream in (0, 64, 0, 64):
        call()
    assert [launch.stream for launch in recorder.launches] == [0, 64, 0, 64]


def test_only_so_many_plans_are_kept(recorder, monkeypatch):
    monkeypatch.setattr(plans, "PLANS_KEPT", 4)
    for width in range(20, 30):
        cute_topk.indexer_topk(torch.zeros(1, width), None, 3)
        assert 1 <= len(plans.cache) <= 4 and recorder.launches[-1].arguments["problem.bounds.width"] == width


def test_a_green_context_has_plans_of_its_own(recorder):
    devices._real[0, 7] = devices.shrink(H100, sm_count=16, largest_cluster=4)
    logits = torch.zeros(1, 1 << 20)
    for context in (None, SimpleNamespace(id=7)) * 2:
        recorder.green_context = context
        cute_topk.indexer_topk(logits, None, 8)
    assert [launch.cluster <= 4 for launch in recorder.launches] == [False, True] * 2 and recorder.plans_made == 2


def freed(tensor):
    copy = tensor.clone()
    copy.untyped_storage().resize_(0)
    return copy


WITHOUT_MEMORY = {
    "fake": lambda tensor: FakeTensorMode().from_tensor(tensor),
    "wrapper": lambda tensor: TwoTensor(tensor, tensor.clone()),
    "wrapper with an offset": lambda tensor: TwoTensor(*(torch.stack([tensor, tensor])[1] for _ in range(2))),
    "negated view": lambda tensor: torch._neg_view(tensor),
    "freed": freed,
}


@each_operation
@pytest.mark.parametrize("kind", WITHOUT_MEMORY)
@pytest.mark.filterwarnings("ignore:Accessing the data pointer")
def test_a_tensor_without_memory_of_its_own_is_refused_by_a_warm_plan_too(launching, name, kind):
    call = calls(launching)[name]
    call()
    for argument, tensor in call.tensors.items():
        with pytest.raises(TypeError, match="memory of its own"):
            call(**{argument: WITHOUT_MEMORY[kind](tensor)})


@each_operation
def test_a_parameter_is_a_tensor(device, name):
    call, expected = calls(device)[name], calls(device)[name]
    expected()
    call(**{argument: torch.nn.Parameter(tensor, requires_grad=False) for argument, tensor in call.tensors.items()})
    assert torch.equal(call.tensors[call.written], expected.tensors[call.written])


@each_operation
def test_only_what_is_written_gets_a_new_version(launching, name):
    call = calls(launching)[name]
    for _ in range(2):
        before = {argument: tensor._version for argument, tensor in call.tensors.items()}
        call()
        assert [argument for argument, tensor in call.tensors.items() if tensor._version != before[argument]] == [call.written]
