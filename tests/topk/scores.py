"""Seeded scores, from the usual to those that defeat a sampled threshold or a radix split."""

import math

import torch

# Every signature costs seconds to compile. These have each dtype, order and bucket of k, and each pair that shares code.
SIGNATURES = [
    (torch.float32, 4096, None),
    (torch.float32, 4096, "index"),
    (torch.float32, 4096, "value"),
    (torch.float32, 16384, None),
    (torch.bfloat16, 4096, None),
    (torch.bfloat16, 4096, "index"),
    (torch.bfloat16, 16384, None),
    (torch.float16, 4096, None),
    (torch.float16, 4096, "value"),
]


def short_name(value):
    return str(value).removeprefix("torch.")


def _bits(noise, dtype):
    """Any bit pattern: NaNs of both signs with payloads, denormals, and every exponent."""
    words = (noise.view(torch.int32).long() * 2654435761) >> 8
    return words.to(torch.int32 if dtype == torch.float32 else torch.int16).view(dtype)


def _specials(noise, dtype):
    tiny, most = torch.finfo(dtype).smallest_normal, torch.finfo(dtype).max
    values = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, tiny / 4, -tiny / 4, tiny, most, -most, 1.0])
    return values.to(noise.device)[(noise.abs() * 1000).long() % len(values)]


KINDS = {
    "normal": lambda noise, column, dtype: noise,
    "negative": lambda noise, column, dtype: -5 - noise.abs(),
    "long_tail": lambda noise, column, dtype: (2 * noise).exp(),
    "mostly_zero": lambda noise, column, dtype: (noise - 2.5).relu(),
    "narrow": lambda noise, column, dtype: 1 + noise * 2.0**-18,
    "plateaus": lambda noise, column, dtype: noise.round(),
    "constant": lambda noise, column, dtype: torch.full_like(noise, 3.0),
    "ascending": lambda noise, column, dtype: column / 64,
    "descending": lambda noise, column, dtype: -column / 64,
    "period_64": lambda noise, column, dtype: (column % 64 == 5) * 8 + noise,
    "period_4096": lambda noise, column, dtype: (column % 4096) / 16,
    "runs": lambda noise, column, dtype: noise.gather(1, column // 700),
    "one_hill": lambda noise, column, dtype: noise + 20 * ((column - noise.shape[1] // 3).abs() < 1500),
    "signed_zeros": lambda noise, column, dtype: torch.where(noise > 3, noise, noise * 0),
    "denormal": lambda noise, column, dtype: noise * (torch.finfo(dtype).smallest_normal / 8),
    "masked": lambda noise, column, dtype: noise.masked_fill(noise < 2, -math.inf),
    "few_nans": lambda noise, column, dtype: torch.where(noise.abs() > 3.7, torch.full_like(noise, math.nan).copysign(noise), noise),
    "specials": lambda noise, column, dtype: _specials(noise, dtype),
    "any_bits": lambda noise, column, dtype: _bits(noise, dtype),
}


def scores(rows, width, device, kind="normal", dtype=torch.float32, seed=0):
    noise = torch.randn(rows, width, device=device, generator=torch.Generator(device).manual_seed(seed))
    column = torch.arange(width, device=device).expand(rows, width)
    return KINDS[kind](noise, column, dtype).to(dtype).contiguous()


def misplaced(logits, offset, spare):
    """The same scores at another alignment and row stride, with +inf all around them."""
    rows, width = logits.shape
    buffer = logits.new_full((offset + rows * (width + spare) + 16,), math.inf)
    return buffer.as_strided((rows, width), (width + spare, 1), offset).copy_(logits)
