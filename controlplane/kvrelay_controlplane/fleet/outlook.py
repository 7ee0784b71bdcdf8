"""Forecasts one engine's steps: how many streams it will have, and what they leave for prompts."""

import itertools
import math

from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account
from kvrelay_controlplane.fleet.traffic import ModelTraffic
from kvrelay_core.step_times import StepTimes, Work

_PROGRESS_SECONDS = 0.1
"""An engine reports its progress on a prompt after each step, but at most this often."""
_INSTANT = 1e-6


class Outlook:
    """Holds for one instant. `traffic` says how long its streams are."""

    def __init__(
        self,
        now: float,
        instance: Instance,
        account: Account,
        times: StepTimes,
        traffic: ModelTraffic,
    ) -> None:
        self._now, self._instance, self._account = now, instance, account
        self._times, self._traffic, self._gap = times, traffic, instance.objectives.token_gap
        self.streaming = len(account.streaming)
        prompts = account.blocks * instance.block_size / (len(account.claims) or 1)
        self._context = max(times.stream_context, prompts)
        """A typical stream's tokens. The ledger knows of new prompts, and the engine of outputs."""
        share = times.fullness(self._gap, self._streams(1))
        self.capacity = min(
            instance.slots, max(1, math.floor(1 / share)) if share else instance.slots
        )
        """The most streams that it runs at once, for want of slots or of time in its steps."""
        self._due = max(account.last_due - now, _INSTANT)
        """The streams that have yet to begin will do so within this many seconds."""
        step = self.step_seconds(self.streaming)
        if account.pending_tokens:
            step += times.chunk_seconds(
                0, min(self._tokens(self._streams(1), 0), account.pending_tokens)
            )
        self.life = max(traffic.output_tokens * step, _INSTANT)
        """How many seconds a stream lasts there."""

    def streams_at(self, seconds: float) -> float:
        """How many of the admitted requests are expected to be streaming that much later."""
        account, life, due = self._account, self.life, self._due
        lasting = self.streaming * math.exp(-seconds / life)
        begun = min(seconds, due)
        share = life / due * -math.expm1(-begun / life) * math.exp((begun - seconds) / life)
        return min(lasting + (account.streams - self.streaming) * share, self.capacity)

    def step_seconds(self, streams: float) -> float:
        return self._times.seconds(self._streams(streams))

    @property
    def pacing_loss(self) -> float:
        """The share of its time that goes to the fixed cost of more steps, once it has a stream."""
        times, stream = self._times, self._streams(1)
        paced, full = (
            times.seconds(stream.with_chunk(0, tokens))
            for tokens in (self._tokens(stream, 0), self._instance.step_tokens)
        )
        return max(0.0, times.fixed / paced - times.fixed / full) if times.fixed else 0.0

    def prompt_speed(self, start: float) -> float:
        """Prompt tokens a second, at `start` in a prompt, while it works off those that it has.

        An engine that has requests to answer is likely to get more, and so to keep some stream.
        """
        beside = (self.streaming + self.streams_at(self._due)) / 2
        return self.speed(max(min(beside, self.capacity - 1), bool(self._account.streams)), start)

    def speed(self, streams: float, start: float) -> float:
        """The same beside so many streams on average."""
        if streams >= 1:
            return self._speed(self._streams(streams), start)
        paced = self._speed(self._streams(1), start) if streams else 0.0
        return streams * paced + (1 - streams) * self._speed(Work(), start)

    def prompt_wait(self) -> float:
        """The seconds until it has computed the prompts that it has."""
        if not (account := self._account).pending_tokens:
            return 0.0
        speed = self.prompt_speed(account.pending_pairs / account.pending_tokens)
        step = self._gap if self._gap and account.streaming else self._instance.step_tokens / speed
        unreported = min(self._now - account.progressed, step + _PROGRESS_SECONDS)
        return max(0.0, account.pending_tokens / speed - unreported)

    def stream_wait(self, tokens: int) -> float:
        """The seconds until enough of its requests have ended for one of this length to stream.

        Until then it runs at its capacity, and also computes their prompts.
        """
        account, capacity = self._account, self.capacity
        # A long context takes the time of several typical streams.
        own = self._times.fullness(self._gap, Work(1, tokens)) * capacity
        excess = min(account.streams + max(1, round(own)) - capacity, account.streams)
        if excess <= 0:
            return 0.0
        prompts = self._times.seconds(Work(0, 0, account.pending_tokens, account.pending_pairs))
        each_prompt = (prompts - self._times.fixed) / max(account.streams - self.streaming, 1)
        life = self._traffic.output_tokens * self.step_seconds(capacity) + capacity * each_prompt
        at_random = excess * life / capacity
        # If all answers are equally long, streams end in the order in which they began.
        rounds, place = divmod(excess - 1, capacity)
        began = next(itertools.islice(account.streaming.values(), place, None), self._now)
        in_order = max(0.0, began + life - self._now) + rounds * life
        return at_random + self._traffic.regularity * (in_order - at_random)

    def _streams(self, count: float) -> Work:
        return Work(count, count * self._context)

    def _tokens(self, streams: Work, start: float) -> float:
        """How many prompt tokens a step takes beside these streams."""
        allowed = self._times.allowance(self._gap, streams, start) if streams.streams else math.inf
        return max(min(self._instance.step_tokens - streams.streams, allowed), 1)

    def _speed(self, streams: Work, middle: float) -> float:
        tokens = self._tokens(streams, middle)
        start = max(0.0, middle - tokens / 2)
        return tokens / max(self._times.seconds(streams.with_chunk(start, tokens)), _INSTANT)
