"""Run the benchmarks, print their figures, and write them as JSON and as plots.

It fails if a benchmark does, misses a target that this machine allows, or is far from the floor
of one that it does not.
"""

import argparse
import multiprocessing
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rich.console import Console
from rich.markdown import Markdown

from benchmarks.results import FOLDER, measure
from benchmarks.tables import markdown, summary, verdict

BENCHMARKS = [
    "first_token",
    "first_token_avx2",
    "overlap",
    "overlap_by_family",
    "stripes",
    "token_gaps",
    "goodput",
    "goodput_at_scale",
    "tenants",
    "projection",
    "transport",
    "staging",
    "gateway",
    "large_bodies",
    "control_plane",
    "released",
    "prefix_hits",
    "shared_cache",
    "agent_replay",
    "experts",
    "recovery",
    "failover",
    "idle",
    "tracing",
]


def run(name, path, console):
    """In a process of its own, so that neither a crash nor a setting reaches the next one."""
    logs = Path(tempfile.mkdtemp(prefix=f"kvrelay-{name}-"))
    console.print(f"Running {name}, with logs in {logs}")
    path.unlink(missing_ok=True)
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            result = process.submit(measure, name, logs).result()
    except Exception:
        traceback.print_exc()
        return None
    result.write(path)
    console.print(Markdown(markdown(result.figures)), f"{name} took {result.seconds:.0f} s\n")
    return result


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--out", type=Path, default=FOLDER)
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")
    try:
        from benchmarks.plots import draw
    except ModuleNotFoundError as error:
        parser.error(f"{error.name} is missing: `make bench` installs it")

    args.out.mkdir(parents=True, exist_ok=True)
    console = Console(width=None if sys.stdout.isatty() else 160)
    results = {n: run(n, args.out / f"{n}.json", console) for n in args.names or BENCHMARKS}
    draw({name: result for name, result in results.items() if result}, args.out)

    failed = False
    for name, result in results.items():
        if result is None:
            console.print(f"{name} FAILED")
            failed = True
            continue
        for figure in (figure for figure in result.figures if not figure.met):
            console.print(Markdown(f"{name}, {figure.name}: {summary(figure)}; {verdict(figure)}"))
            failed |= figure.fails
    sys.exit(failed)


if __name__ == "__main__":
    main()
