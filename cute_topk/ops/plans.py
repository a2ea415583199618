"""A *plan* is a call's launches with everything filled in but the addresses. One cache holds the plans of all operations.

Checking a call takes several times as long as launching it. So a call is checked once for each combination of layouts and options,
and later calls only write their addresses into the plan. Each thread and stream therefore has its own plans.
"""

import dataclasses
import functools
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
    match: Callable[[tuple[Any, ...], dict[str, Any]], tuple[Tensor, ...] | None]  # the tensors of a call that it surely serves
    run: Callable[..., Any]  # takes a call's tensors


def unrolled(parameters: str, lines: Sequence[str], names: dict[str, Any]) -> Callable[..., Any]:
    """A function made from source text, as `dataclasses` makes `__init__`. Its lines may use the `names`.

    A kernel can take less time than its launch. Loops over a call's arguments would add 2 µs to the 3 that a top-k spends in Python.
    """
    body = "".join(f"\n        {line}" for line in lines)
    return _compiled(f"def enclosing({', '.join(names)}):\n    def unrolled({parameters}):{body}\n    return unrolled")(*names.values())


@functools.lru_cache(PLANS_KEPT)
def _compiled(source: str) -> Callable[..., Any]:
    namespace: dict[str, Any] = {}
    exec(source, namespace)
    return namespace["enclosing"]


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


def runner(work: Work[Any], device: Device, tensors: Sequence[Tensor], written: Sequence[int]) -> Callable[..., Any]:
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
    names: dict[str, Any] = {"refuse_freed": _refuse_freed, "increment_version": torch._C._increment_version}
    lines = []
    for number, temporary in enumerate(every[len(tensors) :], len(tensors)):
        names |= {f"shape{number}": tuple(temporary.shape), f"dtype{number}": temporary.dtype}
        lines.append(f"tensor{number} = tensor0.new_empty(shape{number}, dtype=dtype{number})")
    for i, (words, addresses, start) in enumerate(launches):
        names |= {f"words{i}": words, f"start{i}": start}
        for word, number, offset in addresses:
            lines.append(f"words{i}[{word}] = (tensor{number}.data_ptr() or refuse_freed())" + f" + {offset}" * bool(offset))
    lines += [f"start{i}()" for i in range(len(launches))]  # only now, so that a refused call has written nothing
    if written:  # so that autograd notices if it had saved one of them
        lines.append(f"increment_version(({', '.join(f'tensor{number}' for number in written)},))")
    lines.append("return None" if result is None else f"return tensor{result}")
    return unrolled(", ".join(f"tensor{number}" for number in range(len(tensors))), lines, names)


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
