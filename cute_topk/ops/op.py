"""`op` makes an operation out of one function, which checks a call's arguments and says what to launch.

From that function's signature come the key of the plan cache, the writing of addresses, the CPU path and the PyTorch operator.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from threading import get_ident
from typing import Any, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.compiler import is_dynamo_compiling

from .. import jit
from ..kernels.contract import Device
from ..sources import Record
from . import plans, tracing
from .plans import Plan, Work

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result", covariant=True)
Arguments = dict[str, Any]  # a call's, by name, defaults included

LATEST_PLANS = 4  # a model has a few kinds of layer; each plan that is tried in vain costs up to 0.5 µs
_SEQUENCES = (tuple, list)
_NOT_OPTIONS = (Tensor, Record, *_SEQUENCES)


class Operation(Protocol[Parameters, Result]):
    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result: ...

    def prepare(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Callable[[], Result]:
        """Check a call and compile its kernels. Nothing is written until the result is called, by the same thread on the same stream."""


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
        record = operator or tracing.derive_operator(body.__name__, signature, writes, lambda **given: planner.prepare((), given)())
        bind, cache, dispatch_modes = planner.bind, plans.cache, torch._C._len_torch_dispatch_stack

        def trace(args: tuple[Any, ...], kwargs: Arguments) -> Any:
            arguments = bind(args, kwargs)
            if new_out is not None and arguments["out"] is None:
                arguments["out"] = new_out(arguments)
            record(arguments)
            return arguments.get("out")

        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return trace(args, kwargs)
            # Layer after layer makes the same few calls, so the thread's latest plans are tried first. A tracer either has a
            # dispatch mode, or makes every match fail.
            if not dispatch_modes():
                for match, run in cache.get((planner, get_ident()), ()):
                    if tensors := match(args, kwargs):
                        return run(*tensors)
            return trace(args, kwargs) if tracing.is_tracing() else planner.prepare(args, kwargs, make_latest=True)()

        call.__code__ = call.__code__.replace(co_name=body.__name__)  # torch.compile limits the recompiles of each code object
        public = functools.wraps(body)(call)
        vars(public).update(
            prepare=lambda *args, **kwargs: planner.prepare(args, kwargs),
            __signature__=signature.replace(return_annotation=Tensor if "out" in signature.parameters else None),
        )
        return public

    return cast(Any, decorate)


class _Planner:
    """Finds or makes the plan for a call of one operation."""

    def __init__(self, body: Callable[..., Work[Any]], writes: tuple[str, ...], reference: Callable[..., Any], reads_alignment: bool):
        self.body, self.writes, self.reference, self.reads_alignment = body, writes, reference, reads_alignment
        self.bind = tracing.binder(inspect.signature(body))

    def prepare(self, args: tuple[Any, ...], kwargs: Arguments, make_latest: bool = False) -> Callable[[], Any]:
        values = _values(args, kwargs)
        tensors = _tensors(values)
        device = jit.device_of(tensors[0]) if tensors else None
        key = None if device is None else self._key(values, tensors, device)
        if (plan := plans.cache.get(key)) is None:
            self._check_memory(args, kwargs, tensors, on_gpu=device is not None)
            work = self.body(*args, **kwargs)
            if work.calls is None:
                return partial(self.reference, *args, **kwargs)
            if device is None or not work.calls:
                return lambda: work.result
            if len(set(map(id, tensors))) < len(tensors):  # a plan tells tensors apart by identity, and the next call may pass two
                args, kwargs = _distinct(args), _distinct(kwargs)
                work = self.body(*args, **kwargs)
            plan = self._plan(work, device, args, kwargs)
            if key is not None:
                plans.remember(key, plan)
        if make_latest and key is not None:
            others = [other for other in plans.cache.get((self, get_ident()), ()) if other is not plan]
            plans.remember((self, get_ident()), [plan, *others[: LATEST_PLANS - 1]])
        return partial(plan.run, *tensors)

    def _key(self, values: dict[str, Any], tensors: Sequence[Tensor], device: Device) -> Hashable:
        """None for arguments that the checks are about to refuse. The types tell a tensor from its subclasses, and 1 from 1.0 and True."""
        options = [value for value in values.values() if not isinstance(value, _NOT_OPTIONS)]
        # A plan keeps its device alive, so the id cannot pass to another. Its `match` holds only in the modes that it was made in.
        state = get_ident(), id(device), jit.launch_site(device), torch.is_inference_mode_enabled(), torch.is_autocast_enabled()
        try:
            key = (self, state, *values, *map(type, values.values()), *options, *map(plans.layout, tensors))
            hash(key)
            return key, self.reads_alignment and plans.misalignments(tensors)
        except (TypeError, RuntimeError):
            return None

    def _check_memory(self, args: tuple[Any, ...], kwargs: Arguments, tensors: Sequence[Tensor], on_gpu: bool) -> None:
        """A kernel reads what lies at a tensor's address. The reference can also serve a tensor that only wraps others."""
        for tensor in tensors:
            if isinstance(tensor, FakeTensor) or (on_gpu and not _has_memory(tensor)):
                name = next(name for name, own in _walk(self.bind(args, kwargs), {}).items() if own is tensor)
                raise TypeError(f"{name} must be a tensor with its values in memory of its own, got a {type(tensor).__name__} without")

    def _plan(self, work: Work[Any], device: Device, args: tuple[Any, ...], kwargs: Arguments) -> Plan:
        values, named = _values(args, kwargs), _walk(self.bind(args, kwargs), {})
        tensors, outputs = _tensors(values), [value for name, value in named.items() if name.partition("[")[0] in self.writes]
        written = [number for number, tensor in enumerate(tensors) if any(tensor is output for output in outputs)]
        fits = plans.layout_test(tensors, self.reads_alignment)
        return Plan(_matcher(args, kwargs, fits, device), plans.runner(work, device, tensors, written))


def _walk(values: dict[str, Any], found: dict[str, Any]) -> dict[str, Any]:
    """Add some values to `found`, and all that their records and pairs hold, each under a path such as "sources[0].cache.key"."""
    for path, value in values.items():
        found[path] = value
        if isinstance(value, Record):
            _walk({f"{path}.{field}": getattr(value, field) for field in value.__dataclass_fields__}, found)
        elif isinstance(value, _SEQUENCES):
            _walk({f"{path}[{number}]": entry for number, entry in enumerate(value)}, found)
    return found


def _values(args: tuple[Any, ...], kwargs: Arguments) -> dict[str, Any]:
    """All that a call was given, under the expressions that reach it from `args` and `kwargs`."""
    return _walk({"args": args} | {f"kwargs[{name!r}]": value for name, value in kwargs.items()}, {})


def _tensors(values: dict[str, Any]) -> list[Tensor]:
    return [value for value in values.values() if isinstance(value, Tensor)]


def _matcher(args: tuple[Any, ...], kwargs: Arguments, fits: Callable[..., bool], device: Device) -> Callable[..., Any]:
    """A plan's `match`: it makes the comparisons of `_Planner._key`, with `fits` for the tensors' types and layouts."""
    tests, tensors = [f"len(kwargs) == {len(kwargs)}", *(f"{name!r} in kwargs" for name in kwargs)], []
    names: dict[str, Any] = {"fits": fits, "same_site": jit.site_test(device)}
    for number, (path, value) in enumerate(_values(args, kwargs).items()):
        if isinstance(value, Tensor):
            tensors.append(path)
        elif value is None:
            tests.append(f"{path} is None")
        else:
            names[f"type{number}"] = type(value)
            tests.append(f"type({path}) is type{number}")
            if not isinstance(value, Record):
                names[f"value{number}"] = len(value) if isinstance(value, _SEQUENCES) else value
                tests.append(f"len({path}) == value{number}" if isinstance(value, _SEQUENCES) else f"{path} == value{number}")
    tests += [f"fits(*(tensors := ({', '.join(tensors)},)))", "same_site()"]
    return plans.unrolled("args, kwargs", [f"return tensors if {' and '.join(tests)} else None"], names)


def _has_memory(tensor: Tensor) -> bool:
    """True also of what the operation's own checks refuse with a better message."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.numel() == 0:
        return True
    try:
        return tensor.untyped_storage().data_ptr() != 0 and not tensor.is_neg()
    except RuntimeError:  # what a wrapper subclass or a tensor under vmap says
        return False


def _distinct(value: Any) -> Any:
    """The same value with a new object for each of its tensors."""
    if isinstance(value, Record):
        return dataclasses.replace(value, **{field.name: _distinct(getattr(value, field.name)) for field in dataclasses.fields(value)})
    if isinstance(value, dict):
        return {name: _distinct(own) for name, own in value.items()}
    if isinstance(value, _SEQUENCES):
        return type(value)(map(_distinct, value))
    return value.detach() if isinstance(value, Tensor) else value
