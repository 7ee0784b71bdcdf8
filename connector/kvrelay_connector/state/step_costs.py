"""Fits the five costs of `StepTimes` to timed steps, of which a few may be timed far wrong."""

import numpy as np
from numpy.typing import NDArray

from kvrelay_core.step_times import Work

Vector = NDArray[np.float64]

TOO_SHORT = 1.5
"""A step that is predicted to take more than so many times as long as it did loses its weight."""
_REFITS = 2


def fit_costs(
    works: list[Work], seconds: list[float], weights: list[float]
) -> tuple[float, float, float, float, float]:
    """The costs with the least weighted, squared, relative error, of which none is negative.

    A step that was timed too long errs by at most all of its time, so it barely moves the fit. But
    one that was timed too short errs without bound. That happens under asynchronous scheduling, if
    launching a step takes as long as computing it: each is then timed as the one after it, and the
    last as next to nothing. So such a step's error is measured in a larger unit than its time.

    At least one step must have prompt tokens.
    """
    counts, timed = np.array([(1, *work) for work in works], dtype=float), np.array(seconds)
    costs = _least_squares(counts, timed, _first_units(works, timed), weights)
    for _ in range(_REFITS):
        units = timed * np.maximum(1, counts @ costs / timed / TOO_SHORT) ** 2
        costs = _least_squares(counts, timed, units, weights)
    fixed, stream, context, token, pair = costs.tolist()
    return fixed, stream, context, token, pair


def _first_units(works: list[Work], timed: Vector) -> Vector:
    """With no prediction yet, a step is doubted if it is among the quickest quarter of its peers.

    Steps with prompt tokens are peers, by their time and by their time per token. So are the rest.
    """
    tokens, least = np.array([work.tokens for work in works]), np.zeros(len(works))
    prompts = tokens > 0
    for peers in filter(np.any, (prompts, ~prompts)):
        least[peers] = _lower_quartile(timed[peers])
    least_by_tokens = tokens * _lower_quartile(timed[prompts] / tokens[prompts])
    units: Vector = np.max([timed, least, least_by_tokens], axis=0)
    return units


def _lower_quartile(values: Vector) -> float:
    return float(np.sort(values)[(len(values) - 1) // 4])


def _least_squares(counts: Vector, timed: Vector, units: Vector, weights: list[float]) -> Vector:
    factors = np.sqrt(weights) / units
    # Steps with one stream cannot tell its cost from the fixed one. Blaming the stream would keep
    # a second from ever being tried, so one more row says that streams cost little.
    rows = np.vstack([counts * factors[:, None], [0, 1 / units.min(), 0, 0, 0]])
    targets = np.append(timed * factors, 0)
    scales = np.linalg.norm(rows, axis=0)
    used, costs = scales > 0, np.zeros(len(scales))
    while True:
        costs[:] = 0
        costs[used] = np.linalg.lstsq(rows[:, used] / scales[used], targets, rcond=None)[0]
        if costs.min() >= 0:
            costs[used] /= scales[used]
            return costs
        used[costs.argmin()] = False
