"""Fits the five costs of `StepTimes` to timed steps, of which a few may be timed far wrong."""

import numpy as np
from numpy.typing import NDArray

from kvrelay_core.step_times import Work

Vector = NDArray[np.float64]

TOO_SHORT = 1.5
"""A step seems too short if it should have taken more than so many times as long."""
LITTLE_CONTEXT = 4096
"""One step still counts as smaller than another if it has up to so many more tokens of context."""
_FITS = 3


def fit_costs(
    works: list[Work], seconds: list[float], weights: list[float]
) -> tuple[float, float, float, float, float]:
    """The costs with the least weighted, squared, relative error, of which none is negative.

    A step that was timed too long errs by at most all of its time, so it barely moves the fit. But
    one that was timed too short errs without bound. That happens under asynchronous scheduling, if
    launching a step takes as long as computing it: each is then timed as the one after it, and the
    last as next to nothing. So a step is doubtful if a smaller one took much longer, though the
    fault may be that one's. A doubtful step's error is divided by more than its own time: first by
    what the median step suggests for it, and then by more, the further it is below the fit.

    At least one step must have prompt tokens.
    """
    counts, timed = np.array([(1, *work) for work in works], dtype=float), np.array(seconds)
    _, streams, context, tokens, _ = counts.T
    doubtful = _quicker_than_a_smaller_step(timed, streams + tokens, context)
    usual_per_token = np.median(timed[tokens > 0] / tokens[tokens > 0])
    units = np.maximum(timed, np.maximum(np.median(timed), tokens * usual_per_token))
    for _ in range(_FITS):
        costs = _least_squares(counts, timed, np.where(doubtful, units, timed), weights)
        units = timed * np.maximum(1, counts @ costs / timed / TOO_SHORT) ** 2
    fixed, per_stream, per_context, per_token, per_pair = costs.tolist()
    return fixed, per_stream, per_context, per_token, per_pair


def _quicker_than_a_smaller_step(
    timed: Vector, batch: Vector, context: Vector
) -> NDArray[np.bool_]:
    """For each step, whether one with no more tokens, and little more context, took much longer.

    Being quicker than predicted is no such evidence. The five costs only approximate an engine, so
    a fit to many short prompts can overrate a long one that was timed rightly.
    """
    smaller = (batch <= batch[:, None]) & (context <= context[:, None] + LITTLE_CONTEXT)
    slower = timed > TOO_SHORT * timed[:, None]
    return np.asarray((smaller & slower).any(axis=1))


def _least_squares(counts: Vector, timed: Vector, units: Vector, weights: list[float]) -> Vector:
    """Each step's error is divided by its entry in `units`, which are seconds."""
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
