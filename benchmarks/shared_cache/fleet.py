"""Replays traffic in simulated time, on engines among which each session keeps to one."""

import asyncio

from benchmarks.shared_cache.clock import now, simulate
from benchmarks.shared_cache.engine import DECODE_SECONDS, Cache, Engine, Leg

ENGINES = 8


class Fleet:
    """A turn is sent at its time, or once its parent has been answered if that is later."""

    def __init__(self):
        self.engines = []
        """Including those that have been stopped."""
        self.first_tokens = []

    @property
    def computed(self):
        return sum(engine.computed for engine in self.engines)

    def replay(self, prompts):
        simulate(self.run(prompts))
        return self

    async def run(self, prompts):
        async def send(prompt):
            await asyncio.sleep(prompt.time)
            if prompt.parent:
                await turns[prompt.parent]
            await self.serve(prompt)

        async with asyncio.TaskGroup() as tasks:
            turns = {prompt: tasks.create_task(send(prompt)) for prompt in prompts}

    async def serve(self, prompt):
        raise NotImplementedError


class Replicas(Fleet):
    """Every replica has the same number of sessions. If `pooled`, they all use one cache."""

    def __init__(self, capacity, pooled=False):
        super().__init__()
        pool = Cache(ENGINES * capacity)
        self.engines = [Engine(pool if pooled else Cache(capacity)) for _ in range(ENGINES)]

    async def serve(self, prompt):
        sent = now()
        with Leg(self.engines[prompt.lane % ENGINES], prompt) as leg:
            await leg.compute()
            self.first_tokens.append(now() - sent)
            leg.hold(prompt.tokens + prompt.output)
            await asyncio.sleep(prompt.output * DECODE_SECONDS)
