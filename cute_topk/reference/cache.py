"""Reading and writing the rows of a paged cache, in PyTorch."""

import torch
from torch import Tensor

from ..kernels.formats import PACKED, SMALLEST_AMAX
from ..sources import KVCache
from .modes import inference

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
EXPONENT_BIAS = 127
PIECE_ELEMENTS = 1 << 19  # quantised at once; their temporaries take about 8 MiB


def _packed_fields(cache: KVCache) -> tuple[Tensor, Tensor, Tensor]:
    """Byte views `[pages, page_size, bytes]` of a packed cache's e4m3 channels, scales and RoPE channels."""
    layout, rows = PACKED[cache.format], cache.key.view(torch.uint8)[:, :, 0]
    if cache.format == "deepseek_v32":
        data, scales, rope = rows.split([layout.quantised, 4 * layout.groups, layout.data_bytes - layout.quantised], -1)
        return data, scales, rope
    pages, page_size, _ = rows.shape
    channels, tail = rows.view(pages, -1).split(page_size * layout.data_bytes, -1)
    channels = channels.view(pages, page_size, -1)
    return channels[..., : layout.quantised], tail.view(pages, page_size, -1), channels[..., layout.quantised :]


def _broadcastable(scale: Tensor) -> Tensor:
    return scale.reshape(()) if scale.numel() == 1 else scale


def _read_plain(rows: Tensor, scale: Tensor | None, page: Tensor, offset: Tensor) -> Tensor:
    values = rows[page, offset].float()
    return values if scale is None else values * _broadcastable(scale)


def read_rows(cache: KVCache, page: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """K and V of rows that exist, as float32 `[*page.shape, kv_heads, channels]`."""
    if cache.format == "plain":
        key = _read_plain(cache.key, cache.key_scale, page, offset)
        return key, key[..., : cache.value_dim] if cache.value is None else _read_plain(cache.value, cache.value_scale, page, offset)
    layout = PACKED[cache.format]
    data, scales, rope = (field[page, offset] for field in _packed_fields(cache))
    scales = scales.view(torch.float32 if cache.format == "deepseek_v32" else torch.float8_e8m0fnu).float()[..., : layout.groups]
    groups = data.view(E4M3).float().unflatten(-1, (layout.groups, layout.group)) * scales[..., None]
    key = torch.cat([groups.flatten(-2), rope.view(torch.bfloat16).float()], -1)[..., None, :]
    return key, key[..., : layout.value_dim]


def _to_e4m3(values: Tensor) -> Tensor:
    """Saturates, and gives every NaN the same bits."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).masked_fill(values.isnan(), torch.nan).to(E4M3)


def _quantise(values: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if dtype == values.dtype:
        return values
    values = values.float()
    if scale is not None:
        scale = _broadcastable(scale)
        values = torch.where(scale == 0, 0.0, values * scale.reciprocal())
    return _to_e4m3(values) if dtype == E4M3 else values.nan_to_num(0.0).round().clamp(-128, 127).to(torch.int8)


def _power_of_two(exponent: Tensor) -> Tensor:
    return ((exponent + EXPONENT_BIAS) << 23).view(torch.float32)


def _pack(key: Tensor, format: str) -> tuple[Tensor, Tensor, Tensor]:
    """The bytes of `_packed_fields` for rows `[tokens, dim]`."""
    layout = PACKED[format]
    groups = key[:, : layout.quantised].float().unflatten(-1, (layout.groups, layout.group))
    mantissa, exponent = groups.abs().nan_to_num(0.0).amax(-1).clamp_min(SMALLEST_AMAX).frexp()
    exponent = exponent - 9 + (mantissa > E4M3_MAX / 2**9)  # ceil(log2(amax / 448)), with no rounding on the way
    data = _to_e4m3(groups * _power_of_two(-exponent)[..., None]).flatten(1)
    if format == "deepseek_v32":
        scales = _power_of_two(exponent)
    else:
        scales = torch.nn.functional.pad(exponent + EXPONENT_BIAS, (0, 1)).to(torch.uint8)
    rope = key[:, layout.quantised :].to(torch.bfloat16, memory_format=torch.contiguous_format, copy=True)
    return data.view(torch.uint8), scales.view(torch.uint8), rope.view(torch.uint8)


@inference
def append_kv(cache: KVCache, key: Tensor, value: Tensor | None, slots: Tensor) -> None:
    """`cute_topk.append_kv`, without its checks."""
    step = max(1, PIECE_ELEMENTS // max(1, key[:1].numel() + (0 if value is None else value[:1].numel())))
    for first in range(0, len(key), step):
        tokens = slice(first, first + step)
        _append_piece(cache, key[tokens], None if value is None else value[tokens], slots[tokens])


def _append_piece(cache: KVCache, key: Tensor, value: Tensor | None, slots: Tensor) -> None:
    pages, page_size = cache.key.shape[:2]
    written = (slots >= 0) & (slots < pages * page_size)
    if not written.any():
        return
    page, offset = slots[written] // page_size, slots[written] % page_size
    if cache.format != "plain":
        for field, packed in zip(_packed_fields(cache), _pack(key[written, 0], cache.format), strict=True):
            field[page, offset] = packed
        return
    for rows, new, scale in ((cache.key, key, cache.key_scale), (cache.value, value, cache.value_scale)):
        if rows is not None and new is not None:
            rows.view(torch.uint8)[page, offset] = _quantise(new[written], scale, rows.dtype).view(torch.uint8)
