"""Which prefixes the engine has cached, under the keys that gateways know them by.

A gateway does not tokenize, so its keys are hashes of pieces of text. Each key is tied here to the
block in which its piece ends, and is held for as long as vLLM has that block's content cached: in
its block pool, or after that in a lower tier. `content` always means vLLM's hash of a block.
"""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable

from kvrelay.v1.connector_pb2 import MEDIUM_UNSPECIFIED, CacheUpdate, Medium, TierKeys
from kvrelay_connector.state.tier_contents import TierContents, digest_of

# Texts that differ can have the same tokens, so the pool's size alone does not bound the keys.
_KEYS_PER_BLOCK = 48
_SPOT_CHECKS = 4
_IN_POOL = MEDIUM_UNSPECIFIED


class CachedKeys:
    """The keys that are held, and how they have changed since the last update.

    The engine's thread records what it schedules, and the sidecar link's thread takes the updates.
    """

    def __init__(
        self, find: Callable[[bytes], int | None], tiers: TierContents | None = None
    ) -> None:
        """`find` returns the id of a cached block that has the given hash, if there is one."""
        self.sequence = 0
        """The number of updates taken so far, by which the control plane notices a lost one."""
        self.tiers = TierContents() if tiers is None else tiers
        self._find = find
        self._places: dict[int, tuple[Medium.ValueType, int]] = {}
        """What each held key is tied to: a block of the pool by its id, or a tier's by digest."""
        self._pool_ties: dict[int, dict[int, bytes]] = {}
        """Content hashes, by block and then by key."""
        self._tier_ties: dict[int, dict[int, bytes]] = {}
        """The same by digest, for the keys that only a lower tier has."""
        self._reported: dict[int, Medium.ValueType | None] = {}
        """For each key that has moved since the last update, where the control plane takes it to
        be. None stands for nowhere."""
        self._lock = threading.Lock()

    @property
    def has_news(self) -> bool:
        return bool(self._reported)

    def medium(self, key: int) -> Medium.ValueType | None:
        """The lower tier that alone has the key, 0 if the pool has it, or None if nothing does."""
        return place[0] if (place := self._places.get(key)) else None

    def hold(self, key: int, content: bytes) -> bool:
        """Tie `key` to this content if the pool has it cached, and say whether it does.

        The tie replaces any earlier one, because the most recently used block is evicted last.
        """
        with self._lock:
            return self._tie_in_pool(key, content)

    def deny(self, key: int) -> None:
        """Report a key as evicted if it is not held, since the control plane has assumed it is."""
        with self._lock:
            if key not in self._places:
                self._reported[key] = _IN_POOL

    def review(self, block_ids: Iterable[int]) -> None:
        """Move or drop the keys of blocks just allocated, if that has evicted their content."""
        with self._lock:
            self._review(self._pool_ties, block_ids)

    def review_tiers(self, digests: Iterable[int]) -> None:
        """The same, for blocks that a lower tier has just stored or removed."""
        with self._lock:
            self._review(self._tier_ties, digests)

    def spot_check(self) -> None:
        """Look at a few keys, to notice a reset of the whole prefix cache. A reset calls no hook,
        and does not wake an idle engine."""
        with self._lock:
            sample = itertools.islice(self._pool_ties.values(), _SPOT_CHECKS)
            if any(self._find(content) is None for ties in sample for content in ties.values()):
                self._review(self._pool_ties, list(self._pool_ties))

    def take_update(self, *, complete: bool = False) -> CacheUpdate:
        with self._lock:
            moved, self._reported = self._reported, {}
            self.sequence += 1
            stored, evicted, lower = [], [], defaultdict(list)
            for key in self._places if complete else moved:
                if (medium := self.medium(key)) is None:
                    evicted.append(key)
                    continue
                stored.append(key)
                if medium != _IN_POOL:
                    lower[medium].append(key)
            return CacheUpdate(
                sequence=self.sequence,
                complete=complete,
                stored=stored,
                evicted=evicted,
                only_in=[TierKeys(medium=medium, keys=keys) for medium, keys in lower.items()],
            )

    def _review(self, ties: dict[int, dict[int, bytes]], blocks: Iterable[int]) -> None:
        for block in ties.keys() & blocks:
            for key, content in list(ties.get(block, {}).items()):
                # vLLM can have one content in two blocks, and the other may live on.
                if not (self._tie_in_pool(key, content) or self._tie_in_tier(key, content)):
                    self._untie(key)

    def _tie_in_pool(self, key: int, content: bytes) -> bool:
        if (block_id := self._find(content)) is not None:
            self._tie(key, content, _IN_POOL, block_id)
        return block_id is not None

    def _tie_in_tier(self, key: int, content: bytes) -> bool:
        if (medium := self.tiers.medium(digest := digest_of(content))) is not None:
            self._tie(key, content, medium, digest)
        return medium is not None

    def _tie(self, key: int, content: bytes, medium: Medium.ValueType, block: int) -> None:
        self._untie(key)
        self._places[key] = medium, block
        ties = self._ties_in(medium).setdefault(block, {})
        ties[key] = content
        self._note(key, was=None)
        if len(ties) > _KEYS_PER_BLOCK:
            self._untie(next(iter(ties)))

    def _untie(self, key: int) -> None:
        if (place := self._places.pop(key, None)) is None:
            return
        medium, block = place
        ties = self._ties_in(medium)
        del ties[block][key]
        if not ties[block]:
            del ties[block]
        self._note(key, was=medium)

    def _ties_in(self, medium: Medium.ValueType) -> dict[int, dict[int, bytes]]:
        return self._pool_ties if medium == _IN_POOL else self._tier_ties

    def _note(self, key: int, was: Medium.ValueType | None) -> None:
        if self._reported.setdefault(key, was) == self.medium(key):
            del self._reported[key]  # The key is back where it was.
