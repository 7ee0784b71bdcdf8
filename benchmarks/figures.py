"""A benchmark's results."""

import math
import statistics
from dataclasses import dataclass
from itertools import pairwise


@dataclass(frozen=True)
class Figure:
    name: str
    unit: str
    samples: list
    at_most: float | None = None
    at_least: float | None = None
    every_sample: bool = False
    """Whether the target binds the worst sample, and not the median."""
    floor: float | None = None
    """The least that physics allows on this machine, whatever the software."""
    floor_margin: float = 0
    """How far above a floor that rules out the target the figure may be, before the run fails."""
    table: str = ""
    """Figures that share a table are named `row: column`, and are printed as a grid."""

    @property
    def median(self):
        return statistics.median(self.samples)

    @property
    def met(self):
        judged = self.samples if self.every_sample else [self.median]
        too_high = self.at_most is not None and max(judged) > self.at_most
        too_low = self.at_least is not None and min(judged) < self.at_least
        return not (too_high or too_low)

    @property
    def within_reach(self):
        return self.floor is None or self.at_most is None or self.floor <= self.at_most

    @property
    def fails(self):
        if self.within_reach:
            return not self.met
        return self.median > self.floor + self.floor_margin


def percent(name, ours, theirs, **options):
    """Each round's sample as a share of the same round's other sample."""
    shares = [100 * a / b for a, b in zip(ours, theirs, strict=True)]
    return Figure(name, "%", shares, **options)


def noise(*series):
    """In percent, how far from 100 the median ratio of two equal systems strays once in 20 runs.

    Each series is one system's rounds, so a round's ratio to the one before is such a ratio.
    """
    changes = [abs(later / earlier - 1) for rounds in series for earlier, later in pairwise(rounds)]
    # For a normal distribution: the deviation from the median change, then the median's error.
    deviation = 1.483 * statistics.median(changes)
    return 100 * 2 * 1.253 * deviation / math.sqrt(len(series[0]))
