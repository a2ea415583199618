"""PyTorch operators for `torch.compile`, `make_fx`, `torch.export` and `torch.jit.trace`, none of which can see a launch.

Eager calls do not come this way. An operator writes into outputs that its caller allocated, and returns nothing. It checks its
arguments when it runs, so that a mistake raises what it would in an eager call.
"""

import dataclasses
import inspect
import string
import types
from collections.abc import Callable, Collection
from inspect import Parameter, Signature
from typing import Any, Literal, Union, get_args, get_origin

import torch
from torch import Tensor
from torch.utils._python_dispatch import _detect_infra_mode

from ..sources import Record

_LIBRARY = torch.library.Library("cute_topk", "FRAGMENT")
_SCHEMA_TYPES = {Tensor: "Tensor", int: "SymInt", float: "float", bool: "bool", str: "str"}
_MODES = torch._C._TorchDispatchModeKey


def is_tracing() -> bool:
    """Whether a tracer other than Dynamo is recording this thread. `is_compiling` would also hold while another thread compiles."""
    recording = any(_detect_infra_mode(mode) is not None for mode in (_MODES.PROXY, _MODES.FUNCTIONAL))
    return recording or torch._C._get_dispatch_mode(_MODES.FAKE) is not None or torch.jit.is_tracing()


def is_traced() -> bool:
    """Whether the caller is being traced in any way, so that its sizes and integers may be symbolic."""
    return torch.compiler.is_dynamo_compiling() or is_tracing()


def binder(signature: Signature) -> Callable[[tuple[Any, ...], dict[str, Any]], dict[str, Any]]:
    """`signature.bind` with the defaults applied, in a form that Dynamo traces quickly."""
    every = signature.parameters.values()
    positional = tuple(parameter.name for parameter in every if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD)
    rest = next((parameter.name for parameter in every if parameter.kind is Parameter.VAR_POSITIONAL), None)
    defaults = {parameter.name: parameter.default for parameter in every if parameter.default is not Parameter.empty}
    names = tuple(signature.parameters)

    def bind(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        given = {**dict(zip(positional, args, strict=False)), **({rest: args[len(positional) :]} if rest else {})}
        arguments = {**defaults, **given, **kwargs}
        surplus = (len(args) > len(positional) and not rest) or any(name in given or name not in names for name in kwargs)
        if surplus or len(arguments) != len(names):
            signature.bind(*args, **kwargs)  # raises Python's own TypeError
        return arguments

    return bind


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


def _is_record(annotation: Any) -> bool:
    return get_origin(annotation) is None and isinstance(annotation, type) and issubclass(annotation, Record)


def _schema_type(annotation: Any, alias: str = "") -> str:
    if get_origin(annotation) is list:
        return _schema_type(get_args(annotation)[0], alias).replace("SymInt", "int") + "[]"
    [kind] = [kind for kind in _alternatives(annotation) if kind is not types.NoneType]
    return _SCHEMA_TYPES[str if get_origin(kind) is Literal else kind] + alias + "?" * (types.NoneType in _alternatives(annotation))


def define_operator(name: str, parameters: Collection[Parameter], writes: Collection[str], run: Callable[..., Any]) -> Callable[..., None]:
    """Register `torch.ops.cute_topk.<name>`, which calls `run`. Returns the function through which a traced call should reach it.

    All parameters are positional. Programs call these operators directly too, so a new parameter goes last and has a default.
    """
    aliases, listed = iter(string.ascii_lowercase), []
    for parameter in parameters:
        kind = _schema_type(parameter.annotation, f"({next(aliases)}!)" if parameter.name in writes else "")
        listed.append(f"{kind} {parameter.name}" + ("" if parameter.default is Parameter.empty else f"={parameter.default!r}"))

    def implementation(*arguments: Any) -> None:
        run(*arguments)

    def staged(*arguments: Any) -> None:
        copies = {place: arguments[place].clone() for place in written if place < len(arguments) and _loses_its_offset(arguments[place])}
        operator(*[copies.get(place, argument) for place, argument in enumerate(arguments)])
        for place, copy in copies.items():
            arguments[place].copy_(copy)

    def call(*arguments: Any) -> None:
        arguments = tuple([_as_integer(argument) if place in integers else argument for place, argument in enumerate(arguments)])
        (staged_operator if torch.compiler.is_dynamo_compiling() else operator)(*arguments)

    schema = f"({', '.join(listed)}) -> ()"
    _LIBRARY.define(name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, implementation, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # nothing here has a gradient
    torch.library.register_fake(f"cute_topk::{name}", lambda *arguments: None, lib=_LIBRARY)
    # Dynamo cannot see a view's offset. So it records this second operator, which the next stage of the compiler traces into.
    _LIBRARY.define(f"_staged_{name}{schema}", tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(f"_staged_{name}", staged, "CompositeImplicitAutograd")
    operator, staged_operator = (getattr(torch.ops.cute_topk, own).default for own in (name, f"_staged_{name}"))
    written = [place for place, parameter in enumerate(parameters) if parameter.name in writes]
    integers = [place for place, entry in enumerate(listed) if entry.startswith("SymInt")]
    return call


def operator_of(name: str, writes: Collection[str]) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """`define_operator` as a decorator, for a function whose own parameters are the operator's."""
    return lambda run: define_operator(name, inspect.signature(run).parameters.values(), writes, run)


def derive_operator(name: str, signature: Signature, writes: Collection[str], run: Callable[..., Any]) -> Callable[[dict[str, Any]], None]:
    """An operator with an operation's parameters. A record's fields take its place, as `cache_keys` does for `cache.keys`."""
    records = {parameter.name: parameter.annotation for parameter in signature.parameters.values() if _is_record(parameter.annotation)}
    paths: dict[tuple[str, str | None], Any] = {}
    for parameter in signature.parameters.values():
        if parameter.name in records:
            paths |= {(parameter.name, field.name): field.type for field in dataclasses.fields(parameter.annotation)}
        else:
            paths[parameter.name, None] = Tensor if parameter.name == "out" else parameter.annotation

    def unflatten_and_run(*values: Any) -> None:
        flat = dict(zip(paths, values, strict=True))
        fields = {owner: {field: value for (own, field), value in flat.items() if own == owner and field} for owner in records}
        run(**{own: records[own](**fields[own]) if own in records else flat[own, None] for own in signature.parameters})

    flat = [Parameter("_".join(filter(None, path)), Parameter.POSITIONAL_ONLY, annotation=kind) for path, kind in paths.items()]
    operator, order = define_operator(name, flat, [path.replace(".", "_") for path in writes], unflatten_and_run), tuple(paths)
    return lambda arguments: operator(*[arguments[own] if field is None else getattr(arguments[own], field) for own, field in order])


def _as_integer(value: Any) -> Any:
    """Dynamo traces a NumPy integer as a tensor."""
    return value if value is None or isinstance(value, (int, float, torch.SymInt)) else int(value)


def _loses_its_offset(output: Any) -> bool:
    """Whether Inductor would have an operator write to the wrong part of a buffer. Such an output is written by way of a copy.

    It takes a view's symbolic offset for 0 (seen in 2.11 and 2.13). It counts the offset of a graph's input twice (seen in 2.11).
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value  # brings in SymPy, which eager callers are spared

    if output is None or output._base is None:
        return False
    return not has_static_value(output.storage_offset()) or (torch.__version__ < "2.13" and output._base.storage_offset() != 0)
