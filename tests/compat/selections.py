"""Scores laid out as the engines have them, and a check of mapped selections. Shares no code with the package."""

import math

import torch

from ..topk.oracle import verify
from ..topk.scores import scores


def uncleaned_logits(starts, ends, width, device, kind="normal", dtype=torch.float32):
    """Rows as DeepGEMM leaves them: a padded stride, and around each row's scores values that would win if they were read."""
    logits = torch.full((len(ends), width + 256 - width % 256), math.inf, device=device, dtype=dtype)[:, :width]
    for row, own, start, end in zip(logits, scores(len(ends), width, device, kind, dtype), starts, ends, strict=True):
        row[start:end] = own[start:end]
    return logits


def shuffled_table(requests, pages, device):
    """No page occurs twice, and the rows are a slice of a wider table."""
    entries = torch.randperm(requests * (pages + 3), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    return entries.to(device).view(requests, -1)[:, :pages]


def verify_slots(logits, lens, slots, table, page_size, **options):
    """Judge slots in any order, by the positions that a `shuffled_table` takes them back to."""
    columns = torch.empty(int(table.max()) + 1, dtype=torch.int64, device=table.device)
    columns[table.long()] = torch.arange(table.shape[1], device=table.device)
    positions = torch.where(slots >= 0, columns[slots.clamp(min=0) // page_size] * page_size + slots % page_size, -1)
    verify(logits, lens, slots.shape[1], slots, out_positions=positions, page_table=table, page_size=page_size, **options)
