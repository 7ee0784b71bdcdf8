"""Named deadlines in a heap."""

import heapq
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class Deadline:
    name: Hashable
    at: float
    """Whoever set it may put it off by raising this."""
    order: int
    expire: Callable[[], None] | None
    """None once it is cleared."""


class Deadlines:
    """Setting a name again replaces its deadline.

    Nearly every message puts some deadline off, so that leaves the heap alone: an entry may be
    filed too early, and is moved when it comes to the top.
    """

    def __init__(self) -> None:
        self._live: dict[Hashable, Deadline] = {}
        self._heap: list[tuple[float, int, Deadline]] = []
        self._order = itertools.count()

    def set(self, name: Hashable, at: float, expire: Callable[[], None]) -> Deadline:
        deadline = self._live.get(name)
        if deadline and deadline.at <= at:
            deadline.at, deadline.expire = at, expire
            return deadline
        if deadline:
            deadline.expire = None
        deadline = self._live[name] = Deadline(name, at, next(self._order), expire)
        heapq.heappush(self._heap, (at, deadline.order, deadline))
        if len(self._heap) > 2 * len(self._live) + 64:
            self._refile()
        return deadline

    def clear(self, name: Hashable) -> None:
        if deadline := self._live.pop(name, None):
            deadline.expire = None

    def earliest(self) -> float | None:
        heap = self._heap
        while heap:
            at, order, deadline = heap[0]
            if deadline.expire is None:
                heapq.heappop(heap)
            elif at < deadline.at:
                heapq.heapreplace(heap, (deadline.at, order, deadline))
            else:
                return at
        return None

    def expire(self, now: float) -> None:
        while (at := self.earliest()) is not None and at <= now:
            deadline = self._live.pop(heapq.heappop(self._heap)[2].name)
            if deadline.expire:
                deadline.expire()

    def postpone(self, delay: float) -> None:
        for deadline in self._live.values():
            deadline.at += delay
        self._refile()

    def _refile(self) -> None:
        self._heap = [(deadline.at, deadline.order, deadline) for deadline in self._live.values()]
        heapq.heapify(self._heap)
