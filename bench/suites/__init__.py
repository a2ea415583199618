"""The suites, by the name that the command line takes."""

from .data import DATA
from .formats import FORMATS
from .general import GENERAL
from .host import HOST
from .indexer import INDEXER
from .layer import LAYER
from .options import OPTIONS
from .rows import ROWS
from .speed import ATTENTION, LENGTHS, TOKENS, TOPK
from .steps import STEPS
from .uneven import UNEVEN

SUITES = {
    "host": HOST,  # first: once the profiler has run, every launch of the process is slower
    "layer": LAYER,
    "indexer": INDEXER,
    "topk": TOPK,
    "attention": ATTENTION,
    "formats": FORMATS,
    "general": GENERAL,
    "uneven": UNEVEN,
    "options": OPTIONS,
    "rows": ROWS,
    "steps": STEPS,
    "tokens": TOKENS,
    "data": DATA,
    "lengths": LENGTHS,
}
