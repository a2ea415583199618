"""Scores built against the top-k kernel's sample, by someone who knows its seed.

The kernel estimates a threshold from a sample of each row and keeps what lies above. A misleading sample costs time, never
exactness. The seed is random at each launch or capture, so the attack is timed both with it pinned and as a caller would meet it.
"""

from dataclasses import dataclass

import torch

from cute_topk.ops.topk_launch import fixed_seed

from .comparison import OURS, Contender, Problem
from .peers import Peers
from .scores import make_scores
from .topk import TopkCell, TopkProblem

SEED = 1
UNPINNED = "random seed"
ATTACKS = {  # what is added to each sampled score: far more than typical scores spread
    "blind": -64,  # the threshold is too low, and every other score survives it
    "decoy": +64,  # the threshold is too high, and too few survive it
}


def sampled(cell: TopkCell, device: torch.device) -> torch.Tensor:
    """The positions that the kernel samples under `SEED`: int64 `[rows, samples]`."""
    raise NotImplementedError("the sampled positions are not known yet")


@dataclass(frozen=True)
class AdversaryCell(TopkCell):
    def problem(self, seed: int, device: torch.device) -> Problem:
        return AdversaryProblem(self, device)


class AdversaryProblem(TopkProblem):
    def make_logits(self) -> torch.Tensor:
        scores, positions = make_scores("typical", self.lens, self.cell.width), sampled(self.cell, self.lens.device)
        return scores.scatter_(1, positions, scores.gather(1, positions) + ATTACKS[self.cell.data])

    def contenders(self, peers: Peers | None) -> dict[str, Contender]:
        def pinned() -> torch.Tensor:
            with fixed_seed(SEED):
                return self.select()

        return {OURS: Contender(pinned, self.is_selection), UNPINNED: Contender(self.select, self.is_selection)}
