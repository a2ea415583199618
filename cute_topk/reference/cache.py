"""Reading and writing the rows of a paged cache, in PyTorch."""

import itertools

import torch
from torch import Tensor

from ..kernels.formats import E2M1_MAX, E4M3_MAX, FORMATS, SMALLEST_AMAX, SMALLEST_E4M3, Field, Format, Segment
from ..sources import KVCache, split_pair, value_width
from .modes import inference

E4M3 = torch.float8_e4m3fn
EXPONENT_BIAS = 127
PIECE_ELEMENTS = 1 << 19  # quantised at once; their temporaries take about 8 MiB
DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16, "e4m3": E4M3, "e8m0": torch.float8_e8m0fnu}
E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def field_bytes(cache: Tensor, format: Format, field: Field) -> Tensor:
    """A view `[pages, page_size, bytes]` of one field of a packed cache."""
    rows = cache.view(torch.uint8)[:, :, 0]
    pages, page_size, _ = rows.shape
    if len(format.planes) > 1:
        planes = rows.view(pages, page_size * format.row_bytes).split([page_size * size for size in format.planes], 1)
        rows = planes[field.plane].view(pages, page_size, format.planes[field.plane])
    return rows[..., field.at : field.end]


def _to_floats(stored: Tensor, dtype: str) -> Tensor:
    if dtype != "e2m1":
        return stored.view(DTYPES[dtype]).float()
    values = torch.tensor(E2M1_VALUES, dtype=torch.float32, device=stored.device)
    return torch.cat([values, -values])[torch.stack([stored & 15, stored >> 4], -1).flatten(-2).long()]


def _broadcastable(scale: Tensor) -> Tensor:
    return scale.reshape(()) if scale.numel() == 1 else scale


def _read_plain(rows: Tensor, scale: Tensor | None, page: Tensor, offset: Tensor) -> Tensor:
    values = rows[page, offset].float()
    return values if scale is None else values * _broadcastable(scale)


def read_rows(cache: KVCache, page: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
    """K and V of rows that exist, as float32 `[*page.shape, kv_heads, channels]`."""
    if cache.format == "plain":
        key = torch.cat([_read_plain(rows, cache.key_scale, page, offset) for rows in split_pair(cache.key) if rows is not None], -1)
        return key, key[..., : value_width(cache)] if cache.value is None else _read_plain(cache.value, cache.value_scale, page, offset)
    format, parts = FORMATS[cache.format], []
    for segment in format.segments:
        data, *scales = (_to_floats(field_bytes(cache._keys, format, field)[page, offset], field.dtype) for field in segment if field)
        parts.append((data.unflatten(-1, (-1, segment.group)) * scales[0][..., None]).flatten(-2) if scales else data)
    key = torch.cat(parts, -1)[..., None, :]
    return key, key[..., : format.value_dim]


def to_e4m3(values: Tensor) -> Tensor:
    """Saturates, and gives every NaN the same bits."""
    return values.clamp(-E4M3_MAX, E4M3_MAX).masked_fill(values.isnan(), torch.nan).to(E4M3)


def _quantise(values: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    if dtype == values.dtype:
        return values
    values = values.float()
    if scale is not None:
        scale = _broadcastable(scale)
        values = torch.where(scale == 0, 0.0, values * scale.reciprocal())
    return to_e4m3(values) if dtype == E4M3 else values.nan_to_num(0.0).round().clamp(-128, 127).to(torch.int8)


def group_amax(groups: Tensor) -> Tensor:
    """Along the last dimension, which is kept. NaN is ignored, and infinity counts as the largest float."""
    return groups.abs().nan_to_num(0.0).amax(-1, keepdim=True)


def power_of_two_scale(amax: Tensor) -> Tensor:
    """max(amax, 1e-4) / 448, rounded up to a power of two with no other rounding on the way."""
    mantissa, exponent = amax.clamp_min(SMALLEST_AMAX).frexp()
    return ((exponent - 9 + (mantissa > E4M3_MAX / 2**9) + EXPONENT_BIAS) << 23).view(torch.float32)


def _to_e2m1(values: Tensor) -> Tensor:
    """Rounds to nearest even, and saturates. NaN becomes 6."""
    sizes = values.abs().nan_to_num(E2M1_MAX)
    middles = [(low + high) / 2 for low, high in itertools.pairwise(E2M1_VALUES)]
    codes = torch.stack([sizes >= middle if below % 2 else sizes > middle for below, middle in enumerate(middles)]).sum(
        0, dtype=torch.uint8
    )
    codes |= (values.signbit() & ~values.isnan()).to(torch.uint8) << 3
    return codes[..., ::2] | codes[..., 1::2] << 4


def _pack(values: Tensor, segment: Segment) -> list[Tensor]:
    """A segment's fields, for its channels `[tokens, channels]` of some new rows."""
    if not segment.scales:
        return [values.to(DTYPES[segment.data.dtype], memory_format=torch.contiguous_format, copy=True)]
    groups = values.float().contiguous().unflatten(-1, (-1, segment.group))
    if segment.data.dtype == "e2m1":
        amax = group_amax(groups)
        scales = to_e4m3((amax / torch.full_like(amax, E2M1_MAX)).clamp_min(SMALLEST_E4M3))  # on a GPU, `/ 6` would be `* (1 / 6)`
        return [_to_e2m1(groups / scales.float()).flatten(1), scales.flatten(1)]
    scales = power_of_two_scale(group_amax(groups))
    return [to_e4m3(groups / scales).flatten(1), scales.flatten(1).to(DTYPES[segment.scales.dtype])]


@inference
def append_kv(cache: KVCache, key: Tensor, value: Tensor | None, slots: Tensor) -> None:
    """`cute_topk.append_kv`, without its checks."""
    step = max(1, PIECE_ELEMENTS // max(1, key[:1].numel() + (0 if value is None else value[:1].numel())))
    for first in range(0, len(key), step):
        tokens = slice(first, first + step)
        _append_piece(cache, key[tokens], None if value is None else value[tokens], slots[tokens])


def _append_piece(cache: KVCache, key: Tensor, value: Tensor | None, slots: Tensor) -> None:
    pages, page_size = cache._keys.shape[:2]
    written = (slots >= 0) & (slots < pages * page_size)
    if not written.any():
        return
    page, offset = slots[written] // page_size, slots[written] % page_size
    if format := FORMATS.get(cache.format):
        for channels, segment in format.by_channels.items():
            for field, packed in zip(filter(None, segment), _pack(key[written, 0, channels.start : channels.stop], segment), strict=True):
                field_bytes(cache._keys, format, field)[page, offset] = packed.view(torch.uint8)
        for byte in format.padding:
            field_bytes(cache._keys, format, byte)[page, offset] = 0
        return
    (first, rest), split = split_pair(cache.key), cache._keys.shape[3]
    targets = (first, key[..., :split], cache.key_scale), (rest, key[..., split:], None), (cache.value, value, cache.value_scale)
    for rows, new, scale in targets:
        if rows is not None and new is not None and rows.numel():
            rows.view(torch.uint8)[page, offset] = _quantise(new[written], scale, rows.dtype).view(torch.uint8)
