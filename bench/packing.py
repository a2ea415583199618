"""Caches, with DeepSeek's FP8 formats, written and read in plain PyTorch, independently of cute_topk."""

import torch
from torch.nn.functional import pad

BF16, FP8, BYTE = torch.bfloat16, torch.float8_e4m3fn, torch.uint8
V4_DATA, V4_SCALES = 576, 8  # bytes of a row in the two parts of a page
INDEX_DIM = 128


def _quantise(rows: torch.Tensor, group: int) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3 bytes, and the exponent of each group's power-of-two scale."""
    groups = rows.unflatten(-1, (-1, group))
    exponents = (groups.abs().amax(-1, keepdim=True).float().clamp_min(1e-4) / 448).log2().ceil()
    return (groups * (-exponents).exp2().to(BF16)).to(FP8).flatten(-2).view(BYTE), exponents[..., 0]


def _dequantise(data: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Exact in bfloat16, since the scales are powers of two."""
    return (data.view(FP8).to(BF16).unflatten(-1, (scales.shape[-1], -1)) * scales.to(BF16)[..., None]).flatten(-2)


def pack_v32(rows: torch.Tensor, page_size: int) -> torch.Tensor:
    data, exponents = _quantise(rows[:, :512], 128)
    return torch.cat([data, exponents.exp2().view(BYTE), rows[:, 512:].view(BYTE)], 1).view(-1, page_size, 1, 656)


def read_v32(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    rows = cache.view(torch.int64).flatten(0, 2)[slots].view(BYTE)
    return torch.cat([_dequantise(rows[..., :512], rows[..., 512:528].view(torch.float32)), rows[..., 528:].view(BF16)], -1)


def pack_v4(rows: torch.Tensor, page_size: int) -> torch.Tensor:
    data, exponents = _quantise(rows[:, :448], 64)
    pages, used = len(rows) // page_size, page_size * (V4_DATA + V4_SCALES)
    cache = rows.new_zeros((pages, used + -used % V4_DATA), dtype=BYTE)  # FlashMLA wants pages a multiple of 576 bytes apart
    cache[:, : page_size * V4_DATA] = torch.cat([data, rows[:, 448:].view(BYTE)], 1).view(pages, -1)
    cache[:, page_size * V4_DATA : used] = pad(exponents + 127, (0, 1)).to(BYTE).view(pages, -1)
    return cache[:, :used].view(pages, page_size, 1, V4_DATA + V4_SCALES)


def read_v4(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    page_size = cache.shape[1]
    parts = cache.flatten(1).split([page_size * V4_DATA, page_size * V4_SCALES], dim=1)
    page, offset = slots // page_size, slots % page_size
    rows, exponents = (part.view(torch.int64).unflatten(1, (page_size, -1))[page, offset].view(BYTE) for part in parts)
    return torch.cat([_dequantise(rows[..., :448], (exponents[..., :7].float() - 127).exp2()), rows[..., 448:].view(BF16)], -1)


def quantise_rows(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rows of e4m3, and a float32 scale for each."""
    scales = rows.abs().amax(-1, keepdim=True).float() / 448
    return (rows / scales).to(FP8), scales[..., 0]


def pack_index(keys: torch.Tensor) -> torch.Tensor:
    """The engines' index cache, from keys `[pages, page_size, 1, 128]`."""
    data, scales = quantise_rows(keys)
    return torch.cat([data.view(BYTE).flatten(1), scales.flatten(1).view(BYTE)], 1).view(*keys.shape[:3], INDEX_DIM + 4)


def read_index(pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """These pages' e4m3 keys `[keys, 128]` and their scales, each in one piece."""
    data, scales = pages.flatten(1).tensor_split([pages.shape[1] * INDEX_DIM], dim=1)
    return data.reshape(-1, INDEX_DIM).view(FP8), scales.reshape(-1).view(torch.float32)


def read_plain(cache: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """`[*slots.shape, kv_heads, channels]` in bfloat16."""
    return cache.view(torch.int64).flatten(0, 1)[slots].view(cache.dtype).to(BF16)
