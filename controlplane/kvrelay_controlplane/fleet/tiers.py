"""Which prefixes engines hold only in host memory or on disk, and how long loading them takes.

The prefix index says that an engine holds a key in some tier. This says which of those keys its
block pool lacks. Engines without tiers have no entry, and cost one lookup.
"""

from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.v1.connector_pb2 import MEDIUM_DISK, MEDIUM_HOST, CacheUpdate, LegCounted, Medium
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.prefix_index import MAX_KEYS, PrefixIndex, tokens_held
from kvrelay_controlplane.fleet.speeds import Rate, Speeds
from kvrelay_core.timing import seconds

UNMEASURED_SPEEDUP = {MEDIUM_HOST: 16.0, MEDIUM_DISK: 4.0}
"""Until a medium is measured, loading a token is taken to be this much faster than computing it."""


class TierLoad(NamedTuple):
    """The end of a held prefix that an engine would first have to load into its block pool."""

    tokens: int = 0
    seconds: float = 0.0


NO_LOAD = TierLoad()


class Tiers:
    """`CacheSync` writes the keys, in step with the prefix index."""

    def __init__(self, context: Context, index: PrefixIndex, speeds: Speeds) -> None:
        self._context = context
        self._index = index
        self._speeds = speeds
        self._keys: dict[str, dict[int, Medium.ValueType]] = {}
        """By instance, the medium of each key that only a lower tier has."""
        self._room = MAX_KEYS
        """How many more keys fit. One that does not is taken to be in the block pool."""
        self._rates: dict[str, dict[Medium.ValueType, Rate]] = {}
        """Tokens loaded per second, by model and medium."""

    def update(self, instance_id: str, update: CacheUpdate) -> None:
        if update.complete:
            self.forget(instance_id)
        if not (update.only_in or instance_id in self._keys):
            return
        keys = self._keys.setdefault(instance_id, {})
        most = len(keys) + self._room
        for key in (*update.evicted, *update.stored):
            keys.pop(key, None)
        for tier in update.only_in:
            keys |= dict.fromkeys(tier.keys[: most - len(keys)], _known(tier.medium))
        self._room = most - len(keys)

    def forget(self, instance_id: str) -> None:
        self._room += len(self._keys.pop(instance_id, ()))

    def has_tier(self, instance: Instance) -> bool:
        """Whether its engine has been seen to keep what its block pool evicts."""
        return instance.id in self._keys

    def note_leg(self, instance: Instance, counted: LegCounted) -> None:
        tokens, took = counted.tokens.loaded, seconds(counted.load_time)
        if tokens and took > 0:
            rates = self._rates.setdefault(instance.model, {})
            rate = rates.setdefault(_known(counted.load_medium), Rate())
            rate.add(self._context.now, tokens, took)

    def tokens_per_second(self, model: str, medium: Medium.ValueType) -> float:
        rate = self._rates.get(model, {}).get(medium)
        if rate and rate.is_fresh(self._context.now):
            return rate.value
        return UNMEASURED_SPEEDUP[medium] * self._speeds.tokens_per_second(model)

    def load(
        self, instance: Instance, keys: Sequence[int], end_tokens: Sequence[int], held: int
    ) -> TierLoad:
        """What it takes the instance to get the `held` tokens of this prompt into its pool."""
        if not (held and (lower := self._keys.get(instance.id))):
            return NO_LOAD
        pieces = [(key, end) for key, end in zip(keys, end_tokens, strict=False) if end <= held]
        if not pieces or pieces[-1][0] not in lower:
            return NO_LOAD
        others = [(key, end) for key, end in pieces if key not in lower]
        hits = self._index.find([key for key, _ in others], [end for _, end in others])
        in_pool = position = tokens_held(hits, self._index.bit(instance.id))
        by_medium = dict.fromkeys(UNMEASURED_SPEEDUP, 0)
        for key, end in pieces:
            if end > position and key in lower:
                by_medium[lower[key]] += end - position
                position = end
        took = sum(n / self.tokens_per_second(instance.model, m) for m, n in by_medium.items())
        return TierLoad(position - in_pool, took)


def _known(medium: Medium.ValueType) -> Medium.ValueType:
    """A medium that only a newer engine knows is taken to be as slow as a disk."""
    return medium if medium == MEDIUM_HOST else MEDIUM_DISK
