"""`op` makes an operation out of one function, which checks a call's arguments and says what to launch.

From that function's signature come the key of the plan cache, the writing of addresses, the CPU path and the PyTorch operator.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from threading import get_ident
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.compiler import is_dynamo_compiling

from .. import jit
from ..sources import Record
from . import plans, tracing
from .plans import Plan, Work

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)
Arguments = dict[str, Any]  # a call's, by name, defaults included

_NESTED = (Record, tuple, list)


class Operation(Protocol[Parameters, Result]):
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def prepare(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Callable[[], Result]:
        """Check a call and compile its kernels. Nothing is written until the same thread calls the result. It is never traced."""


class _Form(NamedTuple):
    """Which of a call's values are tensors and which are options. It depends only on the keywords and on the values' types."""

    tensors: Callable[[Sequence[Any]], Sequence[Tensor]]
    options: Callable[[Sequence[Any]], Sequence[Any]]
    number: object  # stands for the form in a key, and is quicker to hash


def op(
    *,
    writes: tuple[str, ...],
    reference: Callable[..., Any],
    new_out: Callable[[Arguments], Tensor] | None = None,
    reads_alignment: bool = False,
    operator: Callable[[Arguments], None] | None = None,
) -> Callable[[Callable[Parameters, Work[Result]]], Operation[Parameters, Result]]:
    """Decorate a function that checks its arguments and returns their `Work`. It runs once for each combination of layouts and options.

    Args:
        writes: The arguments that the operation writes, such as "out" or "cache.key".
        reference: The same operation in PyTorch, for CPU tensors.
        new_out: Allocates `out` in a traced call that has none. It gets unchecked arguments, whose shapes may be symbolic.
        reads_alignment: Whether the function looks at addresses, which it may do modulo 16 bytes.
        operator: Records a traced call. By default that is an operator with the function's own name and parameters.
    """

    def decorate(body: Callable[..., Work[Any]]) -> Any:
        signature, planner = inspect.signature(body), _Planner(body, writes, reference, reads_alignment)
        bind, nested = tracing.binder(signature), any(map(tracing.is_nested, signature.parameters.values()))
        record = operator or tracing.derive_operator(body.__name__, signature, writes, lambda **given: planner.prepare((), given)())
        cache, device_at, dispatch_modes = plans.cache, jit.device_at, torch._C._len_torch_dispatch_stack

        def trace(args: tuple[Any, ...], kwargs: Arguments) -> Any:
            arguments = bind(args, kwargs)
            if new_out is not None and arguments["out"] is None:
                arguments["out"] = new_out(arguments)
            record(arguments)
            return arguments.get("out")

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return trace(args, kwargs)
            # Layer after layer makes the same call, and a kernel can take less time than its launch. So the plan that these options
            # last had is tried first, with as little Python as possible. A tracer either has a dispatch mode, or makes `fits` false.
            values = _leaves(args, kwargs) if nested else (*args, *kwargs.values())
            try:
                pick_tensors, pick_options, number = cache[(planner, *kwargs, *map(type, values))]
                device, fits, run = cache[number, get_ident(), pick_options(values)]
                tensors = pick_tensors(values)
                known = not dispatch_modes() and fits(*tensors) and device is device_at(device.index)
            except (KeyError, TypeError):
                known = False
            if known:
                return run(tensors)
            return trace(args, kwargs) if tracing.is_tracing() else planner.prepare(args, kwargs, make_latest=True)()

        call.__code__ = call.__code__.replace(co_name=body.__name__)  # torch.compile limits the recompiles of each code object
        public = functools.wraps(body)(call)
        vars(public).update(
            prepare=lambda *args, **kwargs: planner.prepare(args, kwargs),
            __signature__=signature.replace(return_annotation=Tensor if new_out else None),
        )
        return public

    return cast(Any, decorate)


def _leaves(args: Sequence[Any], kwargs: Arguments) -> tuple[Any, ...]:
    """A call's values, followed by the fields of the records and the entries of the pairs among them."""
    values = [*args, *kwargs.values()]
    for value in values:  # the list grows on the way
        if isinstance(value, _NESTED):
            values += vars(value).values() if isinstance(value, Record) else (len(value), *value)
    return tuple(values)


class _Planner:
    """Finds or makes the plan for a call of one operation."""

    def __init__(self, body: Callable[..., Work[Any]], writes: tuple[str, ...], reference: Callable[..., Any], reads_alignment: bool):
        self.body, self.writes, self.reference, self.reads_alignment = body, writes, reference, reads_alignment
        self.bind = tracing.binder(inspect.signature(body))

    def prepare(self, args: tuple[Any, ...], kwargs: Arguments, make_latest: bool = False) -> Callable[[], Any]:
        values = _leaves(args, kwargs)
        form = self._form(values, kwargs)
        tensors, latest = form.tensors(values), (form.number, get_ident(), form.options(values))
        device, key = jit.device_of(tensors[0]) if tensors else None, None
        if device is not None:
            key = self._key(latest, device, tensors)
        if (plan := plans.cache.get(key)) is None:
            self._check_memory(args, kwargs, tensors, device)
            work = self.body(*args, **kwargs)
            if work.calls is None:
                return partial(self.reference, *args, **kwargs)
            if device is None or not work.calls:
                return lambda: work.result
            if len(set(map(id, tensors))) < len(tensors):  # a plan tells tensors apart by identity, and the next call may pass two
                args, kwargs = _distinct(args), dict(zip(kwargs, _distinct(tuple(kwargs.values())), strict=True))
                work = self.body(*args, **kwargs)
            plan = self._plan(work, device, args, kwargs, form.tensors(_leaves(args, kwargs)))
            if key is not None:
                plans.remember(key, plan)
        if make_latest and key is not None:
            plans.remember(latest, plan)
        return partial(plan.run, tensors)

    def _form(self, values: Sequence[Any], kwargs: Arguments) -> _Form:
        """The types tell a tensor from its subclasses, and 1 from 1.0 and True."""
        key = (self, *kwargs, *map(type, values))
        if (form := plans.cache.get(key)) is None:
            tensors = [place for place, value in enumerate(values) if isinstance(value, Tensor)]
            options = [place for place, value in enumerate(values) if not (value is None or isinstance(value, (Tensor, *_NESTED)))]
            form = plans.remember(key, _Form(plans.picker(tensors), plans.picker(options), object()))
        return form

    def _key(self, latest: Hashable, device: object, tensors: Sequence[Tensor]) -> Hashable:
        """None for arguments that the checks are about to refuse. A plan keeps its device alive, so the id cannot pass to another."""
        modes = torch.is_inference_mode_enabled(), torch.is_autocast_enabled()
        try:
            hash(latest)
            return (latest, id(device), modes, *map(plans.layout, tensors), self.reads_alignment and plans.misalignments(tensors))
        except (TypeError, RuntimeError):
            return None

    def _check_memory(self, args: tuple[Any, ...], kwargs: Arguments, tensors: Sequence[Tensor], device: object) -> None:
        """A kernel reads what lies at a tensor's address. The reference can also serve a tensor that only wraps others."""
        for tensor in tensors:
            if isinstance(tensor, FakeTensor) or (device is not None and not _has_memory(tensor)):
                name = next(name for name, own in _named_tensors("", self.bind(args, kwargs)) if own is tensor)
                raise TypeError(
                    f"{name} must be a tensor that holds its values in memory of its own, got a {type(tensor).__name__} without"
                )

    def _plan(self, work: Work[Any], device: Any, args: tuple[Any, ...], kwargs: Arguments, tensors: Sequence[Tensor]) -> Plan:
        outputs = {id(tensor) for name, tensor in _named_tensors("", self.bind(args, kwargs)) if name.partition("[")[0] in self.writes}
        written = [number for number, tensor in enumerate(tensors) if id(tensor) in outputs]
        return Plan(device, plans.layout_test(tensors, self.reads_alignment), plans.runner(work, device, tensors, written))


def _has_memory(tensor: Tensor) -> bool:
    """True also of what the operation's own checks refuse with a better message."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.numel() == 0:
        return True
    try:
        return tensor.untyped_storage().data_ptr() != 0 and not tensor.is_neg()
    except RuntimeError:  # what a wrapper subclass or a tensor under vmap says
        return False


def _named_tensors(name: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    """The tensors in a value, under names such as "sources[0].cache.key"."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, dict | Record):
        for field, own in (value if isinstance(value, dict) else vars(value)).items():
            yield from _named_tensors(f"{name}.{field}".removeprefix("."), own)
    elif isinstance(value, tuple | list):
        for number, own in enumerate(value):
            yield from _named_tensors(f"{name}[{number}]", own)


def _distinct(value: Any) -> Any:
    """The same value with a new object for each of its tensors."""
    if isinstance(value, Record):
        return dataclasses.replace(value, **{field.name: _distinct(getattr(value, field.name)) for field in dataclasses.fields(value)})
    if isinstance(value, tuple | list):
        return tuple(map(_distinct, value))
    return value.detach() if isinstance(value, Tensor) else value
