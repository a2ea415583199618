"""Exact row-wise top-k in one launch.

A block is assigned a row (`assignment`), and then finds and writes its share of the winners (`selection`).
"""

from cutlass import Int32, const_expr, cute

from ..primitives.memory import store
from ..primitives.threads import pdl_trigger, pdl_wait, thread
from .arguments import Arguments
from .assignment import assign, inquire
from .block import Block
from .config import TopKConfig
from .histogram import clear_bins
from .placement import clear_finalists
from .sample import jitter
from .selection import select, select_many
from .team import prepare_cluster


@cute.jit
def top_k(config: TopKConfig, arguments: Arguments) -> None:
    if const_expr(config.modern):
        pdl_wait()
    inquiry = inquire(config, arguments)
    block = Block(config, arguments)
    block.mark("started")
    _prepare(block)
    noise = jitter(block)
    exchanges = cute.make_rmem_tensor(1, Int32)
    exchanges[0] = 0

    job = assign(block, inquiry)
    block.mark("assigned")
    if job.part < job.parts:
        if const_expr(config.capacity > 0):
            select(block, job, noise, exchanges)
        else:
            select_many(block, job, exchanges)


def _prepare(block: Block) -> None:
    """While the lengths are on their way. The barrier in `assign` follows."""
    clear_bins(block)
    clear_finalists(block)
    store(block.at.counters, 0, 0, 0, 0, when=thread() == 0)
    if block.config.teams:
        prepare_cluster(block)
    if block.config.modern:
        pdl_trigger()
