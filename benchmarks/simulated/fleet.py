"""Replays traffic in simulated time, on engines among which each session keeps to one."""

import asyncio

from benchmarks.simulated.clock import now, simulate
from benchmarks.simulated.engine import DECODE_SECONDS, Cache, Engine, Leg

ENGINES = 8
RESTART_SECONDS = 60
"""How long an engine takes to start."""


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
            await leg.engine.begin_answer(leg, pulled=False)
            self.first_tokens.append(now() - sent)
            leg.hold(prompt.tokens + prompt.output)
            await asyncio.sleep(prompt.output * DECODE_SECONDS)


class ShrinkingPool(Replicas):
    """A pooled cache that lacks one engine's memory for as long as all take to restart in turn.

    That is all that a restart need cost: it loses only what LRU would choose, and moves nothing.
    """

    def __init__(self, capacity, restart_at):
        super().__init__(capacity, pooled=True)
        self._capacity, self._restart_at = capacity, restart_at

    async def run(self, prompts):
        loop, pool = asyncio.get_running_loop(), self.engines[0].cache
        back = self._restart_at + ENGINES * RESTART_SECONDS
        loop.call_at(self._restart_at, setattr, pool, "capacity", pool.capacity - self._capacity)
        loop.call_at(back, setattr, pool, "capacity", pool.capacity)
        await super().run(prompts)
