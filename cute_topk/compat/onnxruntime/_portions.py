"""What the prologue leaves for the attention grows with the tokens. So a large call goes in portions, which reuse that memory."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from ...kernels.onnx_prologue.config import Bound
from ...ops.onnx_prologue import Operands, Settings
from ._checks import LARGEST_LIST

SCRATCH_BYTES = 28 << 20  # stays under 32 MiB when PyTorch's allocator has rounded each of the tensors up
_SLOT_BYTES = 4


def _portion_size(tokens: int, requests: int, room: int, token_bytes: int, request_bytes: int) -> int:
    """Of the fewest portions that fit, all about as long. A portion has no more requests than tokens."""
    most = max((room - requests * request_bytes) // token_bytes, room // (token_bytes + request_bytes), 1)
    return tokens if tokens <= most else -(-tokens // -(-tokens // most))


def allocate(call: Any, settings: Settings, query: Tensor) -> dict[str, Any]:
    """The `Operands` that the prologue writes for each portion."""
    (tokens, heads, dim), (requests, pages) = query.shape, call.block_table.shape
    lists_selection = call.slot_mapping is not None and call.auxiliary_key is None
    lists_windows = call.slot_mapping is not None and settings.window > 0
    k = call.selected_indices.shape[1] if lists_selection else 0
    # Unless it is causal, a window also holds the request's tokens of later portions.
    ahead = min(tokens, pages * call.key_cache.shape[1]) if lists_windows and not settings.causal else 0
    token_bytes = heads * dim * query.itemsize + (len(Bound) + k + lists_windows) * _SLOT_BYTES
    size = _portion_size(tokens, requests, SCRATCH_BYTES - ahead * _SLOT_BYTES, token_bytes, settings.history * _SLOT_BYTES)

    window_slots = min(size, requests) * settings.history + size + ahead
    if window_slots > LARGEST_LIST:
        raise ValueError(f"with slot_mapping, a window must hold at most 2^30 positions, got {window_slots}")
    integers = call.selected_indices.new_empty
    return {
        "new_query": query.new_empty(size, heads, dim),
        "bounds": integers(len(Bound), size),
        "selected_slots": integers(size, k) if lists_selection else None,
        "window_slots": integers(window_slots) if lists_windows else None,
    }


def split(settings: Settings, operands: Operands) -> Iterator[tuple[Settings, Operands]]:
    """The settings and operands of each portion. Only the last can be shorter than what was allocated."""
    tokens, size = operands.query.shape[0], operands.new_query.shape[0]
    yield settings, operands
    for first in range(size, tokens, max(size, 1)):
        if (left := tokens - first) < size:
            operands = replace(
                operands,
                new_query=operands.new_query[:left],
                bounds=operands.bounds.view(-1)[: len(Bound) * left].view(-1, left),
                selected_slots=None if operands.selected_slots is None else operands.selected_slots[:left],
            )
        yield replace(settings, first_token=first), operands


def rows_of(tensor: Tensor, settings: Settings, operands: Operands) -> Tensor:
    """The portion's, of a tensor that has one for each of the call's tokens."""
    size = operands.new_query.shape[0]
    return tensor if size == tensor.shape[0] else tensor.narrow(0, settings.first_token, size)
