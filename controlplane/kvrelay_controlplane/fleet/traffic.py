"""What each model's recent requests have been like, and how they have fared."""

import math
import statistics
from collections import Counter, deque
from dataclasses import dataclass, field
from enum import StrEnum

FIRST_OUTPUT_TOKENS = 64
"""How long answers are taken to be until one has ended. Too short errs towards refusing none."""
OVERLOADED_SHARE = 0.2
"""A model is overloaded while more than this share of its recent requests are refused."""
_MEMORY = 32
"""Averages are over about this many requests."""
_MOST_BIAS = 1.5
_SPREAD_OF_RANDOM_ENDS = 2 / math.e
_LONG_DECAY = 1 - 1 / 512
"""With this, about one prompt in sixteen is longer than `long_prefill`."""


class Outcome(StrEnum):
    """The values are public, as metric labels and as fields of `Attainment`."""

    MET = "met"
    LATE_FIRST_TOKEN = "late_first_token"
    WIDE_TOKEN_GAP = "wide_token_gap"
    REFUSED = "refused"


@dataclass(slots=True)
class ModelTraffic:
    output_tokens: float = FIRST_OUTPUT_TOKENS
    """The mean length of an answer."""
    output_spread: float = 0.0
    """How far from that a length is on average."""
    overhead: float = 0.0
    """What first tokens typically take beyond the engines' steps: parsing, tokenizing and hops."""
    wait_bias: float = 1.0
    """How many times as long as forecast the recent long waits have been."""
    long_prefill: float = 0.0
    """The seconds that the longest of the recent prompts would take on an idle engine."""
    refused_share: float = 0.0
    returning_share: float = 1.0
    """The share of prompts of which some engine had a prefix cached."""
    offered_prefill: float = 0.0
    """The sum of those seconds over all prompts so far, whether admitted or refused."""
    end_interval: float = 0.0
    """The mean time between the ends of two requests, while others have been waiting for room."""
    spare_prefill: str = ""
    """The prefill instance that was last given a stream. Keeping to it spares the others."""
    outcomes: Counter[Outcome] = field(default_factory=Counter)
    _overheads: deque[float] = field(default_factory=lambda: deque([0.0], maxlen=15))
    _wait_biases: deque[float] = field(default_factory=lambda: deque([1.0] * 15, maxlen=15))
    _outputs: int = 0
    _last_end: float = math.inf

    @property
    def is_overloaded(self) -> bool:
        return self.refused_share > OVERLOADED_SHARE

    @property
    def regularity(self) -> float:
        """1 if all answers are equally long, and 0 if a stream's age says nothing of its end."""
        return max(0.0, 1 - self.output_spread / self.output_tokens / _SPREAD_OF_RANDOM_ENDS)

    def note_answer(self, prefill_seconds: float, *, refused: bool) -> None:
        self.offered_prefill += prefill_seconds
        self.long_prefill = max(prefill_seconds, self.long_prefill * _LONG_DECAY)
        self.refused_share += (refused - self.refused_share) / _MEMORY

    def note_prompt(self, *, has_cached_prefix: bool) -> None:
        self.returning_share += (has_cached_prefix - self.returning_share) / _MEMORY

    def note_output(self, tokens: float) -> None:
        self._outputs += 1
        memory = min(self._outputs, _MEMORY)
        self.output_tokens += (max(tokens, 1) - self.output_tokens) / memory
        self.output_spread += (abs(tokens - self.output_tokens) - self.output_spread) / memory

    def note_overhead(self, seconds: float) -> None:
        self._overheads.append(seconds)
        self.overhead = max(0.0, statistics.median_low(self._overheads))

    def note_wait(self, seconds: float, forecast: float) -> None:
        self._wait_biases.append(min(max(seconds / forecast, 1 / _MOST_BIAS), _MOST_BIAS))
        self.wait_bias = statistics.median(self._wait_biases)

    def note_end(self, now: float, *, others_wait: bool) -> None:
        if now >= self._last_end:
            self.end_interval += (now - self._last_end - self.end_interval) / 8
        self._last_end = now if others_wait else math.inf


class Traffic(dict[str, ModelTraffic]):
    """By the name of an engine's own model, so clients' names for it add no entries."""

    def __missing__(self, model: str) -> ModelTraffic:
        return self.setdefault(model, ModelTraffic())
