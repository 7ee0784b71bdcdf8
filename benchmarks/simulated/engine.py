"""A simulated vLLM: its prefix cache, its speeds, and the count of the tokens that it computes."""

import asyncio
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.simulated.clock import now

TOKENS_PER_SECOND, STEP_TOKENS, DECODE_SECONDS = 25_000, 8192, 0.008
"""The speeds that the projection assumes for an 8B model on one GPU."""
MEMORY = 450_000
"""About the tokens of that model's KV for which a GPU of 80 GB has room."""


class Cache:
    """Evicts as vLLM does: what has been out of use for longest, and a prompt from its end.

    What is in use is never evicted. If that alone exceeds the capacity, nothing is preempted.
    """

    def __init__(self, capacity, on_evicted=lambda extents: None):
        self.capacity, self._on_evicted = capacity, on_evicted
        self.cached_tokens = self.held_tokens = 0
        self._users, self._idle = {}, OrderedDict()

    def __contains__(self, extent):
        return extent in self._users or extent in self._idle

    def find(self, extents):
        """How many of a prompt's tokens are cached, from its start."""
        found = list(itertools.takewhile(self.__contains__, extents))
        return found[-1].end if found else 0

    def hold(self, extents):
        for extent in extents:
            if extent in self._users:
                self._users[extent] += 1
                continue
            self._users[extent] = 1
            self.held_tokens += extent.size
            if self._idle.pop(extent, None) is None:
                self.cached_tokens += extent.size
        evicted = []
        while self.cached_tokens > self.capacity and self._idle:
            evicted.append(self._idle.popitem(last=False)[0])
            self.cached_tokens -= evicted[-1].size
        if evicted:
            self._on_evicted(evicted)

    def idle_seconds(self, parts=16):
        """What a connector would report as `Holdings.idle_seconds`."""
        seconds, reached = [], 0
        empty = max(0, self.capacity - self.cached_tokens), -math.inf
        idle = ((extent.size, since) for extent, since in self._idle.items())
        for tokens, since in itertools.chain([empty], idle):
            reached += tokens
            while reached > (len(seconds) + 0.5) * self.capacity / parts:
                seconds.append(now() - since)
        return seconds + [0] * (parts - len(seconds))

    def release(self, extents):
        time = now()
        for extent in reversed(extents):
            if users := self._users.pop(extent) - 1:
                self._users[extent] = users
            else:
                self._idle[extent] = time
                self.held_tokens -= extent.size


class Leg:
    """One request's use of an engine's cache. It is released at the end of a `with` block."""

    def __init__(self, engine, prompt):
        self.engine, self.prompt, self._held = engine, prompt, []
        # Only a leg that answers has these.
        self.request_id, self.asked = "", now()
        self.finished = {}
        """The fields of its request's `RequestFinished`."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()

    def find(self, most):
        return self.engine.cache.find(self.prompt.up_to(most))

    def hold(self, tokens):
        more = self.prompt.up_to(tokens)[len(self._held) :]
        self.engine.cache.hold(more)
        self._held += more

    def release(self):
        self.engine.cache.release(self._held)
        self._held = []


def _ignore(*_):
    pass


@dataclass
class Watcher:
    """Is told of each step on a prompt."""

    began: Callable = _ignore
    """Takes the token at which the step's chunk ends, and the tokens of the whole step."""
    ended: Callable = _ignore
    """Takes the step's seconds."""


class Engine:
    """Computes one prompt at a time. Its streams slow neither that nor each other."""

    def __init__(self, cache):
        self.cache, self.computed, self._prefilling = cache, 0, asyncio.Lock()

    async def compute(self, leg, tokens, watcher=None):
        """Compute what is not cached of a prompt's first `tokens`, after all earlier prompts."""
        watcher = watcher or Watcher()
        async with self._prefilling:
            cached = leg.find(tokens - 1)
            self.computed += tokens - cached
            leg.hold(tokens)
            for done in range(cached, tokens, STEP_TOKENS):
                end = min(tokens, done + STEP_TOKENS)
                watcher.began(end, end - done)
                await asyncio.sleep(seconds := (end - done) / TOKENS_PER_SECOND)
                watcher.ended(seconds)

    async def begin_answer(self, leg, *, pulled):
        """Return at the first token. A prompt that was `pulled` has one token left to compute."""
        if pulled:
            self.computed += 1
        else:
            await self.compute(leg, leg.prompt.tokens)
