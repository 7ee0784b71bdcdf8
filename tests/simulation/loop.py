"""Simulated time. A process is a generator that yields how long it sleeps."""

import heapq
import itertools
import random


class Violation(AssertionError):
    pass


def require(condition, invariant):
    if not condition:
        raise Violation(invariant)


class Host:
    """A machine with a clock of its own, on which nothing happens while it is frozen."""

    def __init__(self, loop):
        self._loop = loop
        self._offset = loop.random.uniform(-1e6, 1e6)
        self._rate = loop.random.uniform(0.95, 1.05)
        self.frozen_until = 0.0

    @property
    def now(self):
        return self._offset + self._loop.now * self._rate


class Loop:
    def __init__(self, seed, show=None):
        self.random = random.Random(seed)
        self.now = 0.0
        self.show = show
        self._queue = []
        self._order = itertools.count()

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, *words):
        if self.show:
            self.show(f"{self.now:8.3f} " + " ".join(" ".join(map(str, words)).split()))

    def after(self, delay, host, action, *args):
        heapq.heappush(self._queue, (self.now + delay, next(self._order), host, action, args))

    def spawn(self, host, process, delay=0.0):
        self.after(delay, host, self._resume, host, process)

    def step(self):
        self.now, order, host, action, args = heapq.heappop(self._queue)
        if host and host.frozen_until > self.now:
            heapq.heappush(self._queue, (host.frozen_until, order, host, action, args))
        else:
            action(*args)

    def _resume(self, host, process):
        if (delay := next(process, None)) is not None:
            self.spawn(host, process, delay)
