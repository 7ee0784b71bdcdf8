"""Cutting a batch's rows into micro-batches, and those among tensor-parallel ranks."""

from collections.abc import Sequence
from itertools import pairwise


def micro_batches(tokens: int, count: int, request_starts: Sequence[int] | None) -> list[range]:
    """At most `count` runs of rows, as even as can be. Given `request_starts`, only cut there."""
    cuts = [tokens * index // count for index in range(1, count)]
    if request_starts is not None:
        allowed = [start for start in request_starts if 0 < start < tokens] or [0]
        cuts = [min(allowed, key=lambda start: abs(start - cut)) for cut in cuts]
    return [range(start, stop) for start, stop in pairwise(sorted({0, *cuts, tokens}))]


def shares(runs: Sequence[range], rank: int, ranks: int) -> list[range]:
    """One rank's part of each run. Between them, the ranks have every row once."""
    parts = (run[len(run) * rank // ranks : len(run) * (rank + 1) // ranks] for run in runs)
    return [part for part in parts if part]
