"""Named deadlines in a heap."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(order=True, slots=True)
class _Deadline:
    at: float
    order: int
    name: str = field(compare=False)
    expire: Callable[[], None] = field(compare=False)


class Deadlines:
    """Setting a name again replaces its deadline. The old entry stays in the heap, dead."""

    def __init__(self) -> None:
        self._live: dict[str, _Deadline] = {}
        self._heap: list[_Deadline] = []
        self._order = itertools.count()

    def set(self, name: str, at: float, expire: Callable[[], None]) -> None:
        self._live[name] = _Deadline(at, next(self._order), name, expire)
        heapq.heappush(self._heap, self._live[name])
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted(self._live.values())

    def clear(self, name: str) -> None:
        self._live.pop(name, None)

    def earliest(self) -> float | None:
        while self._heap and self._live.get(self._heap[0].name) is not self._heap[0]:
            heapq.heappop(self._heap)
        return self._heap[0].at if self._heap else None

    def expire(self, now: float) -> None:
        while (at := self.earliest()) is not None and at <= now:
            self._live.pop(heapq.heappop(self._heap).name).expire()

    def postpone(self, delay: float) -> None:
        for deadline in self._heap:
            deadline.at += delay
        heapq.heapify(self._heap)  # Rounding can make a tie of two times that differed.
