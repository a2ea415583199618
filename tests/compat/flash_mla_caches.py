"""Attention problems over the caches of 528 and 288 bytes a row. Shares no code with the package."""

import torch

from cute_topk import KVCache, Selected

from ..attention.problems import FP8, Filled, Kind, Model, Problem

E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def _rows(format, slots, device):
    """The bytes of each row's data and of its scales, and what each of the two stands for."""
    if format == "deepseek_v41_fp4":
        codes, scales = torch.randint(16, (slots, 512), device=device), (0.25 + torch.rand(slots, 32, device=device) / 4).to(FP8)
        data = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)
        return data, scales.view(torch.uint8), torch.tensor(E2M1, device=device)[codes], scales
    data = (torch.randn(slots, 512, device=device) * 64).clamp(-448, 448).to(FP8)
    if format == "deepseek_v41":
        exponents = torch.randint(-7, -4, (slots, 16), device=device)
        return data.view(torch.uint8), (exponents + 127).to(torch.uint8), data, exponents.double().exp2()
    scales = (0.5 + torch.rand(slots, 4, device=device)) / 64
    return data.view(torch.uint8), scales.view(torch.uint8), data, scales


def packed_problem(formats, device, tokens, k):
    """A `Problem` of 16 heads, with a source for each format."""
    problem = Problem(Model(16, (Kind(dim=512),) * len(formats)), device, tokens, k)
    for number, format in enumerate(formats):
        data_bytes, scale_bytes, data, scales = _rows(format, 8 * 64, device)
        true = (data.double() * scales.double().repeat_interleave(512 // scales.shape[1], 1))[:, None]
        cache = KVCache(torch.cat([data_bytes, scale_bytes], 1).view(8, 64, 1, -1), format=format)
        problem.filled[number], problem.sources[number] = Filled(cache, true, true), Selected(cache, problem.sources[number].indices)
    return problem
