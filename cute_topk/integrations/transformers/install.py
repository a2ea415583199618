"""`accelerate`: find a model's sparse-attention layers, check them all, and only then replace their `forward`."""

import re
import warnings
from typing import Any, TypeVar

from torch import nn

from ...ops.warmup import warmup
from .entry import Entry
from .families import FAMILIES, Family
from .replacement import Replacement, check_dtype

Model = TypeVar("Model", bound=nn.Module)

OLDEST_VERSION = (5, 26)  # earlier ones give these layers other masks, and cache other things
NEWEST_TESTED_VERSION = (5, 27)


def accelerate(model: Model) -> Model:
    """Run the scoring, selection and attention of a model's sparse-attention layers here, in memory linear in the context.

    The model is changed in place and returned. Its weights, `state_dict`, configuration and cache layout stay as they are, and so do
    other instances of its class. A second call changes nothing. The kernels of a model that is on a GPU are compiled or loaded now.

    Raises:
        ImportError: The installed transformers is too old.
        TypeError: The model is not in float16 or bfloat16.
        ValueError: The model has no layer that is served, or has one whose sizes or weights cannot be.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a transformers model, got {type(model).__name__}")
    _check_version()
    decoders: list[tuple[Any, Family]] = [(module, family) for module in model.modules() if (family := _family_of(module))]
    replacements = [replacement for decoder, family in decoders for replacement in _replacements(decoder, family)]
    if not any(replacement.selects for replacement in replacements):
        model_type = getattr(getattr(model, "config", None), "model_type", None)
        raise ValueError(
            f"model must have a sparse-attention layer of {', '.join(FAMILIES)}, got a {type(model).__name__} of type {model_type!r}"
            " with none"
        )
    if (ranks := getattr(model, "_tp_size", None) or 1) > 1:
        raise ValueError(f"model must not be tensor-parallel, got one that is sharded over {ranks} ranks")
    dtype = decoders[0][0].get_input_embeddings().weight.dtype
    check_dtype(dtype)

    signatures: dict[Any, list[Any]] = {}
    for replacement in replacements:
        replacement.check()
        signatures.setdefault(next(replacement.module.parameters()).device, []).extend(replacement.signatures(dtype))
    for device, own in signatures.items():
        if device.type == "cuda" and own:
            warmup(*dict.fromkeys(own), device=device)

    for replacement in replacements:
        replacement.install()
    for decoder, family in decoders:
        Entry(counts_only=family.has_dense_masks).install(model, decoder)
    return model


def _check_version() -> None:
    import transformers  # type: ignore[import-not-found]

    version = tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2]))
    if version < OLDEST_VERSION:
        raise ImportError(f"accelerate needs transformers {'.'.join(map(str, OLDEST_VERSION))} or later, got {transformers.__version__}")
    if version > NEWEST_TESTED_VERSION:
        warnings.warn(
            f"accelerate was tested up to transformers {'.'.join(map(str, NEWEST_TESTED_VERSION))}, got {transformers.__version__}: "
            "compare a prompt's logits with the stock model's",
            stacklevel=3,
        )


def _is_class(kind: type, model_type: str, name: str) -> bool:
    """Classes are known by name, so that no model is imported but the caller's."""
    return kind.__name__ == name and kind.__module__ == f"transformers.models.{model_type}.modeling_{model_type}"


def _family_of(module: nn.Module) -> Family | None:
    """The family whose stack of decoder layers this module is."""
    for family in FAMILIES.values():
        if any(_is_class(kind, family.model_type, family.decoder) for kind in type(module).__mro__):
            return family
    return None


def _replacements(decoder: nn.Module, family: Family) -> list[Replacement]:
    found = []
    for module in decoder.modules():
        for name, replace in family.layers.items():
            if _is_class(type(module), family.model_type, name):
                found.append(replace(module))
            elif any(_is_class(kind, family.model_type, name) for kind in type(module).__mro__):
                raise ValueError(f"model must have transformers' own {name}, got its subclass {type(module).__name__}")
    return found
