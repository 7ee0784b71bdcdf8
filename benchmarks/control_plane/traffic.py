"""A cluster's worth of sidecars, and the clients that keep them busy."""

import asyncio
import random
import time
from collections import Counter
from contextlib import asynccontextmanager

from benchmarks.control_plane.sidecars import Sidecar
from kvrelay.v1.types_pb2 import ROLE_DECODE, ROLE_PREFILL

TIMEOUT = 120


class Traffic:
    """Sends requests through fake sidecars, and counts each step that the requests reach."""

    def __init__(self, address, instances):
        roles = [("prefill", ROLE_PREFILL), ("decode", ROLE_DECODE)]
        self.sidecars = {
            f"{word}-{number}": Sidecar(f"{word}-{number}", role, address, self)
            for number in range(instances // 2)
            for word, role in roles
        }
        self.counts = Counter()
        self._gateways = list(self.sidecars.values())
        self._latencies = []
        self._closed_loop = False
        self._problem = ""

    @asynccontextmanager
    async def joined(self):
        """All join at the same moment, as they do when a control plane restarts."""
        links = [asyncio.create_task(sidecar.link.run(sidecar)) for sidecar in self._gateways]
        try:
            await self._until(lambda: all(sidecar.link.joined for sidecar in self._gateways))
            await self._until(lambda: self.counts["resyncs"] >= len(self._gateways))
            yield
        finally:
            for link in links:
                link.cancel()
            await asyncio.gather(*links, return_exceptions=True)

    async def at_random(self, rate, seconds):
        """Send Poisson arrivals, open loop. Returns the seconds that each took to be paired."""
        self._latencies = []
        due = time.monotonic()
        end = due + seconds
        while (due := due + random.expovariate(rate)) < end:
            if (early := due - time.monotonic()) > 0:
                await asyncio.sleep(max(early, 0.001))  # uvloop would spin through a shorter one.
            self._ask(due)
        return self._latencies

    async def flat_out(self, live, seconds):
        """Keep `live` transfers running in a closed loop. Returns how many complete per second."""
        self._closed_loop = True
        for _ in range(live):
            self._ask(time.monotonic())
        await asyncio.sleep(seconds / 4)  # Until the first requests have been answered in full.
        before, start = self.counts["released"], time.monotonic()
        await asyncio.sleep(seconds)
        self._closed_loop = False
        return (self.counts["released"] - before) / (time.monotonic() - start)

    async def finish(self):
        """Wait until every request has been paired, transferred, released and answered."""
        steps = ("completed", "released", "answered")
        await self._until(lambda: all(self.counts[s] == self.counts["asked"] for s in steps))

    # What the sidecars call.

    def paired(self, request):
        self._latencies.append(time.monotonic() - request.intended)

    def released(self):
        self.counts["released"] += 1
        if self._closed_loop:
            self._ask(time.monotonic())

    def fail(self, problem):
        self._problem = self._problem or problem

    def _ask(self, intended):
        self.counts["asked"] += 1
        random.choice(self._gateways).ask(intended)

    async def _until(self, condition):
        deadline = time.monotonic() + TIMEOUT
        while not (self._problem or condition()):
            assert time.monotonic() < deadline, f"stuck at {self.counts}"
            await asyncio.sleep(0.05)
        assert not self._problem, self._problem
