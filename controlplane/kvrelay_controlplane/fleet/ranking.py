"""Things in order of a number that keeps changing."""

import bisect
from array import array
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

TURN_BITS = 40
MAX_MEASURE = (1 << (64 - TURN_BITS)) - 1


class Ranking(Generic[Item]):
    """An item that has changed moves only when the order is next needed.

    Its measure and its turn are packed into one machine word. A search among tuples would miss
    the processor's cache at every step.
    """

    def __init__(self, place: Callable[[Item], tuple[float, int]]) -> None:
        """`place` gives an item's measure, and a turn that no other item has."""
        self._place = place
        self._words = array("Q")
        self._items: list[Item] = []
        self._filed: dict[Item, int] = {}
        self.changed: set[Item] = set()
        """Add an item here to enter it, or to have it moved."""

    def remove(self, item: Item) -> None:
        self.changed.discard(item)
        self._unfile(item)

    def in_order(self) -> list[Item]:
        for item in self.changed:
            self._unfile(item)
            measure, turn = self._place(item)
            word = self._filed[item] = min(int(measure), MAX_MEASURE) << TURN_BITS | turn
            position = bisect.bisect_left(self._words, word)
            self._words.insert(position, word)
            self._items.insert(position, item)
        self.changed.clear()
        return self._items

    def _unfile(self, item: Item) -> None:
        if (word := self._filed.pop(item, None)) is not None:
            position = bisect.bisect_left(self._words, word)
            del self._words[position], self._items[position]
