"""Which engines hold which prefixes.

A gateway cuts each prompt into pieces, and a *key* is the hash of the prompt up to the end of one
piece. Each engine has one bit, and the index maps each key to a mask of the engines that hold it.
So a prompt costs one lookup per piece however many engines hold it, and the keys of a long prefix
all share one mask object.

The index has no list of each engine's keys, which would double its memory. To forget an engine, it
*retires* the engine's bit. Lookups ignore that bit at once, and each retirement wipes all retired
bits from one of the index's shards, in rotation. After as many retirements as there are shards, a
retired bit is in no mask, and can be given to another engine.

A fleet may hold more keys than fit. The index then closes half of its shards and gives the others
their room. Keys are hashes, so it still knows every long prefix, only less exactly where it ends.
"""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

MAX_KEYS = 1 << 20
"""This many keys take about 130 MiB."""
MAX_PIECES = 1024
"""The most pieces of one prompt that are looked up. Any further ones are ignored."""

_SHARDS = 256
_LAST_SHARD = _SHARDS - 1
_FEWEST_OPEN = _SHARDS // 4
"""When even this few open shards are full, the least recently used keys are forgotten."""
_PROMISE_STRIDE = 4
"""A promise holds only every fourth key. One is made and withdrawn for every request, and a rough
length is enough to keep a burst of requests with one prefix together."""

Hits = list[tuple[int, int]]
"""Prefix lengths, longest first, each with a mask of the engines that hold exactly that much."""


def tokens_held(hits: Hits, bit: int) -> int:
    for tokens, holders in hits:
        if holders & bit:
            return tokens
    return 0


def positions(mask: int, start: int = 0) -> Iterator[int]:
    """The positions of the set bits, downwards from just below `start`, wrapping to the top."""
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
    """Maps prefix keys to the engines that have them cached, or that will have soon."""

    def __init__(self, capacity: int = MAX_KEYS) -> None:
        self._shards: list[dict[int, int]] = [{} for _ in range(_SHARDS)]
        self._open, self._shard_capacity = _SHARDS, capacity // _SHARDS
        self._promised: dict[int, int] = {}
        self._bits: dict[str, int] = {}
        self._owners: dict[int, str] = {}
        """The inverse of `_bits`, by each bit's position."""
        self._live = 0
        """The mask of all bits in `_bits`."""
        self._positions = itertools.count()
        self._retired: deque[int] = deque()
        self._to_wipe = itertools.cycle(self._shards)

    def __len__(self) -> int:
        return sum(map(len, self._shards))

    def bit(self, instance_id: str) -> int:
        """This instance's bit in the holder masks, or 0 while its cache is unknown."""
        return self._bits.get(instance_id, 0)

    def holders(self, mask: int, draw: int) -> Iterator[str]:
        """The instances in a mask from `find`. `draw` varies which of them comes first."""
        return map(self._owners.__getitem__, positions(mask, draw % mask.bit_length()))

    def reset(self, instance_id: str) -> int:
        """Take an instance's cache to be known and empty, and return its new bit."""
        self.forget(instance_id)
        clean = len(self._retired) > _SHARDS
        bit = self._retired.popleft() if clean else 1 << next(self._positions)
        self._bits[instance_id] = bit
        self._owners[bit.bit_length() - 1] = instance_id
        self._live |= bit
        return bit

    def forget(self, instance_id: str) -> None:
        if bit := self._bits.pop(instance_id, 0):
            self._live &= ~bit
            del self._owners[bit.bit_length() - 1]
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
        """Count a prompt as cached on an engine, until the promise is withdrawn."""
        promised, made = self._promised, []
        for key in (*keys[_PROMISE_STRIDE - 1 :: _PROMISE_STRIDE], *keys[-1:]):
            holders = promised.get(key, 0)
            if not holders & bit:
                promised[key] = holders | bit
                made.append(key)
        return Promise(promised, bit, made)

    def find(self, keys: Sequence[int], end_tokens: Sequence[int], *, soon: bool = True) -> Hits:
        """Only an engine's last matching key counts, since it hashes all the prompt before it.

        With `soon`, promised keys count too.
        """
        shards, promised = self._shards, self._promised if soon else {}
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
            # A closed shard never reopens, so first drop the keys of engines that are gone.
            self._wipe(shard)
            if len(shard) <= self._shard_capacity * 7 // 8:
                return
            self._open //= 2
            self._shard_capacity *= 2
            for closed in self._shards[self._open :]:
                closed.clear()
            return
        # Evict in batches, since a dict is slow to find its first key after many deletions.
        for oldest in list(itertools.islice(shard, len(shard) // 32 + 1)):
            del shard[oldest]
