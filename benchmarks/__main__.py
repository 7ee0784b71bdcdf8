"""Run the benchmarks, print their figures and write them as JSON. A missed target is an error."""

import argparse
import dataclasses
import importlib
import json
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.table import Table

BENCHMARKS = ["transport", "overlap", "recovery", "idle", "tracing"]


def show(name, figures):
    table = Table(name, "median", "range", "n", "target", box=None)
    for figure in figures:
        table.add_row(
            figure.name,
            f"{figure.median:.4g} {figure.unit}",
            f"{min(figure.samples):.4g} to {max(figure.samples):.4g}",
            str(len(figure.samples)),
            figure.target and f"{figure.target}: {'met' if figure.met else 'MISSED'}",
        )
    Console(width=130).print(table, "")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--out", type=Path, default=Path("build/benchmarks"))
    args = parser.parse_args()
    if unknown := set(args.names) - set(BENCHMARKS):
        parser.error(f"no benchmark is called {', '.join(unknown)}")

    args.out.mkdir(parents=True, exist_ok=True)
    met = True
    for name in args.names or BENCHMARKS:
        logs = Path(tempfile.mkdtemp(prefix=f"kvrelay-{name}-"))
        print(f"Running {name}, with logs in {logs}", flush=True)
        figures = importlib.import_module(f"benchmarks.{name}").run(logs)
        show(name, figures)
        records = [dataclasses.asdict(figure) | {"met": figure.met} for figure in figures]
        (args.out / f"{name}.json").write_text(json.dumps(records, indent=1))
        met &= all(figure.met for figure in figures)
    sys.exit(not met)


if __name__ == "__main__":
    main()
