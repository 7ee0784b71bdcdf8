"""A SIMULATION of one prompt on a ring of idle engines, layer by layer, cut as the planner cuts.

A ring of one engine is an ordinary prefill. Nothing is charged for sending but the link's time.
"""

import asyncio
from collections import defaultdict
from dataclasses import dataclass

from benchmarks.simulated.clock import now, simulate
from kvrelay_controlplane.planning.stripe_times import HOP_SECONDS, cut
from kvrelay_core.step_times import StepTimes, Work


@dataclass(frozen=True)
class Deployment:
    times: StepTimes
    layers: int
    token_bytes: int
    block: int
    step_tokens: int
    last_token: float
    """The seconds of the decode engine's step on the prompt's last token."""


def first_token(deployment, tokens, engines, bits_per_second, shared_link=False):
    """In seconds. Each engine sends over a link of its own, unless all have a `shared_link`."""
    ring = _Ring(deployment, tokens, engines, bits_per_second, shared_link)
    simulate(ring.run())
    return ring.seconds


class _Ring:
    def __init__(self, deployment, tokens, engines, bits_per_second, shared_link):
        self._it, self._engines, self._shared_link = deployment, engines, shared_link
        self._layer_seconds = 8 * deployment.token_bytes / deployment.layers / bits_per_second
        block, step = deployment.block, deployment.step_tokens
        if engines > 1:
            self._spans = [it.span(tokens, block) for it in cut(tokens, engines, step, block)]
        else:
            self._spans = [range(at, min(at + step, tokens)) for at in range(0, tokens, step)]
        self._locks, self._events = defaultdict(asyncio.Lock), defaultdict(asyncio.Event)

    async def run(self):
        began, stripes = now(), range(len(self._spans))
        async with asyncio.TaskGroup() as tasks:
            for stripe in stripes:
                tasks.create_task(self._compute(stripe, tasks))
            held = 0
            for stripe in stripes[stripes[-1] % self._engines :: self._engines]:
                await self._pull(stripe, self._spans[stripe].stop - held, "decode")
                held = self._spans[stripe].stop
        self.seconds = now() - began + self._it.last_token

    async def _compute(self, stripe, tasks):
        span, earlier = self._spans[stripe], stripe - self._engines
        missing = span.start - (self._spans[earlier].stop if earlier >= 0 else 0)
        if stripe:
            await self._events["scheduled", stripe - 1].wait()
            await asyncio.sleep(HOP_SECONDS if missing else 0)
        async with self._locks["engine", stripe % self._engines]:
            self._events["scheduled", stripe].set()
            if missing:
                tasks.create_task(self._pull(stripe - 1, missing, stripe))
            step = self._it.times.seconds(Work().with_chunk(span.start, len(span)))
            for layer in range(self._it.layers):
                if missing:
                    await self._events["arrived", stripe, layer].wait()
                await asyncio.sleep(step / self._it.layers)
                self._events["computed", stripe, layer].set()

    async def _pull(self, stripe, tokens, sink):
        for layer in range(self._it.layers):
            await self._events["computed", stripe, layer].wait()
            async with self._locks["link", 0 if self._shared_link else stripe % self._engines]:
                await asyncio.sleep(tokens * self._layer_seconds)
            self._events["arrived", sink, layer].set()
