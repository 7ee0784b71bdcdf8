"""The loads and the objectives by which goodput is measured, on real and on simulated engines."""

import itertools
import math
import random
from dataclasses import dataclass
from typing import NamedTuple

ATTAINMENT = 0.9
GAP_RANK = 0.95
MAX_TRIALS = 7
GAPS = {"tight": 1.5, "middle": 3, "loose": 15}
"""Each token gap objective, in the steps of an engine that has one stream."""
FIRST_TOKEN = 6
"""The first token objective of every cell, in an idle engine's times for the longest prompt."""


@dataclass(frozen=True)
class Mix:
    shortest: int
    longest: int
    output: int


MIXES = {
    "prefill-heavy": Mix(200, 1100, 24),
    "balanced": Mix(100, 500, 64),
    "decode-heavy": Mix(32, 160, 128),
}
LONGEST = max(mix.longest for mix in MIXES.values())


class Objectives(NamedTuple):
    first_token: float
    token_gap: float


class Arrival(NamedTuple):
    time: float
    tokens: int
    output: int


class Served(NamedTuple):
    """What became of one request. `first_token` is infinite if it was refused or given up."""

    tokens: int
    first_token: float = math.inf
    token_gap: float = 0.0
    mean_gap: float = 0.0

    def meets(self, objectives):
        return self.first_token <= objectives.first_token and self.token_gap <= objectives.token_gap


def p95(times):
    return sorted(times)[math.ceil(GAP_RANK * len(times)) - 1] if times else 0.0


def attainment(served, objectives):
    return sum(each.meets(objectives) for each in served) / len(served)


def arrivals(mix, rate, seconds, seed, start=0.0):
    """Random arrivals, with prompts of uniform length.

    Pauses and lengths are evenly spaced quantiles in random order. So every trial has the mean rate
    and length that it is meant to have, and a short one is far less noisy than independent draws.
    """
    rng, count = random.Random(seed), max(2, round(rate * seconds))

    def quantiles():
        return [(place + 0.5) / count for place in rng.sample(range(count), count)]

    times = itertools.accumulate(-math.log(1 - share) / rate for share in quantiles())
    lengths = [round(mix.shortest + share * (mix.longest - mix.shortest)) for share in quantiles()]
    return [Arrival(start + time, n, mix.output) for time, n in zip(times, lengths, strict=True)]


class Search:
    """Looks for the highest rate at which enough requests meet their objectives.

    Try its `rate` and `note` the attainment, until it `is_done`.
    """

    def __init__(self, guess, step=1.15, bisections=1):
        self.rate, self.trials = guess, {}
        self._step, self._bisections = step, bisections

    @property
    def is_done(self):
        return self._bisections < 0 or len(self.trials) >= MAX_TRIALS

    def note(self, attained):
        self.trials[self.rate] = attained
        low, high = self._bracket()
        if low and high:
            self.rate, self._bisections = math.sqrt(low * high), self._bisections - 1
        else:
            self.rate *= self._step if low else 1 / self._step
            self._step *= 1.05

    @property
    def goodput(self):
        """Interpolated between the highest rate that passed and the next. 0 if none passed."""
        low, high = self._bracket()
        if not (low and high):
            return low
        share = (self.trials[low] - ATTAINMENT) / (self.trials[low] - self.trials[high])
        return low + share * (high - low)

    @property
    def failing_rate(self):
        """The next above the highest that passed, or 0 if there is none."""
        return self._bracket()[1]

    def _bracket(self):
        low = max((rate for rate, it in self.trials.items() if it >= ATTAINMENT), default=0)
        return low, min((rate for rate in self.trials if rate > low), default=0)


def find_goodput(attain, guess, **options):
    search = Search(guess, **options)
    while not search.is_done:
        search.note(attain(search.rate))
    return search.goodput
