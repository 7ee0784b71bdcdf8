"""How long an engine's step takes, and so how many prompt tokens fit between two of a stream's.

The connector measures this and paces its engine by it. The control plane forecasts by the same
arithmetic, so that the two agree.
"""

import math
from dataclasses import asdict, dataclass, fields
from typing import NamedTuple, Self

from kvrelay.v1 import types_pb2 as pb

LEAST_PROMPT_SHARE = 0.1
"""Prompts always get this share of the time that a step has for work, lest streams starve them."""
LEAST_WORK_SHARE = 0.4
"""However noisy an engine is, it works for this share of the gap that its fixed time leaves."""
CUSHION, CUSHION_FROM = 0.1, 1.5
"""Of a budget's part beyond this many fixed times, this share is left unused. Steps that long lose
next to no throughput by it, and a short answer then misses the gap far less often."""
_LEAST_TOKEN_SECONDS, _MOST_SECONDS = 1e-7, 1e4


class Work(NamedTuple):
    """What one step computes. Each count has the cost of that name in `StepTimes`."""

    streams: float = 0
    context: float = 0
    tokens: float = 0
    pairs: float = 0

    def with_chunk(self, start: float, tokens: float) -> "Work":
        """This work, and so many tokens of a prompt from `start` on."""
        pairs = self.pairs + tokens * (start + tokens / 2)
        return Work(self.streams, self.context + start, self.tokens + tokens, pairs)


@dataclass(frozen=True, slots=True)
class StepTimes:
    """`kvrelay.v1.StepTimes`, which explains each field."""

    fixed: float = 0.0
    per_stream: float = 0.0
    per_context: float = 0.0
    per_token: float = 0.0
    per_pair: float = 0.0
    margin: float = 1.0
    stream_context: int = 0
    step_margin: float = 1.0

    def seconds(self, work: Work) -> float:
        streams = self.per_stream * work.streams + self.per_context * work.context
        return self.fixed + streams + self.per_token * work.tokens + self.per_pair * work.pairs

    def chunk_seconds(self, start: float, tokens: float) -> float:
        """What so many tokens of a prompt, from `start` on, add to a step."""
        return tokens * (self._token_seconds(start) + self.per_pair * tokens / 2)

    def budget(self, token_gap: float, margin: float) -> float:
        """How long a step may be predicted to take, if nearly every step is to keep to the gap."""
        most = token_gap / margin
        return most - CUSHION * max(0.0, most - CUSHION_FROM * self.fixed) if most else math.inf

    def allowance(self, token_gap: float, streams: Work, start: float, drift: float = 1) -> float:
        """How many tokens of a prompt, from `start` on, fit in a step beside its `streams`.

        Streams last, so they must allow for the engine's slow spells. Prompts need not: they follow
        its `drift`, which is its latest steps' times over their predictions.
        """
        if not token_gap:
            return math.inf
        taken = self.seconds(streams) + self.per_context * start
        budget = self.budget(token_gap, drift * self.step_margin)
        for_work = self._for_work(token_gap) if self.can_keep(token_gap, streams) else taken
        spare, first = (
            max(budget - taken, LEAST_PROMPT_SHARE * for_work),
            self._token_seconds(start),
        )
        # This solves `chunk_seconds` for the tokens.
        return 2 * spare / (first + math.sqrt(first**2 + 2 * self.per_pair * spare))

    def can_keep(self, token_gap: float, streams: Work) -> bool:
        """Whether the engine could keep to the gap with just one of these streams."""
        one = Work(1, streams.context / (streams.streams or 1))
        return self.seconds(one) < token_gap

    def fullness(self, token_gap: float, streams: Work) -> float:
        """The share that these streams take of the time that a step has for work.

        An engine that cannot keep to the gap at all is never full, or it could serve nothing.
        """
        if not self.can_keep(token_gap, streams):
            return 0.0
        return (self.seconds(streams) - self.fixed) / self._for_work(token_gap)

    def _for_work(self, token_gap: float) -> float:
        spare = self.budget(token_gap, self.margin) - self.fixed
        return max(spare, LEAST_WORK_SHARE * (token_gap - self.fixed))

    def _token_seconds(self, start: float) -> float:
        return max(self.per_token + self.per_pair * start, _LEAST_TOKEN_SECONDS)

    def to_proto(self) -> pb.StepTimes:
        return pb.StepTimes(**asdict(self))

    @classmethod
    def from_proto(cls, times: pb.StepTimes) -> Self | None:
        """None if a value is out of range, or not a number."""
        found = cls(*(getattr(times, field.name) for field in fields(cls)))
        costs = found.fixed, found.per_stream, found.per_context, found.per_token, found.per_pair
        has_margins = all(1 <= margin < 10 for margin in (found.margin, found.step_margin))
        return found if has_margins and all(0 <= it < _MOST_SECONDS for it in costs) else None
