"""A simulated vLLM that takes steps, in which its prompts and streams slow each other."""

import asyncio
import math
import random
from collections import deque
from dataclasses import dataclass, field, replace
from statistics import NormalDist

from benchmarks.simulated.engine import Engine, Leg, Watcher
from kvrelay_connector.state.allowance import Allowance, Chunk
from kvrelay_connector.state.step_meter import MARGIN_RANK
from kvrelay_core.step_times import StepTimes, Work

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Hardware:
    times: StepTimes
    step_tokens: int
    slots: int
    memory: int
    """In tokens."""
    token_seconds: float
    """How long one token's KV is on the wire."""
    noise: float
    """The standard deviation of a step's time, as a share of it."""
    quantum: float = 0.0
    """Equal steps are simulated at once, up to this many seconds of them."""

    @property
    def measured(self):
        """What a connector would find."""
        margin = math.exp(NormalDist(0, self.noise).inv_cdf(MARGIN_RANK))
        return replace(self.times, margin=margin, step_margin=margin)


@dataclass(eq=False)
class _Run:
    """A leg as the engine's scheduler has it."""

    leg: Leg
    end: int
    output: int
    """The tokens that it has yet to write after its first."""
    watcher: Watcher
    computed: int | None = None
    """None until it is scheduled."""
    prefilled: asyncio.Future = field(default_factory=asyncio.Future)
    written: asyncio.Future = field(default_factory=asyncio.Future)
    gaps: list = field(default_factory=list)

    def rest(self, start):
        return Chunk(start, self.end - start, answers=bool(self.output))


class SteppingEngine(Engine):
    """Each step takes its streams, then the prompts that have begun, then those that wait. With a
    `token_gap`, it is paced by the connector's own `Allowance`."""

    def configure(self, hardware, token_gap=0.0):
        self.hardware, self._token_gap, self._measured = hardware, token_gap, hardware.measured
        self._allowance, self._random = Allowance(), random.Random(0)
        self._waiting, self._prompts, self._streams = deque(), [], []
        self._answers, self._stepping = {}, None
        return self

    async def compute(self, leg, tokens, watcher=None):
        await self._add(_Run(leg, tokens, 0, watcher or Watcher())).prefilled

    async def begin_answer(self, leg, *, pulled):
        tokens = leg.prompt.tokens
        run = self._answers[leg] = _Run(leg, tokens, leg.prompt.output - 1, Watcher())
        run.computed = tokens - 1 if pulled else None
        await self._add(run).prefilled

    async def write_answer(self, leg):
        """Return the gaps between its tokens."""
        leg.hold(leg.prompt.tokens + leg.prompt.output)
        run = self._answers.pop(leg)
        if run.output:
            await run.written
        return run.gaps

    def progressed(self, tokens_left):
        """After each step, this takes the tokens left of the prompts that it is to answer."""

    def _add(self, run):
        # As in vLLM, a request that has pulled its KV goes before those that hold none.
        (self._waiting.append if run.computed is None else self._waiting.appendleft)(run)
        self._stepping = self._stepping or asyncio.create_task(self._take_steps())
        return run

    async def _take_steps(self):
        while self._waiting or self._prompts or self._streams:
            work = Work(len(self._streams), sum(run.computed for run in self._streams))
            if not (chunks := self._schedule(work)) and not self._streams:
                await asyncio.sleep(_POLL_SECONDS)  # Transfers hold its memory.
                continue
            for run, tokens in chunks:
                work = work.with_chunk(run.computed, tokens)
            seconds = self.hardware.times.seconds(work)
            seconds *= self._random.lognormvariate(0, self.hardware.noise)
            limits = [run.output for run in self._streams]
            limits += [(run.end - run.computed) // tokens for run, tokens in chunks]
            steps = max(1, min(int(self.hardware.quantum / seconds), *limits))
            for run, tokens in chunks:
                run.watcher.began(run.computed + steps * tokens, steps * work.tokens)
            await asyncio.sleep(steps * seconds)
            self._advance(chunks, steps, seconds)
            await asyncio.sleep(0)  # For what has ended to release its memory.
        self._stepping = None

    def _schedule(self, streams):
        """The prompts of the next step, each with its tokens."""
        allowance, chunks = self._allowance, []
        budget = self.hardware.step_tokens - streams.streams
        begun = [run.rest(run.computed) for run in self._prompts]
        allowance.plan(self._measured, self._token_gap, streams, begun)

        def take(run):
            nonlocal budget
            if (tokens := min(run.end - run.computed, allowance.each or budget, budget)) > 0:
                chunks.append((run, tokens))
                budget -= tokens

        for run in self._prompts:
            take(run)
        for run in list(self._waiting):
            if budget <= 0 or len(self._prompts) + len(self._streams) >= self.hardware.slots:
                break
            start = run.leg.find(run.end - 1) if run.computed is None else run.computed
            if not allowance.admits(run.rest(start)):
                continue
            if run.computed is None and not self._has_room(run.end - start):
                break
            run.computed = start
            run.leg.hold(run.end)
            self.computed += run.end - start
            self._waiting.remove(run)
            self._prompts.append(run)
            take(run)
        allowance.step_scheduled()
        return chunks

    def _has_room(self, tokens):
        cache = self.cache
        return cache.held_tokens + tokens <= cache.capacity or not (self._prompts or self._streams)

    def _advance(self, chunks, steps, seconds):
        gaps = [seconds] * steps
        for run in list(self._streams):
            run.gaps += gaps
            run.computed, run.output = run.computed + steps, run.output - steps
            if not run.output:
                self._streams.remove(run)
                run.written.set_result(None)
        for run, tokens in chunks:
            run.computed += steps * tokens
            run.watcher.ended(steps * seconds)
            if run.computed == run.end:
                self._prompts.remove(run)
                self._streams += [run] * bool(run.output)
                run.prefilled.set_result(None)
        legs = ((run.leg.request_id, run.end - run.computed) for run, _ in chunks)
        self.progressed({name: left for name, left in legs if name})
