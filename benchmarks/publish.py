"""Rewrite the tables and plots of docs/benchmarks.md from the results of the last run."""

import argparse
from pathlib import Path

from benchmarks.__main__ import BENCHMARKS
from benchmarks.gains import gains
from benchmarks.results import FOLDER, read_all
from benchmarks.tables import fill, markdown

PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"


def describe(result):
    machine = result.machine
    versions = [f"{name} {it}" for name, it in result.versions.items() if name != "commit"]
    gpu = f"one {machine['gpu']}, " if "gpu" in machine else ""
    return (
        f"Measured on {gpu}{machine['cores']} cores of {machine['cpu']} ({machine['vectors']}) "
        f"with {machine['memory_gib']} GiB of memory, and {', '.join(versions)}.\n"
    )


def rewritten(page, results):
    """The page names one set-up at its top. A table from another names its own."""
    machines = {describe(results[name]) for name in BENCHMARKS if name in results}
    if results.keys() >= set(BENCHMARKS) and len(machines) == 1:
        page = fill(page, {"machine": machines.pop()})
    texts = {name: markdown(result.figures) for name, result in results.items()}
    for name, result in results.items():
        if describe(result) not in page.partition("<!-- end -->")[0]:
            texts[name] += f"\n{describe(result)}"
    return fill(page, texts)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.publish", description=__doc__)
    parser.add_argument("--results", type=Path, default=FOLDER)
    args = parser.parse_args()
    if not (results := read_all(args.results)):
        parser.error(f"{args.results} has no results: run `make bench`")
    PAGE.write_text(rewritten(PAGE.read_text(), results))
    from benchmarks.plots import draw, draw_gains  # Only `make bench` installs what it needs.

    draw(results, PAGE.parent / "plots")
    draw_gains(gains(PAGE.read_text()), PAGE.parent / "plots" / "gains.png")


if __name__ == "__main__":
    main()
