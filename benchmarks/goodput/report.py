"""What the rounds of the goodput benchmark have measured, as figures beside their targets."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from benchmarks.figures import Figure
from benchmarks.goodput.cells import GAPS, MIXES

OURS, REPLICAS, SPLIT = "kvrelay", "two replicas", "a fixed split"
TURNS = "engines that take turns"
SHIFT = "a mix that shifts"
RATES = "Requests a second"
RATIO = f"Goodput of {OURS}, beside {REPLICAS}"


def _by_cell_and_system():
    return defaultdict(lambda: defaultdict(list))


@dataclass
class Samples:
    """Each list has one for each round, or for each cell of each round."""

    steps: list = field(default_factory=list)
    first_tokens: list = field(default_factory=list)
    settings: dict = field(default_factory=dict)
    goodput: dict = field(default_factory=_by_cell_and_system)
    simulated: dict = field(default_factory=_by_cell_and_system)
    errors: dict = field(default_factory=lambda: defaultdict(list))
    overload: list = field(default_factory=list)
    relaying: dict = field(default_factory=_by_cell_and_system)
    """CPU seconds for a request outside the engines, in each trial."""


def figures(samples):
    def grid(table, unit, values, **target):
        return [
            Figure(f"{mix}: {gap} gap", unit, values((mix, gap)), table=table, **target)
            for mix in MIXES
            for gap in GAPS
        ]

    def ratios(cell, other=REPLICAS):
        return _over(samples.goodput[cell][OURS], samples.goodput[cell][other])

    def ranked(name, gap, rank, at_least):
        by_mix = sorted((ratios((mix, gap)) for mix in MIXES), key=statistics.median, reverse=True)
        return Figure(f"at the {gap} gap, {name} mix", "times", by_mix[rank], at_least=at_least)

    def simulated(system):
        return lambda cell: _over(samples.simulated[cell][system], samples.goodput[cell][system])

    def relaying(mix, system):
        times = [1000 * it for gap in GAPS for it in samples.relaying[mix, gap][system]]
        return Figure(f"{mix}: {system}", "ms", times, table="CPU a request outside the engines")

    def without_transfers(cell):
        return _over(samples.simulated[cell][TURNS], samples.simulated[cell][OURS])

    errors = [100 * error for its in samples.errors.values() for error in its]
    peak, fairness = zip(*samples.overload, strict=True)
    return [
        *grid(RATIO, "times", ratios, at_least=0.95),
        ranked("the best", "tight", 0, 1.9),
        ranked("the second best", "tight", 1, 1.3),
        ranked("the second best", "middle", 1, 1.1),
        *(
            Figure(f"{SHIFT}, beside {other}", "times", ratios(SHIFT, other), at_least=1.1)
            for other in (REPLICAS, SPLIT)
        ),
        Figure(
            "at three times its goodput, requests in time beside the peak",
            "times",
            list(peak),
            at_least=0.9,
        ),
        Figure(
            "at that load, the longest third in time beside the rest",
            "times",
            list(fairness),
            at_least=0.5,
        ),
        Figure("median error of the first token's forecast, by cell", "%", errors, at_most=20),
        Figure("a step of one stream", "ms", [1000 * step for step in samples.steps]),
        Figure("the first token objective", "s", samples.first_tokens),
        *grid(f"{RATES}, {OURS}", "", lambda cell: samples.goodput[cell][OURS]),
        *grid(f"{RATES}, {REPLICAS}", "", lambda cell: samples.goodput[cell][REPLICAS]),
        *(relaying(mix, system) for mix in MIXES for system in (OURS, REPLICAS)),
        *grid("The replicas' best tokens a step", "", lambda cell: [samples.settings[cell][0]]),
        *grid(f"Simulated goodput beside the real, {OURS}", "times", simulated(OURS)),
        *grid(f"Simulated goodput beside the real, {REPLICAS}", "times", simulated(REPLICAS)),
        *grid(f"Simulated: {TURNS} and move no KV, beside {OURS}", "times", without_transfers),
    ]


def _over(above, below):
    """A goodput is 0 if no rate that was tried passed."""
    return [a / b if b else math.inf if a else 1.0 for a, b in zip(above, below, strict=True)]
