"""Cuts a batch's rows into micro-batches, and divides those among tensor-parallel ranks."""

from collections.abc import Sequence
from itertools import pairwise


def micro_batches(tokens: int, count: int, request_starts: Sequence[int] | None) -> list[range]:
    """At most `count` ranges of rows, as even as possible.

    If `request_starts` is given, cuts fall only on those rows, so that no request is divided.
    """
    cuts = [tokens * index // count for index in range(1, count)]
    if request_starts is not None:
        allowed = [start for start in request_starts if 0 < start < tokens] or [0]
        cuts = [min(allowed, key=lambda start: abs(start - cut)) for cut in cuts]
    return [range(start, stop) for start, stop in pairwise(sorted({0, *cuts, tokens}))]


def rank_shares(ranges: Sequence[range], rank: int, ranks: int) -> list[range]:
    """One rank's part of each range. Together the ranks cover every row exactly once."""
    parts = (rows[len(rows) * rank // ranks : len(rows) * (rank + 1) // ranks] for rows in ranges)
    return [part for part in parts if part]
