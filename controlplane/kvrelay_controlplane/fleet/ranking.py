"""A list that stays sorted by a number which keeps changing."""

import bisect
from array import array
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Item = TypeVar("Item", bound=Hashable)

TURN_BITS = 40
MAX_MEASURE = (1 << (64 - TURN_BITS)) - 1


class Ranking(Generic[Item]):
    """Items in ascending order of a *measure*, with ties broken by a unique *turn*.

    An item that has changed is moved only when the order is next needed. Its measure, truncated to
    a whole number from 0 to `MAX_MEASURE`, and its turn are packed into one machine word, because
    a binary search among tuples would miss the processor's cache at every step.
    """

    def __init__(self, key: Callable[[Item], tuple[float, int]]) -> None:
        """`key` gives an item's measure, and a turn that no other item has."""
        self._key = key
        self._words = array("Q")
        self._items: list[Item] = []
        self._word_of: dict[Item, int] = {}
        self.changed: set[Item] = set()
        """Add an item here to insert it, or to have it moved after its key has changed."""

    def remove(self, item: Item) -> None:
        self.changed.discard(item)
        self._take_out(item)

    def in_order(self) -> list[Item]:
        for item in self.changed:
            self._take_out(item)
            measure, turn = self._key(item)
            measure = MAX_MEASURE if measure > MAX_MEASURE else int(measure) if measure > 0 else 0
            word = self._word_of[item] = measure << TURN_BITS | turn
            position = bisect.bisect_left(self._words, word)
            self._words.insert(position, word)
            self._items.insert(position, item)
        self.changed.clear()
        return self._items

    def _take_out(self, item: Item) -> None:
        if (word := self._word_of.pop(item, None)) is not None:
            position = bisect.bisect_left(self._words, word)
            del self._words[position], self._items[position]
