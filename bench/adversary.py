"""Scores built against the top-k kernel's sample, by someone who knows its seed.

The kernel estimates a threshold from a sample of each row and keeps what lies above. A misleading sample costs time, never
exactness. The seed is random at each launch or capture, so the attack is timed both with it pinned and as a caller would meet it.
"""

from dataclasses import dataclass

import torch

from cute_topk.kernels.topk.config import SAMPLE_HASH, SAMPLE_VECTORS, SAMPLERS
from cute_topk.ops.topk import overriding

from .comparison import OURS, Contender, Problem
from .peers import Peers
from .scores import make_scores
from .topk import TopkCell, TopkProblem

SEED = 1
DRAWS = (1, 2, 4, 8)
UNPINNED = "random seed"
ATTACKS = {  # what is added to each sampled score: far more than typical scores spread
    "blind": -64,  # the threshold is too low, and every other score survives it
    "decoy": +64,  # the threshold is too high, and too few survive it
}


def sampled(length: int, dtype: torch.dtype, draws: int, seed: int) -> torch.Tensor:
    """The positions that the kernel samples in an aligned row, as `[samplers, draws, scores]`: `kernels/topk/sample.py` on the host."""
    word, taken = (1 << 32) - 1, 16 * SAMPLE_VECTORS // dtype.itemsize
    section, bits = (length // taken - 2) // draws, SAMPLERS.bit_length() - 1
    firsts = []
    for stratum in range(SAMPLERS):
        noise = (seed + stratum) * SAMPLE_HASH[0] & word
        noise = (noise ^ noise >> 15) * SAMPLE_HASH[1]
        for draw in range(draws):
            point = stratum << 32 - bits | (noise * (2 * draw + 1) & word) >> bits
            firsts.append((1 + draw * section + (point * section >> 32)) * taken)
    return (torch.tensor(firsts)[:, None] + torch.arange(taken)).view(SAMPLERS, draws, taken)


def attacked(scores: torch.Tensor, length: int, dtype: torch.dtype, attack: str, k: int) -> torch.Tensor:
    """Changes in place what the kernel would sample under `SEED`, however many draws it takes."""
    takes = [sampled(length, dtype, draws, SEED) for draws in DRAWS]
    if attack == "decoy":  # one score for each sampler fills the top of the sample, and is fewer than k in all
        takes = [positions[: k // (2 * len(DRAWS)), 0, 0] for positions in takes]
    positions = torch.cat([positions.flatten() for positions in takes]).clamp(0, length - 1).unique()
    scores[:, positions.to(scores.device)] += ATTACKS[attack]
    return scores


@dataclass(frozen=True)
class AdversaryCell(TopkCell):
    def problem(self, seed: int, device: torch.device) -> Problem:
        return AdversaryProblem(self, device)


class AdversaryProblem(TopkProblem):
    def make_logits(self) -> torch.Tensor:
        cell = self.cell
        return attacked(make_scores("typical", self.lens, cell.width), cell.length, getattr(torch, cell.dtype), cell.data, cell.k)

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        def pinned() -> torch.Tensor:
            with overriding(seed=SEED):
                return self.select()

        return {OURS: Contender(pinned, self.is_selection), UNPINNED: Contender(self.select, self.is_selection)}
