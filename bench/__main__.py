"""The command line: `python -m bench [SUITE ...]`, or `peers`, `phases`, `tune`, `report` or `plot`."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import cute_topk

from . import results
from .comparison import Bench
from .floor import rates_of
from .indexer import IndexerCell
from .layer import LayerCell
from .peers import Peers
from .peers.build import REPOSITORY, build_peers
from .phases import phase_table
from .plot import draw
from .report import markdown, rewrite_pages, write_gpu_pages
from .runner import run_suite, select_cells, warm_up
from .suites import SUITES
from .timing import GraphTimer
from .topk import TopkCell
from .tune import tuned_table

DEFAULT_SUITES = ("topk", "attention")
BESIDE_GVR = ("layer", "indexer", "topk", "lengths", "data")


def measure(arguments: Sequence[str]) -> int:
    """Check and time cute_topk on this machine's GPU. Exits with 1 if any cell is wrong or fails."""
    suites_help = "".join(f"\n  {name:10} {suite.about}" for name, suite in SUITES.items())
    commands_help = "".join(f"\n  {name:10} {command.__doc__}" for name, command in COMMANDS.items())
    parser = argparse.ArgumentParser(
        prog="python -m bench",
        description=measure.__doc__,
        epilog=f"suites:{suites_help}\n\nother commands, each with its own --help:{commands_help}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"or 'all'; by default {' and '.join(DEFAULT_SUITES)}")
    parser.add_argument("--peers", type=Path, metavar="DIR", help="also time the peers, which `python -m bench peers DIR` builds")
    parser.add_argument("--cold-code", action="store_true", help="evict the instruction caches too, as a decode step does")
    parser.add_argument("--only", default="", metavar="REGEX", help="keep the cells whose line matches, such as 'long bfloat16 k=1024'")
    parser.add_argument("--out", type=Path, metavar="DIR", help="where results go; by default bench/results, or nowhere with --only")
    options = parser.parse_args(arguments)

    names = list(SUITES) if options.suites == ["all"] else options.suites or DEFAULT_SUITES
    if unknown := [name for name in names if name not in SUITES]:
        parser.error(f"SUITE must be 'all' or some of {', '.join(SUITES)}, got {unknown[0]!r}")
    try:
        suites = {name: SUITES[name] for name in SUITES if name in names and select_cells(SUITES[name], options.only)}
    except re.error as error:
        parser.error(f"--only must be a regular expression, got {options.only!r}: {error}")
    if not suites:
        parser.error(f"--only {options.only!r} matches no cell of {', '.join(names)}")
    peers = Peers(options.peers) if options.peers else None
    if not cute_topk.is_available():
        parser.error("timing needs a CUDA GPU that cute_topk supports, and there is none")
    gpu = torch.cuda.get_device_name()
    if peers and torch.cuda.get_device_capability() != (9, 0):
        parser.error(f"the peers are built for Hopper GPUs, and this is {gpu}")

    warm_up(suites, options.only)
    bench = Bench(torch.device("cuda", torch.cuda.current_device()), GraphTimer(options.cold_code), rates_of(gpu), peers)
    folder = options.out or (None if options.only else results.FOLDER)
    runs = [
        run_suite(name, suite, select_cells(suite, options.only), bench, gpu, options.cold_code, folder) for name, suite in suites.items()
    ]
    return int(not all(record.right for run in runs for record in run.records))


def peers(arguments: Sequence[str]) -> int:
    """Build the peers from their PyPI wheels. Needs nvcc, and no GPU."""
    parser = argparse.ArgumentParser(prog="python -m bench peers", description=peers.__doc__)
    default = Path.home() / ".cache" / "cute_topk_peers"
    parser.add_argument("folder", nargs="?", type=Path, default=default, help=f"outside the repository; by default {default}")
    folder = parser.parse_args(arguments).folder
    build_peers(folder, gvr_shapes())
    print(f"ready: python -m bench --peers {folder}")
    return 0


def gvr_shapes() -> list[tuple[int, int, int, int]]:
    """The (rows, width, k, longest row) of every float32 top-k that the peers are given."""
    cells = [cell.selection if isinstance(cell, LayerCell) else cell for name in BESIDE_GVR for cell in SUITES[name].cells]
    alone = [(cell.rows, cell.width, cell.k, cell.length) for cell in cells if isinstance(cell, TopkCell) and cell.dtype == "float32"]
    return alone + [(cell.rows, cell.width, cell.k, cell.width) for cell in cells if isinstance(cell, IndexerCell) and cell.k]


def report(arguments: Sequence[str]) -> int:
    """Rewrite the tables in README.md, docs/ and bench/results/ from the JSON results."""
    argparse.ArgumentParser(prog="python -m bench report", description=report.__doc__).parse_args(arguments)
    write_gpu_pages(results.FOLDER)
    for page in rewrite_pages([*REPOSITORY.glob("README.md"), *REPOSITORY.glob("docs/*.md")], results.FOLDER):
        print("rewrote", page.relative_to(REPOSITORY))
    return 0


def plot(arguments: Sequence[str]) -> int:
    """Draw latency against length from each result of the lengths suite. Needs matplotlib."""
    parser = argparse.ArgumentParser(prog="python -m bench plot", description=plot.__doc__)
    parser.add_argument("--results", type=Path, default=results.FOLDER, metavar="DIR", help="where the JSON is, and the pictures go")
    parser.add_argument("--format", choices=("svg", "png"), default="svg")
    options = parser.parse_args(arguments)
    if not (runs := [run for run in results.load_all(options.results) if run.suite == "lengths"]):
        parser.error(f"{options.results} holds no results of the lengths suite: run `python -m bench lengths`")
    for run in runs:
        path = options.results / f"{run.stem}.{options.format}"
        draw(run, path)
        print("drew", path)
    return 0


def tune(arguments: Sequence[str]) -> int:
    """Measure top-k's tuning table on this machine's GPU, and print it."""
    parser = argparse.ArgumentParser(prog="python -m bench tune", description=tune.__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="each tries every field at a smaller and a larger value")
    parser.add_argument("--quick", action="store_true", help="leave the fields that are compiled in")
    options = parser.parse_args(arguments)
    if not cute_topk.is_available():
        parser.error("tuning needs a CUDA GPU that cute_topk supports, and there is none")
    bench = Bench(torch.device("cuda", torch.cuda.current_device()), GraphTimer(), rates_of(torch.cuda.get_device_name()))
    print("For cute_topk/kernels/topk/tuning.py:", *tuned_table(bench, options.rounds, options.quick), sep="\n")
    return 0


def phases(arguments: Sequence[str]) -> int:
    """Print where top-k's time goes, by the clock of the block that ends last."""
    parser = argparse.ArgumentParser(prog="python -m bench phases", description=phases.__doc__)
    parser.parse_args(arguments)
    if not cute_topk.is_available():
        parser.error("timing needs a CUDA GPU that cute_topk supports, and there is none")
    print(f"{torch.cuda.get_device_name()}, cycles\n\n{markdown(phase_table(torch.device('cuda', torch.cuda.current_device())))}")
    return 0


COMMANDS = {"peers": peers, "phases": phases, "tune": tune, "report": report, "plot": plot}


def main(arguments: Sequence[str]) -> int:
    try:
        return COMMANDS[arguments[0]](arguments[1:]) if arguments and arguments[0] in COMMANDS else measure(arguments)
    except ValueError as error:
        print(f"python -m bench: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
