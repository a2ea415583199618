"""The kinds of scores that top-k is timed on."""

import torch

MEAN, SPREAD = -2.5, 1.7  # of published fits to indexer scores
NEWEST, NEWEST_BONUS = 128, 3  # the newest tokens score higher
FORCED_FIRST, FORCED_NEWEST = 64, 512
MOSTLY = 0.9
INDEXER_HEADS, INDEXER_DIM = 64, 128  # DeepSeek V3.2's
SCALES = (1, 16, 256)  # a key is the sum of parts shared by this many neighbours: a token, a phrase, a passage


def make_scores(kind: str, lens: torch.Tensor, width: int) -> torch.Tensor:
    """float32 `[rows, width]`, on the device of `lens`."""
    if kind == "indexer":
        return indexer_scores(len(lens), width, lens.device)
    noise = torch.randn(len(lens), width, device=lens.device)
    column = torch.arange(width, device=lens.device)
    match kind:
        case "typical":
            return noise.mul_(SPREAD).add_(MEAN).add_(column >= lens[:, None] - NEWEST, alpha=NEWEST_BONUS)
        case "narrow":
            return noise.mul_(0.1).add_(10)
        case "plateau":  # fewer positives than k at 128K, the rest exactly zero
            return noise.sub_(2.7).relu_()
        case "ascending":
            return noise.zero_().add_(column / 1024)
        case "constant":
            return noise.fill_(1)
        case "periodic":
            return noise.add_(6 * (column % 1024 >= 1000))
        case "runs":  # neighbours share a score
            return noise[:, column // 16 * 16]
        case "forced":  # as an engine keeps a request's first and newest tokens
            kept = (column < FORCED_FIRST) | (column >= lens[:, None] - FORCED_NEWEST)
            return noise.mul_(SPREAD).add_(MEAN).masked_fill_(kept, 1e9)
        case "heavy_tails":
            return noise.cauchy_()
        case "mostly_zero":
            return noise.masked_fill_(torch.rand_like(noise) < MOSTLY, 0)
        case "mostly_masked":
            return noise.masked_fill_(torch.rand_like(noise) < MOSTLY, -torch.inf)
    raise ValueError(f"unknown kind of scores: {kind!r}")


def indexer_scores(rows: int, width: int, device: torch.device) -> torch.Tensor:
    """The sum over heads of `w * relu(q . k)`, for random queries and weights and for keys that resemble their neighbours."""
    column = torch.arange(width, device=device)
    keys = torch.zeros(width, INDEXER_DIM, device=device)
    for scale in SCALES:
        keys += torch.randn(width // scale + 1, INDEXER_DIM, device=device)[column // scale]
    queries = torch.randn(rows, INDEXER_HEADS, INDEXER_DIM, device=device) / (INDEXER_DIM * len(SCALES)) ** 0.5
    weights = torch.randn(rows, INDEXER_HEADS, device=device) / INDEXER_HEADS**0.5
    return torch.stack([(keys @ query.T).relu_() @ weight for query, weight in zip(queries, weights, strict=True)])
