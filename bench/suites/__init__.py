"""The suites, by the name that the command line takes."""

from .data import DATA
from .host import HOST
from .options import OPTIONS
from .rows import ROWS
from .speed import ATTENTION, LENGTHS, TOKENS, TOPK

SUITES = {
    "host": HOST,  # first: once the profiler has run, every launch of the process is slower
    "topk": TOPK,
    "attention": ATTENTION,
    "options": OPTIONS,
    "rows": ROWS,
    "tokens": TOKENS,
    "data": DATA,
    "lengths": LENGTHS,
}
