"""The general attention kernel, chosen as for a GPU that has no other, beside the tuned kernels."""

import functools
from dataclasses import dataclass

from cute_topk import jit

from ..attention import AttentionCell
from ..comparison import OURS, Contender, Problem, Record
from ..peers import Peers
from .suite import Suite, cell_table

FAMILIES = ("sm_120", "sm_89")  # with clusters, and without


@dataclass(frozen=True)
class GeneralCell(AttentionCell):
    def contenders(self, problem: Problem, peers: Peers | None) -> dict[str, Contender]:
        ours = problem.contenders(None)[OURS]
        return {OURS: ours} | {family: ours._replace(call=jit.pretend(family=family)(ours.call)) for family in FAMILIES}


def describe(record: Record) -> dict[str, str]:
    return {"tuned, µs": f"{record.us[OURS]:.1f}"} | {f"as {family}": f"{record.us[family] / record.us[OURS]:.2f}" for family in FAMILIES}


MODELS = (("mla_fp8", 16), ("mla_bf16", 16), ("mla_fp8", 128))
CELLS = [GeneralCell("general", *model, tokens) for model in MODELS for tokens in (1, 32, 128)]
GENERAL = Suite("the general kernel's time over the tuned kernels'", CELLS, functools.partial(cell_table, describe=describe), describe)
