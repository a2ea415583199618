"""Seeded combinations of every option. A failure names its seed, which alone decides the call."""

import random

import pytest
import torch

from .oracle import integers, select
from .scores import KINDS, SIGNATURES, misplaced, scores

ROWS = [1, 3, 8, 16, 20, 33, 66, 70, 140, 300]
INTEGERS = [torch.int32, torch.int64]


def column(rng, values, device):
    """Per-row integers of either width, sometimes with gaps between them."""
    tensor = integers(values, device, rng.choice(INTEGERS))
    return torch.stack([tensor, ~tensor], dim=-1)[..., 0] if rng.random() < 0.3 else tensor


def draw_windows(rng, rows, width, k, device):
    """`lens`, and the other options that shape the rows."""
    usual = rng.choice([lambda: width, lambda: rng.randint(0, width), lambda: int(width ** rng.random())])

    def length():
        return rng.choice([-3, 0, 1, k - 1, k, k + 1, width + 7]) if rng.random() < 0.15 else usual()

    options = {}
    if rng.random() < 0.4:
        options["starts"] = column(rng, [rng.choice([rng.randint(-2, 9), rng.randint(0, width + 2)]) for _ in range(rows)], device)
    form = rng.choice(["requests", "requests", "drafts", "ends", "whole"])
    if form == "ends":
        options["ends"] = column(rng, [length() for _ in range(rows)], device)
    if form in ("ends", "whole"):
        return None, options
    next_n, ratio = rng.choice([n for n in (1, 2, 3, 4) if rows % n == 0]), rng.choice([1, 1, 3, 4, 128])
    tokens = [[length() * ratio + rng.randrange(ratio) for _ in range(next_n)] for _ in range(rows // next_n)]
    lens = column(rng, tokens if form == "drafts" else [request[0] for request in tokens], device)
    return lens, options | {"next_n": next_n, "compress_ratio": ratio}


def draw_mapping(rng, rows, width, device):
    form = rng.choice(["none", "none", "offsets", "table", "requests"])
    if form == "none":
        return {}
    if form == "offsets":
        return {"offsets": column(rng, [rng.choice([0, -50, row * 1000, (1 << 31) - 1 - width // 2]) for row in range(rows)], device)}
    page_size = rng.choice([1, 7, 64, 256, 1000])
    n = rng.randint(1, 5) if form == "requests" else rng.choice([n for n in range(1, rows + 1) if rows % n == 0])
    pages = rng.choice([width // page_size + 1, width // page_size // 2])
    generator = torch.Generator(device).manual_seed(rng.randrange(1 << 30))
    table = torch.randint(-2, rng.choice([40, (1 << 31) - 1]), (n, pages + 3), generator=generator, device=device, dtype=torch.int32)
    options = {"page_table": table[:, 1 : pages + 1], "page_size": page_size}
    if form == "requests":
        options["requests"] = column(rng, [rng.randint(-1, n) for _ in range(rows)], device)
    return options


def run_case(seed, device, signatures=SIGNATURES):
    rng = random.Random(seed)
    dtype, largest_k, order = signatures[seed % len(signatures)]
    k = rng.randint(4097, 16384) if largest_k > 4096 else rng.choice([rng.randint(1, 64), rng.randint(1, 4096), 512, 2048, 4096])
    rows = rng.choice(ROWS)
    widest = min(1_100_000, (1 << 24 if device.type == "cuda" else 1 << 19) // rows)
    width = rng.choice([rng.randint(0, min(widest, 3 * k)), rng.randint(0, min(widest, 40_000)), rng.randint(widest // 4, widest), widest])
    kind = rng.choice(["normal", rng.choice(list(KINDS))])
    logits = misplaced(scores(rows, width, device, kind, dtype, seed), rng.choice([0, rng.randrange(8)]), rng.choice([-width % 8, 3]))
    lens, windows = draw_windows(rng, rows, width, k, device)
    mapping = draw_mapping(rng, rows, width, device)
    outputs = {
        "out": rng.choice([None, *INTEGERS]),
        "out_values": rng.random() < 0.4,
        "out_positions": rng.choice(INTEGERS if mapping and not order else [None, None, *INTEGERS]),
        "offset": rng.choice([0, 1, 2, 3]),
        "spare": rng.choice([0, 1, 128]),
        "fill": rng.choice([-1, -1, 0, (1 << 31) - 1, -(1 << 31)]),
        "on_nan": rng.choice(["largest", "first", "largest" if logits.isnan().any() else "abort"]),
    }
    print(f"{seed=} {dtype} {rows=} {width=} {k=} {order=} {kind=} {lens=} {windows} {mapping} {outputs}")  # shown if it fails
    select(logits, lens, k, order=order, **windows, **mapping, **outputs)


@pytest.mark.parametrize("seed", range(270))
def test_combinations_of_options(device, seed):
    run_case(seed, device)
