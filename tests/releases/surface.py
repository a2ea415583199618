"""Lists what programs can depend on. At a release, save it: `python -m tests.releases.surface > tests/releases/VERSION.txt`.

A line is one fact, so a later version is compatible if it still has every line.
"""

import argparse
import importlib
import inspect
import pkgutil
from unittest import mock

import torch

import cute_topk
import cute_topk.__main__
import cute_topk.compat
from cute_topk.integrations.transformers import accelerate

BY_POSITION = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


def public_objects():
    adapters = [module.name for module in pkgutil.iter_modules(cute_topk.compat.__path__, "cute_topk.compat.")]
    for name in ["cute_topk", "cute_topk.signatures", "cute_topk.reference", "cute_topk.distributed", *adapters]:
        if "._" not in name:
            module = importlib.import_module(name)
            yield from ((f"{name}.{own}", getattr(module, own)) for own in module.__all__)
    yield "cute_topk.integrations.transformers.accelerate", accelerate
    yield "cute_topk.jit.pretend", importlib.import_module("cute_topk.jit").pretend


def ways_to_call(name, function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in BY_POSITION:
            yield f"{name} takes {parameter.name} at place {place}"
        elif parameter.kind is parameter.VAR_POSITIONAL:
            yield f"{name} takes any number from place {place}"
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            yield f"{name} takes {parameter.name} by keyword"
        if parameter.default is not parameter.empty:
            yield f"{name} defaults {parameter.name} to {parameter.default!r}"


def required(function):
    parameters = inspect.signature(function).parameters.values()
    return [own.name for own in parameters if own.default is own.empty and own.kind not in (own.VAR_POSITIONAL, own.VAR_KEYWORD)]


def operators():
    for name in sorted(torch._C._dispatch_get_all_op_names()):
        if name.startswith("cute_topk::") and "::_" not in name:
            for place, argument in enumerate(getattr(torch.ops.cute_topk, name.partition("::")[2]).default._schema.arguments):
                yield f"{name} takes {argument.name} at place {place}: {argument.type}{' written' * argument.is_write}"


def flags(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for own in action.choices.values() for line in flags(own))
        else:
            yield from (f"{parser.prog} takes {flag}" for flag in action.option_strings or [action.dest])


def command_line():
    with mock.patch.object(argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit) as parse:
        try:
            cute_topk.__main__.main([])
        except SystemExit:
            return parse.call_args.args[0]


def surface():
    lines = []
    for name, value in public_objects():
        lines += [f"{name} exists", *(ways_to_call(name, value) if callable(value) else [])]
    return [*lines, *operators(), *flags(command_line())]


if __name__ == "__main__":
    print(*surface(), sep="\n")
