"""A *plan* is a call's launches with everything filled in but the addresses. One cache holds the plans of all operations.

Checking a call takes several times as long as launching it. So a call is checked once for each combination of layouts and options,
and later calls only write their addresses into the plan. Each thread therefore has its own plans.
"""

import dataclasses
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from .. import jit
from ..kernels.contract import Device, KernelConfig, TiledTensor, flatten, parameters

Result = TypeVar("Result")
Value = TypeVar("Value")

PLANS_KEPT = 4096  # an engine graphs some hundreds of shapes; a plan takes a few KiB
VECTOR_BYTES = 16  # no check or kernel asks for more alignment than this
_NEVER_READ = 1 << 12  # the address of an empty tensor: its own, 0, would tell a kernel that the argument is absent

cache: dict[Hashable, Any] = {}


@dataclasses.dataclass(frozen=True)
class Offset:
    """Stands in a kernel's arguments for an address so many bytes into a tensor."""

    tensor: Tensor
    bytes: int


class KernelCall(NamedTuple):
    """One launch. Its `arguments` hold a tensor, an `Offset` or None wherever the kernel wants an address."""

    signature: jit.Signature
    config: KernelConfig
    grid: tuple[int, int]
    arguments: tuple[Any, ...]
    cluster: int = 1
    wrap: Callable[[jit.Kernel, jit.Launch], jit.Launch] | None = None  # adds what must be done at each launch


@dataclasses.dataclass(frozen=True)
class Work(Generic[Result]):
    """What a checked call comes to. A tensor in it that the caller did not give is allocated anew for each call."""

    result: Result
    calls: Sequence[KernelCall] | None  # None: the tensors are on the CPU, and take the reference


class Plan(NamedTuple):
    device: Device
    fits: Callable[..., bool]  # whether some tensors have the layouts that it was made for; a quick test, which may wrongly say no
    run: Callable[[Sequence[Tensor]], Any]


def remember(key: Hashable, value: Value) -> Value:
    """A full cache starts afresh: that needs no lock, and no bookkeeping on a hit."""
    if len(cache) >= PLANS_KEPT:
        cache.clear()
    cache[key] = value
    return value


def layout(tensor: Tensor) -> Hashable:
    """All that the checks can see of a tensor, but for its alignment. Does not keep it alive."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg()


def misalignments(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([tensor.data_ptr() % VECTOR_BYTES for tensor in tensors])


def layout_test(tensors: Sequence[Tensor], with_alignment: bool = False) -> Callable[..., bool]:
    """A function of as many tensors, true only if their `layout`s are these. It keeps none alive.

    It is the guard that torch.compile has in C++, and takes a quarter of the time. That is not public, so it may be missing: the
    function is then never true. Nor is it for a tensor that is given twice, or under another inference, autocast or `jit.trace` mode.
    """
    sizes: Any = [list(tensor.shape) for tensor in tensors]
    strides: Any = [list(tensor.stride()) for tensor in tensors]
    try:
        guard = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (AttributeError, TypeError):
        return lambda *_: False
    if not with_alignment:
        return guard
    expected = misalignments(tensors)
    return lambda *others: guard(*others) and misalignments(others) == expected


def runner(work: Work[Any], device: Device, tensors: Sequence[Tensor], written: Sequence[int]) -> Callable[[Sequence[Tensor]], Any]:
    """Load the kernels, and return a function that runs the work on other tensors of the same layouts.

    `tensors` are the distinct ones that the caller gave, and `written` numbers the outputs among them.
    """
    assert work.calls is not None
    every, numbers = list(tensors), {id(tensor): number for number, tensor in enumerate(tensors)}

    def number_of(tensor: Tensor) -> int:
        if numbers.setdefault(id(tensor), len(every)) == len(every):
            every.append(tensor)
        return numbers[id(tensor)]

    result = None if work.result is None else number_of(work.result)
    launches = [_launch(call, device, number_of) for call in work.calls]
    temporaries = [(tuple(tensor.shape), tensor.dtype) for tensor in every[len(tensors) :]]
    increment_version, outputs = torch._C._increment_version, picker(written)

    def run(tensors: Sequence[Tensor]) -> Any:
        for shape, dtype in temporaries:
            tensors = (*tensors, tensors[0].new_empty(shape, dtype=dtype))
        for words, addresses, _ in launches:  # all first, so that a refused call has written nothing
            for word, number, offset in addresses:
                words[word] = (tensors[number].data_ptr() or _refuse_freed()) + offset
        for _, _, start in launches:
            start()
        if written:
            increment_version(outputs(tensors))  # so that autograd notices if it had saved one
        return None if result is None else tensors[result]

    return run


def picker(places: Sequence[int]) -> Callable[[Any], Any]:
    """A function from a sequence to its entries at these places, however few they are."""
    return operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _launch(
    call: KernelCall, device: Device, number_of: Callable[[Tensor], int]
) -> tuple[memoryview, list[tuple[int, int, int]], Callable[[], None]]:
    """A launch's words; for each address in them the word, the tensor's number and the offset; and what starts the launch."""
    kernel, scalars, addresses = jit.kernels(call.signature, device)[call.config], [], []
    for path, value in zip(parameters(call.config.arguments), flatten(call.arguments), strict=True):
        address = value.address if isinstance(value, TiledTensor) else value
        tensor, offset = (address.tensor, address.bytes) if isinstance(address, Offset) else (address, 0)
        if isinstance(tensor, Tensor):
            if tensor.numel():
                addresses.append((kernel.word_of[path], number_of(tensor), offset))
            address = _NEVER_READ
        scalars.append(dataclasses.replace(value, address=address) if isinstance(value, TiledTensor) else address or 0)
    launch = kernel.plan(call.grid, call.cluster, scalars)
    words, start = call.wrap(kernel, launch) if call.wrap else launch
    return words, addresses, start


def _refuse_freed() -> NoReturn:
    raise TypeError("every tensor must have memory of its own, got one whose storage has been freed")
