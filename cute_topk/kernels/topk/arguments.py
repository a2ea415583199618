"""What the top-k kernels are told at each launch. Imports no compiler."""

from enum import IntEnum, IntFlag
from typing import NamedTuple

from ..common.arguments import PageTable, RowBounds
from ..contract import F32, I32, I64, Address, Matrix, PerRow


class OnNan(IntEnum):
    LARGEST = 0
    FIRST = 1
    ABORT = 2


class Outputs(NamedTuple):
    """Where a selection goes, and how its positions are mapped on the way."""

    indices: Matrix
    wide: I32  # 1 if they are int64
    fill: I64
    offsets: PerRow  # with a table, they are added first, and must keep the positions from 0 to 2^31 - 1
    table: PageTable
    page_size: I32
    values: Matrix  # in the logits' dtype
    positions: Matrix
    wide_positions: I32


class Problem(NamedTuple):
    """All that the caller decides."""

    logits: Matrix
    bounds: RowBounds
    k: I32
    on_nan: I32
    outputs: Outputs


class Division(NamedTuple):
    """How the work is shared out, as lengths in scores. `config.choose` fills it in from the tuning table."""

    unsampled: I32  # a row this short is ranked whole
    alone: I32  # one this short is left to one block
    sample_span: I32  # log2 of the length that one draw of samples serves, if a single block ends up with the survivors
    team_sample_span: I32  # the same if they stay spread over a cluster
    prefetched_bytes: I32  # of its first row, that a block asks for before it knows the length
    quota: I32  # survivors that a dealt block may put in the workspace; 0: blocks are never dealt
    deal_length: I32  # they are dealt if the longest row exceeds this length plus `deal_slope` times all rows
    deal_slope: F32
    deal_rate: F32  # the most blocks that a row gets for each `config.LOAD_UNIT` scores


class OutputForm(IntEnum):
    """The first two have quicker code: their only output is int32, and is filled with -1."""

    PLAIN = 0
    PAGED = 1  # through a table whose page size is a power of two
    ANY = 2


class Event(IntFlag):
    """The rare paths. A kernel records those that it takes if it is given a `trace`."""

    DEALT = 1
    CROWDED_SAMPLE = 2
    LIST_FULL = 4
    MERGED_IN_BATCHES = 8
    TOO_FEW = 16
    NARROWED = 32
    NARROWED_SAMPLE = 64


class Arguments(NamedTuple):
    problem: Problem
    plain_lens_step: I32  # bytes from one row's length to the next if `lens` is int32 and nothing changes its meaning; else 0
    output_form: I32
    division: Division
    seed: I64  # only its low half counts
    headers: Address  # of the workspace: 8 bytes a row, zero before and after each launch
    lists: Address  # of the workspace: `quota` entries for each block
    trace: Address  # 0, or a word for Events followed by room for `config.PHASES` clock readings a block
