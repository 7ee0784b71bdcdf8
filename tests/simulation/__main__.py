"""Run many seeds, or replay one with its transcript: `python -m tests.simulation --replay 7`."""

import argparse
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.world import World


def attempt(seed):
    try:
        return World(seed).run()
    except Exception as error:
        print(f"seed {seed}: {error!r}", flush=True)
        return Counter({"failed seeds": 1})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--replay", type=int, metavar="SEED")
    args = parser.parse_args()
    if args.replay is not None:
        print(dict(World(args.replay, show=print).run()))
        return
    with ProcessPoolExecutor() as processes:
        totals = sum(processes.map(attempt, range(args.seeds), chunksize=20), Counter())
    print(f"{args.seeds} seeds: {dict(totals)}")
    sys.exit(totals["failed seeds"] > 0)


if __name__ == "__main__":
    main()
