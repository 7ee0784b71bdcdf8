"""Cuts a prompt into stripes for a ring of engines, and forecasts when they will have computed it.

The arithmetic is that of an assembly line whose stations are the layers. A stripe is held up by the
slowest of three things: its own step, its load, and the stripe before it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay_core.step_times import StepTimes, Work
from kvrelay_core.stripes import Stripe

MAX_STRIPES = 64
"""The most stripes in one prompt. Each is a leg that carries the whole prompt."""
HOP_SECONDS = 0.01
"""From the announcement of one stripe to the first step of the next."""
TOKENIZE_SECONDS = 2e-6
"""For each token of the whole prompt, what a leg takes in its engine's API server."""


class Station(NamedTuple):
    """One engine of the ring."""

    times: StepTimes
    cached: int
    """How much of the prompt it has before its first stripe."""
    wire: float
    """The seconds that one token's KV takes to reach it from the engine before it."""


class StripeForecast(NamedTuple):
    seconds: float
    """Until the last stripe is computed."""
    longest_wait: float
    """The most that one step waits for its load."""
    pulled: list[int]
    """For each engine, the tokens that it pulls."""


def cut(new_tokens: int, engines: int, step_tokens: int, block_size: int) -> list[Stripe]:
    """The fewest stripes that fit a step each and give every engine equally many, or none if there
    is not a block for each engine."""
    blocks, most = math.ceil(new_tokens / block_size), step_tokens // block_size
    if blocks < engines or not most:
        return []
    rounds = min(math.ceil(blocks / (most * engines)), MAX_STRIPES // engines)
    count = min(rounds * engines, blocks)
    width = min(math.ceil(blocks / count), most, (blocks - 1) // (count - 1))
    return [Stripe(index, count, width * block_size) for index in range(count)]


def steps_seconds(times: StepTimes, start: int, stop: int, step_tokens: int) -> float:
    """What one engine takes for these tokens of a prompt."""
    steps = math.ceil((stop - start) / step_tokens)
    reading = times.per_context * (start + max(stop - step_tokens, start)) / 2
    return steps * (times.fixed + reading) + times.chunk_seconds(start, stop - start)


def forecast(
    ring: Sequence[Station], spans: Sequence[range], layers: int, step_tokens: int
) -> StripeForecast:
    """The stripes take turns on the ring, from its first engine on."""
    tokenizing = TOKENIZE_SECONDS * spans[-1].stop
    start = min(ring[0].cached, spans[0].stop)
    ended = steps_seconds(ring[0].times, start, spans[0].stop, step_tokens)
    last_step = max(start, spans[0].stop - step_tokens)
    begun = ended - steps_seconds(ring[0].times, last_step, spans[0].stop, step_tokens)
    first_layer = begun + (ended - begun) / layers
    held, free = [station.cached for station in ring], [0.0] * len(ring)
    held[0], free[0] = spans[0].stop, ended
    pulled, longest_wait = [0] * len(ring), 0.0
    for number, span in enumerate(spans[1:], 1):
        rounds, turn = divmod(number, len(ring))
        missing = max(span.start - held[turn], 0)
        step = ring[turn].times.seconds(Work().with_chunk(span.start, len(span)))
        wire = missing * ring[turn].wire
        begun = max(free[turn], begun + HOP_SECONDS, rounds * tokenizing)
        first_layer = max(begun, first_layer) + (wire + step) / layers
        unhindered = first_layer + max(step, wire) * (layers - 1) / layers
        ended = max(unhindered, ended + (wire + step) / layers)
        longest_wait = max(longest_wait, ended - begun - step)
        held[turn], free[turn] = span.stop, ended
        pulled[turn] += missing
    return StripeForecast(ended, longest_wait, pulled)
