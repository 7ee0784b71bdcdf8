"""Which engines hold which prefixes.

Each engine has a bit, and each key maps to the bits of its holders. So a prompt costs one lookup
per piece however many engines hold it, and a long prefix's keys all share one mask.

Nothing lists an engine's keys, which would double the memory. To forget an engine, its bit is
*retired*: lookups ignore it at once, and each retirement wipes all retired bits from one shard,
in turn. A bit that has seen as many retirements as there are shards is clean, and is used again.

A fleet may hold more keys than fit. The index then closes half of its shards and gives the others
their room. Keys are hashes, so it still knows every long prefix, only less exactly where it ends.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

MAX_KEYS = 1 << 20
"""About 130 MiB."""
MAX_PIECES = 1024
"""Of one prompt. Any further ones are ignored."""

_SHARDS = 256
_LAST_SHARD = _SHARDS - 1
_FEWEST_OPEN = _SHARDS // 4
"""With these full too, the keys that were stored or found longest ago are forgotten."""
# Keys are written and withdrawn for every request, and a burst needs no fine grain.
_PROMISE_STRIDE = 4

Hits = list[tuple[int, int]]
"""Lengths of prefix, longest first, each with the engines that hold that much and no more."""


def tokens_held(hits: Hits, bit: int) -> int:
    for tokens, holders in hits:
        if holders & bit:
            return tokens
    return 0


def positions(mask: int, start: int = 0) -> Iterator[int]:
    """Where `mask` has its bits, downwards from just below `start` and round again."""
    lower = mask & ((1 << start) - 1)
    for rest in (lower, mask ^ lower):
        while rest:
            yield (position := rest.bit_length() - 1)
            rest ^= 1 << position


@dataclass(slots=True)
class Promise:
    """Keys that an engine will hold once it has computed a prompt that it has been sent."""

    _promised: dict[int, int]
    _bit: int
    _keys: list[int]

    def withdraw(self) -> None:
        promised, others = self._promised, ~self._bit
        for key in self._keys:
            if holders := promised.pop(key, 0) & others:
                promised[key] = holders


class PrefixIndex:
    def __init__(self, capacity: int = MAX_KEYS) -> None:
        self._shards: list[dict[int, int]] = [{} for _ in range(_SHARDS)]
        self._open, self._shard_capacity = _SHARDS, capacity // _SHARDS
        self._promised: dict[int, int] = {}
        self._live = 0
        self._positions = itertools.count()
        self._retired: deque[int] = deque()
        self._to_wipe = itertools.cycle(self._shards)

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def new_bit(self) -> int:
        clean = len(self._retired) > _SHARDS
        bit = self._retired.popleft() if clean else 1 << next(self._positions)
        self._live |= bit
        return bit

    def retire(self, bit: int) -> None:
        self._live &= ~bit
        self._retired.append(bit)
        self._wipe(next(self._to_wipe))

    def store(self, bit: int, keys: Iterable[int]) -> None:
        before, after = 0, bit
        for key in keys:
            if (number := key & _LAST_SHARD) >= self._open:
                continue
            shard = self._shards[number]
            if (holders := shard.pop(key, 0)) != before:
                before, after = holders, holders | bit
            shard[key] = after
            if len(shard) > self._shard_capacity:
                self._make_room(shard)

    def evict(self, bit: int, keys: Iterable[int]) -> None:
        shards, others = self._shards, self._live & ~bit
        before = after = 0
        for key in keys:
            shard = shards[key & _LAST_SHARD]
            if (holders := shard.pop(key, 0)) != before:
                before, after = holders, holders & others
            if after:
                shard[key] = after

    def promise(self, bit: int, keys: Sequence[int]) -> Promise:
        promised, made = self._promised, []
        for key in (*keys[_PROMISE_STRIDE - 1 :: _PROMISE_STRIDE], *keys[-1:]):
            holders = promised.get(key, 0)
            if not holders & bit:
                promised[key] = holders | bit
                made.append(key)
        return Promise(promised, bit, made)

    def find(self, keys: Sequence[int], end_tokens: Sequence[int]) -> Hits:
        """An engine's deepest key counts, since it stands for all of the prompt before it."""
        shards, promised = self._shards, self._promised
        hits, unseen, last = [], self._live, 0
        for piece in range(len(keys) - 1, -1, -1):
            key = keys[piece]
            shard = shards[key & _LAST_SHARD]
            holders = shard.get(key, 0)
            if key in promised:
                holders |= promised[key]
            if holders != last:
                last = holders
                if found := holders & unseen:
                    hits.append((end_tokens[piece], found))
                    unseen ^= found
                    if key in shard:
                        shard[key] = shard.pop(key)
        return hits

    def _wipe(self, shard: dict[int, int]) -> None:
        dead = ~self._live
        for key in [key for key, holders in shard.items() if holders & dead]:
            if holders := shard[key] & self._live:
                shard[key] = holders
            else:
                del shard[key]

    def _make_room(self, shard: dict[int, int]) -> None:
        if self._open > _FEWEST_OPEN:
            # Closing shards is for good, so the keys of engines that are gone must not cause it.
            self._wipe(shard)
            if len(shard) <= self._shard_capacity * 7 // 8:
                return
            self._open //= 2
            self._shard_capacity *= 2
            for closed in self._shards[self._open :]:
                closed.clear()
            return
        # In batches, since a dict is slow to find its first key after many have gone.
        for oldest in list(itertools.islice(shard, len(shard) // 32 + 1)):
            del shard[oldest]
