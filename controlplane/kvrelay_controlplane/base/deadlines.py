"""Named deadlines in a heap."""

import heapq
import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass


@dataclass(eq=False, slots=True)
class _Deadline:
    name: Hashable
    at: float
    """Never earlier than the time under which the heap holds this deadline."""
    order: int
    """Of two deadlines with the same time, the one that was created first expires first."""
    expire: Callable[[], None] | None
    """None once the deadline has been cleared or replaced."""


class Deadlines:
    """Callbacks that are due at a time. Setting a name again replaces that name's deadline.

    Nearly every message extends some deadline, so extending one does not touch the heap. A heap
    entry may therefore be too early, and is moved to its real time when it reaches the top.
    """

    def __init__(self) -> None:
        self._live: dict[Hashable, _Deadline] = {}
        self._heap: list[tuple[float, int, _Deadline]] = []
        self._order = itertools.count()

    def set(self, name: Hashable, at: float, expire: Callable[[], None]) -> None:
        deadline = self._live.get(name)
        if deadline and deadline.at <= at:
            deadline.at, deadline.expire = at, expire
            return
        if deadline:
            deadline.expire = None
        deadline = self._live[name] = _Deadline(name, at, next(self._order), expire)
        heapq.heappush(self._heap, (at, deadline.order, deadline))
        if len(self._heap) > 2 * len(self._live) + 64:
            self._rebuild_heap()

    def extend(self, name: Hashable, at: float) -> None:
        """Move a deadline that is set to `at`, unless it is later than that already."""
        if at > (deadline := self._live[name]).at:
            deadline.at = at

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
        self._rebuild_heap()

    def _rebuild_heap(self) -> None:
        self._heap = [(deadline.at, deadline.order, deadline) for deadline in self._live.values()]
        heapq.heapify(self._heap)
