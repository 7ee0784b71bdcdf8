"""Simulated engines that take steps: under kvrelay's control plane, or behind a router."""

import itertools
from collections import defaultdict
from dataclasses import replace
from functools import partial

from benchmarks.agent_trace import BLOCK
from benchmarks.goodput.cells import Served, attainment, find_goodput, p95
from benchmarks.goodput.report import OURS, REPLICAS, TURNS
from benchmarks.simulated.clock import now
from benchmarks.simulated.engine import Cache, Leg
from benchmarks.simulated.fleet import Fleet
from benchmarks.simulated.instance import Instance
from benchmarks.simulated.planned import PlannedFleet
from benchmarks.simulated.stepping import SteppingEngine
from benchmarks.simulated.traffic import Extent, Prompt
from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.state.step_reports import StepReports
from kvrelay_controlplane.base.effects import FirstTokenTimed

CACHE_THRESHOLD, MOST_IMBALANCE = 0.3, 3
"""As vllm-router's cache-aware policy does, the router keeps a prompt with the replica that has
been sent this share of it, unless that one has so many more requests than the least busy."""
COMMON = 3
"""Unlike that policy, it ignores a prefix that so many replicas have, such as a system prompt.
Following that would send every new conversation to the same replica."""


PAIR = [types.ROLE_PREFILL, types.ROLE_DECODE]
STEP_SHARES = (0.55, 0.7, 0.85)
"""The replicas try steps whose prompt tokens would take these shares of the gap's spare time."""


def predict(hardware, objectives, load):
    """The goodput of each system on two engines, and the replicas' best step.

    `load` gives the arrivals at a rate.
    """

    def goodput(new_fleet, guess):
        def attain(rate):
            return attainment(new_fleet().replay(prompts_of(load(rate))).served, objectives)

        return find_goodput(attain, guess, step=1.4, bisections=2)

    steps = step_choices(hardware, objectives.token_gap, context=300)
    theirs, step = max((goodput(partial(Replicas, hardware, 2, it), 3), it) for it in steps)
    ours = goodput(partial(Kvrelay, hardware, PAIR, objectives), 3)
    turns = goodput(partial(TakingTurns, hardware, [types.ROLE_BOTH] * 2, objectives), 3)
    return {OURS: ours, REPLICAS: theirs, TURNS: turns}, step


def step_choices(hardware, token_gap, context):
    tokens = (token_gap - hardware.times.fixed) / hardware.times.chunk_seconds(context, 1)
    return {min(max(round(share * tokens), 2), hardware.step_tokens) for share in STEP_SHARES}


def prompts_of(arrivals):
    """No two share a prefix."""
    numbers = itertools.count()

    def prompt(arrival):
        whole = arrival.tokens // BLOCK * BLOCK
        extents = [Extent(next(numbers), whole, whole)] if whole else []
        return Prompt(arrival.tokens, arrival.output, extents, arrival.time)

    return [prompt(arrival) for arrival in arrivals]


class _PacedInstance(Instance, SteppingEngine):
    def configure(self, hardware, token_gap=0.0):
        self._reports = StepReports()
        self.description.features.extend([types.FEATURE_PACING, types.FEATURE_TAILS])
        self.description.slots, self.description.step_tokens = hardware.slots, hardware.step_tokens
        return super().configure(hardware, token_gap)

    def joined(self):
        self.report(step_times=self.hardware.measured.to_proto())

    def progressed(self, tokens_left):
        if tokens_left := self._reports.progress(now(), tokens_left):
            self.report(progress={"tokens_left": tokens_left})


class Kvrelay(PlannedFleet):
    """Without `objectives` it is a fixed split."""

    def __init__(self, hardware, roles, objectives=None, **policy):
        if objectives:
            policy |= {f"{name}_objective": it for name, it in objectives._asdict().items()}
        super().__init__(hardware.memory, roles, **policy)
        self._hardware, self.token_seconds = hardware, hardware.token_seconds
        self._token_gap = objectives.token_gap if objectives else 0.0
        self.served, self.forecast_errors = [], []

    def _new_instance(self, *description):
        return _PacedInstance(*description).configure(self._hardware, self._token_gap)

    def _refused(self, prompt):
        self.served.append(Served(prompt.tokens))

    async def _write_answer(self, leg, keys, on_moved):
        first_token = now() - leg.asked
        token_gap = p95(await leg.engine.write_answer(leg))
        leg.finished |= {"first_token": first_token, "token_gap": token_gap}
        leg.finished["tokens"] = leg.prompt.output
        self.served.append(Served(leg.prompt.tokens, first_token, token_gap))
        return True

    def _perform(self, effects):
        timed = (effect for effect in effects if isinstance(effect, FirstTokenTimed))
        self.forecast_errors += [abs(it.forecast / it.seconds - 1) for it in timed]
        super()._perform(effects)


class TakingTurns(Kvrelay):
    """Paced engines that can move no KV, so that a prompt can only go where it will be answered."""

    def _new_instance(self, *description):
        instance = super()._new_instance(*description)
        del instance.description.transports[:]
        return instance


class Replicas(Fleet):
    """A prompt that no replica has seen goes to the one with the fewest requests."""

    def __init__(self, hardware, count, step_tokens):
        super().__init__()
        # vLLM demands no more slots than a step has tokens.
        own = replace(hardware, step_tokens=step_tokens, slots=min(hardware.slots, step_tokens))
        self.engines = [SteppingEngine(Cache(own.memory)).configure(own) for _ in range(count)]
        self.served = []
        self._requests, self._sent_to = dict.fromkeys(self.engines, 0), defaultdict(list)

    async def serve(self, prompt):
        engine = self._route(prompt)
        self._requests[engine] = self._requests.pop(engine) + 1  # It now loses the next tie.
        for extent in prompt.extents:
            if engine not in (holders := self._sent_to[extent]) and len(holders) < COMMON:
                holders.append(engine)
        with Leg(engine, prompt) as leg:
            await engine.begin_answer(leg, pulled=False)
            first_token = now() - leg.asked
            token_gap = p95(await engine.write_answer(leg))
        self._requests[engine] -= 1
        self.served.append(Served(prompt.tokens, first_token, token_gap))

    def _route(self, prompt):
        least_busy = min(self._requests, key=self._requests.get)
        seen = list(itertools.takewhile(self._sent_to.__contains__, prompt.extents))
        if not seen or seen[-1].end < CACHE_THRESHOLD * prompt.tokens:
            return least_busy
        if len(holders := self._sent_to[seen[-1]]) == COMMON:
            return least_busy
        holder = min(holders, key=self._requests.get)
        is_crowded = self._requests[holder] > self._requests[least_busy] + MOST_IMBALANCE
        return least_busy if is_crowded else holder
