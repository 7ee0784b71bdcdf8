"""Rewrite the tables and plots of docs/benchmarks.md from the results of the last run."""

import argparse
from pathlib import Path

from benchmarks.plots import draw
from benchmarks.results import FOLDER, read_all
from benchmarks.tables import fill, markdown

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def describe(result):
    machine = result.machine
    versions = [f"{name} {it}" for name, it in result.versions.items() if name != "commit"]
    return (
        f"Measured on {machine['cores']} cores of {machine['cpu']} ({machine['vectors']}) with "
        f"{machine['memory_gib']} GiB of memory, and {', '.join(versions)}.\n"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("--results", type=Path, default=FOLDER)
    args = parser.parse_args()
    if not (results := read_all(args.results)):
        parser.error(f"{args.results} has no results: run `make bench`")
    machines = {describe(result) for result in results.values()}
    if len(machines) > 1:
        parser.error(f"the results come from different set-ups:\n{''.join(machines)}")

    texts = {name: markdown(result.figures) for name, result in results.items()}
    PAGE.write_text(fill(PAGE.read_text(), texts | {"machine": machines.pop()}))
    draw(results, PAGE.parent / "plots")


if __name__ == "__main__":
    main()
