"""Plans for operations that are one launch over many optional tensors.

A planner takes `(device, tensors, options)`, checks them, and returns a `KernelCall` whose record holds tensors where the kernel
wants addresses. That is done once for each combination of layouts and options. With no kernel to launch, on the CPU or for an
empty call, the planner returns a function to run instead.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple

from torch import Tensor

from .. import jit
from ..kernels.contract import Device, HeadTensor, KernelConfig, PerRow, flatten
from .plans import NO_PLAN, is_wide, pitch, remember, without_tensors

VECTOR_BYTES = 16  # no check or kernel asks for more alignment than this


class KernelCall(NamedTuple):
    signature: jit.Signature
    config: KernelConfig
    grid_x: int
    grid_y: int
    cluster: int
    arguments: tuple[Any, ...]


class _Plan(NamedTuple):
    device: Device
    launch: jit.Launch
    addresses: list[tuple[int, int]]  # (which word of the launch, which tensor)


Planner = Callable[[Device | None, Sequence[Any], Sequence[Any]], KernelCall | Callable[[], Any]]

_plans: dict[Hashable, _Plan] = {}


def nothing() -> None:
    """The work of an empty call."""


def integers(tensor: Tensor | None) -> PerRow:
    """A `PerRow` for a planner's record."""
    return PerRow(tensor, pitch(tensor) + is_wide(tensor))


def pitches(tensor: Tensor) -> list[int]:
    """The strides in bytes of all dimensions but the last. That of a dimension of size 1 is arbitrary, and counts as 0."""
    return [pitch(tensor, dimension) if size > 1 else 0 for dimension, size in enumerate(tensor.shape[:-1])]


def heads_of(tensor: Tensor | None) -> HeadTensor:
    """Of `[tokens, heads]` at any strides, or of `[tokens, heads, channels]`."""
    if tensor is None:
        return HeadTensor(0, 0, 0)
    return HeadTensor(tensor, *(pitches(tensor) if tensor.ndim == 3 else (pitch(tensor, 0), pitch(tensor, 1))))


def is_aligned(tensor: Tensor, size: int = VECTOR_BYTES) -> bool:
    """Whether every row begins at a multiple of `size` bytes."""
    return tensor.numel() == 0 or all(offset % size == 0 for offset in (tensor.data_ptr(), *pitches(tensor)))


def _make_plan(device: Device, call: KernelCall, tensors: Sequence[Tensor | None]) -> _Plan:
    values = flatten(call.arguments)
    numbers = {id(tensor): number for number, tensor in enumerate(tensors) if tensor is not None and tensor.numel()}
    # An empty tensor is never read, but its address of 0 would say that it is absent. So it borrows another's.
    borrowed = min(numbers.values())
    places = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
    launch = jit.kernels(call.signature, device)[call.config].plan((call.grid_x, call.grid_y), call.cluster, without_tensors(values))
    words = jit.words_of(call.config.arguments, places)
    return _Plan(device, launch, [(word, numbers.get(id(values[place]), borrowed)) for word, place in zip(words, places, strict=True)])


def _run(plan: _Plan, tensors: Sequence[Any]) -> None:
    words, start = plan.launch
    for word, number in plan.addresses:
        words[word] = tensors[number].data_ptr()
    start()


def prepare(planner: Planner, tensors: Sequence[Any], options: tuple[Any, ...]) -> Callable[[], Any]:
    """Check a call and compile its kernels. Nothing is written until the same thread calls the result."""
    key: Hashable = None
    try:
        layouts = [t is None or (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % VECTOR_BYTES) for t in tensors]
        key = (planner, get_ident(), *options, *map(type, options), *layouts)  # the types, because 1.0 and True equal 1
        plan = _plans[key]
        known = plan.device is jit.device_of(tensors[0])
    except NO_PLAN:
        known = False
    if not known:
        device = jit.device_of(tensors[0]) if isinstance(tensors[0], Tensor) else None
        # A plan tells tensors apart by identity, and the next call may not pass one tensor twice where this one does.
        distinct = [tensor.detach() if isinstance(tensor, Tensor) else tensor for tensor in tensors]
        call = planner(device, distinct, options)
        if not isinstance(call, KernelCall):
            return call
        assert device is not None
        plan = remember(_plans, key, _make_plan(device, call, distinct))
    return partial(_run, plan, tensors)
