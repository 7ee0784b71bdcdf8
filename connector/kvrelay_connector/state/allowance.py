"""Decides what an engine's next step has time for, under a token gap objective.

vLLM can be told the most tokens that *each* prompt gets in a step, but not how many all get
together. So the allowance is divided among the prompts that have begun, and a waiting prompt is
held back until there is room for it. That keeps them first come, first served.

Streams take time too. A request whose stream would be one too many waits as it would for a slot,
since it would widen the gaps of all the others.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay_core.step_times import StepTimes, Work

_ROUNDING = 1.001


class Chunk(NamedTuple):
    """What is left of a prompt."""

    start: int
    tokens: int
    answers: bool = True
    """Whether a stream follows it."""


class Allowance:
    """Call `plan` before each step, and `admits` for each request that could begin in it."""

    def __init__(self, least: int = 1) -> None:
        """`least` is the fewest tokens with which a request can advance."""
        self.each = 0
        """The most tokens that one prompt gets in the next step, or 0 for no limit."""
        self._least = least
        self._times, self._token_gap = StepTimes(), 0.0
        self._drift = 1.0
        self._spare = math.inf
        """The seconds of that step which no prompt has taken."""
        self._streams = Work()
        """The streams that there will be once all that has begun is computed or loaded."""
        self._is_full = False
        """Whether a request waits for a stream to end. No later one may overtake it."""
        self._held: Chunk | None = None
        """The first prompt that is held back for want of time."""
        self._expected: Chunk | None = None
        """That of the last step, for which the next keeps room."""

    def step_scheduled(self) -> None:
        self._expected, self._held = self._held, None

    def plan(
        self,
        times: StepTimes | None,
        token_gap: float,
        streams: Work,
        begun: Sequence[Chunk],
        loading: Sequence[Chunk] = (),
        drift: float = 1.0,
    ) -> None:
        self._times, self._token_gap = times or StepTimes(), token_gap if times else 0.0
        self.each, self._spare, self._streams, self._is_full = 0, math.inf, streams, False
        for chunk in (*begun, *loading):
            self._streams = self._with_stream(chunk)
        if not (self._token_gap and streams.streams):
            return
        chunks, self._drift = list(begun), drift
        if self._expected and sum(chunk.tokens for chunk in begun) < self._tokens(streams, begun):
            chunks.append(self._expected)
        tokens = self._tokens(streams, chunks)
        self.each = max(_fair_share(tokens, [chunk.tokens for chunk in chunks]), self._least)
        whole = self._times.chunk_seconds(_deepest(chunks), max(tokens, self._least))
        self._spare = whole - sum(map(self._seconds, begun))

    def admits(self, chunk: Chunk, *, loads: bool = False) -> bool:
        """A request that `loads` its prompt, or has one token left, needs no time for it."""
        if not self._token_gap:
            return True
        streams = self._with_stream(chunk)
        if chunk.answers and self._streams.streams:
            self._is_full = self._is_full or self._times.fullness(self._token_gap, streams) > 1
            if self._is_full:
                return False
        seconds = 0.0 if loads or chunk.tokens <= 1 else self._seconds(chunk)
        if seconds > max(self._spare, 0) * _ROUNDING:
            self._held = self._held or chunk
            return False
        self._streams, self._spare = streams, self._spare - seconds
        if seconds and chunk.tokens > self.each:
            self._spare = 0.0  # A prompt that began beside it would take half of its later steps.
        return True

    def _with_stream(self, chunk: Chunk) -> Work:
        if not chunk.answers:
            return self._streams
        return Work(self._streams.streams + 1, self._streams.context + chunk.start + chunk.tokens)

    def _tokens(self, streams: Work, chunks: Sequence[Chunk]) -> int:
        """A token costs more the deeper it lies in its prompt, so all count as the deepest."""
        return int(self._times.allowance(self._token_gap, streams, _deepest(chunks), self._drift))

    def _seconds(self, chunk: Chunk) -> float:
        return self._times.chunk_seconds(chunk.start, min(chunk.tokens, self.each))


def _deepest(chunks: Sequence[Chunk]) -> int:
    return max((chunk.start for chunk in chunks), default=0)


def _fair_share(tokens: int, needs: list[int]) -> int:
    """The highest limit for each under which all needs together take no more than `tokens`.

    If they leave some over, the limit is no more than would also let one more prompt begin.
    """
    for served, need in enumerate(sorted(needs)):
        if need > (share := tokens // (len(needs) - served)):
            return share
        tokens -= need
    return max([*needs, tokens])
