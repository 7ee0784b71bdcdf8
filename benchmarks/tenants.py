"""A light tenant's first tokens, beside a tenant that sends ten times the cluster's capacity."""

import asyncio
import contextlib
import math
import statistics

import uvloop

from benchmarks.figures import Figure
from benchmarks.goodput import client
from benchmarks.goodput.cells import Arrival, Mix, arrivals, p95
from benchmarks.goodput.engines import ENGINE_ARGS
from benchmarks.systems import DefaultFleet, pin, two_cores, words_of
from kvrelay_core.credentials import TENANTS_FILE
from tests.engines.models import smollm_shaped
from tests.engines.processes import eventually

LAYERS, ROUNDS, SECONDS = 4, 3, 20
HEAVY, LIGHT = Mix(1000, 1000, 24), Mix(300, 300, 24)
OVERLOAD, LIGHT_SHARE, PATIENCE = 10, 0.3, 8.0
"""The two tenants' rates, in the cluster's capacity for heavy requests, and the seconds for which
any client waits for a first token."""


def run(logs):
    model = smollm_shaped(LAYERS)
    (logs / "tenants.yaml").write_text("heavy: {keys: [heavy]}\nlight: {keys: [light]}\n")
    with contextlib.closing(DefaultFleet(logs)) as fleet:
        # Only one of the two gateways knows of tenants, so the same engines serve both ways.
        unfair = fleet.serve("prefill-0", model, ENGINE_ARGS, proxied=False)
        env = {TENANTS_FILE: str(logs / "tenants.yaml")}
        fair = fleet.serve("decode-0", model, ENGINE_ARGS, proxied=False, env=env)
        fleet.wait_ready()
        for core, instance in zip(two_cores(), (unfair, fair), strict=True):
            pin(instance.engine_processes, core)
        trials = Trials(fleet, words_of(model))
        trials.first_tokens(unfair, heavy=[Arrival(0, HEAVY.longest, HEAVY.output)] * 8)  # Warm-up.
        rounds = [trials.round(fair, unfair, seed) for seed in range(ROUNDS)]
        fleet.assert_clean()
    alone, prefill, beside, without, kept = map(list, zip(*rounds, strict=True))
    of_bound = [b / (2 * a + p) for a, p, b in zip(alone, prefill, beside, strict=True)]
    return [
        Figure("the light tenant's p95 first token, alone", "s", alone),
        Figure("one prefill of the heavy tenant's", "s", prefill),
        Figure("its p95 first token beside the heavy tenant", "s", beside),
        Figure("that, over twice its time alone plus one prefill", "times", of_bound, at_most=1),
        Figure(f"without tenants, its requests with no token in {PATIENCE:g} s", "%", without),
        Figure(
            "prompt tokens answered a second in that overload, beside the capacity", "times", kept
        ),
    ]


class Trials:
    def __init__(self, fleet, words):
        self._fleet, self._words = fleet, words

    def round(self, fair, unfair, seed):
        single = [Arrival(n, HEAVY.longest, 1) for n in range(3)]
        prefill = statistics.median(self.first_tokens(fair, heavy=single)["heavy"])
        capacity = 2 / prefill  # If both engines did nothing but prefill.
        light = arrivals(LIGHT, LIGHT_SHARE * capacity, SECONDS, seed)
        heavy = arrivals(HEAVY, OVERLOAD * capacity, SECONDS, seed)
        alone = self.first_tokens(fair, light=light)["light"]
        beside = self.first_tokens(fair, light=light, heavy=heavy)
        without = self.first_tokens(unfair, light=light, heavy=heavy)["light"]
        answered = sum(
            arrival.tokens
            for name, load in {"light": light, "heavy": heavy}.items()
            for arrival, seconds in zip(load, beside[name], strict=True)
            if arrival.time + seconds < SECONDS
        )
        starved = 100 * statistics.fmean(map(math.isinf, without))
        kept = answered / SECONDS / (capacity * HEAVY.longest)
        return p95(alone), prefill, p95(beside["light"]), starved, kept

    def first_tokens(self, gateway, **loads):
        """By tenant, each request's seconds to its first token: infinite if none came."""

        async def send(name):
            key = {"authorization": f"Bearer {name}"}
            served = await client.send_all(gateway.url, loads[name], self._words, PATIENCE, key)
            return name, [each.first_token for each in served]

        async def send_all():
            return dict(await asyncio.gather(*map(send, loads)))

        def idle():
            assert not any(record.active_requests for record in self._fleet.records())

        times = uvloop.run(send_all())
        eventually(idle)
        return times
