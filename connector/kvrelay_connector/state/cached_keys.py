"""Which prefixes the engine has cached, under the keys that gateways know them by.

A gateway does not tokenize, so its keys are hashes of pieces of text. Each key is tied here to the
block in which its piece ends, and is held for as long as vLLM has that block's content cached.
`content` always means vLLM's hash of a block.
"""

import itertools
import threading
from collections.abc import Callable, Iterable

from kvrelay.v1.connector_pb2 import CacheUpdate

# Texts that differ can have the same tokens, so the pool's size alone does not bound the keys.
_KEYS_PER_BLOCK = 48
_SPOT_CHECKS = 4


class CachedKeys:
    """The keys that are held, and how they have changed since the last update.

    The engine's thread records what it schedules, and the sidecar link's thread takes the updates.
    """

    def __init__(self, find: Callable[[bytes], int | None]) -> None:
        """`find` returns the id of a cached block that has the given hash, if there is one."""
        self.sequence = 0
        """The number of updates taken so far, by which the control plane notices a lost one."""
        self._find = find
        self._blocks: dict[int, int] = {}
        """The block that each held key is tied to."""
        self._ties: dict[int, dict[int, bytes]] = {}
        """Content hashes, by block and then by key."""
        self._changes: dict[int, bool] = {}
        """The keys that have been stored (True) or evicted (False) since the last update."""
        self._lock = threading.Lock()

    @property
    def has_news(self) -> bool:
        return bool(self._changes)

    def hold(self, key: int, content: bytes) -> bool:
        """Tie `key` to this content if it is cached, and say whether it is.

        The tie replaces any earlier one, because the most recently used block is evicted last.
        """
        with self._lock:
            return self._tie(key, content)

    def deny(self, key: int) -> None:
        """Report a key as evicted if it is not held, since the control plane has assumed it is."""
        with self._lock:
            if key not in self._blocks:
                self._changes[key] = False

    def review(self, block_ids: Iterable[int]) -> None:
        """Drop the keys of blocks that vLLM has just allocated, if that evicted their content."""
        with self._lock:
            self._review(block_ids)

    def spot_check(self) -> None:
        """Look at a few keys, to notice a reset of the whole prefix cache. A reset calls no hook,
        and does not wake an idle engine."""
        with self._lock:
            sample = itertools.islice(self._ties.values(), _SPOT_CHECKS)
            if any(self._find(content) is None for ties in sample for content in ties.values()):
                self._review(list(self._ties))

    def take_update(self, *, complete: bool = False) -> CacheUpdate:
        with self._lock:
            changes, self._changes = self._changes, {}
            self.sequence += 1
            if complete:
                return CacheUpdate(sequence=self.sequence, complete=True, stored=self._blocks)
            return CacheUpdate(
                sequence=self.sequence,
                stored=[key for key, held in changes.items() if held],
                evicted=[key for key, held in changes.items() if not held],
            )

    def _review(self, block_ids: Iterable[int]) -> None:
        for block_id in self._ties.keys() & block_ids:
            for key, content in list(self._ties.get(block_id, {}).items()):
                # vLLM can have one content in two blocks, and the other may live on.
                if not self._tie(key, content):
                    self._untie(key)

    def _tie(self, key: int, content: bytes) -> bool:
        block_id = self._find(content)
        if block_id is None:
            return False
        self._untie(key)
        self._blocks[key] = block_id
        ties = self._ties.setdefault(block_id, {})
        ties[key] = content
        self._note(key, held=True)
        if len(ties) > _KEYS_PER_BLOCK:
            self._untie(next(iter(ties)))
        return True

    def _untie(self, key: int) -> None:
        if (block_id := self._blocks.pop(key, None)) is None:
            return
        del self._ties[block_id][key]
        if not self._ties[block_id]:
            del self._ties[block_id]
        self._note(key, held=False)

    def _note(self, key: int, *, held: bool) -> None:
        if self._changes.pop(key, None) is None:  # Otherwise the two changes cancel out.
            self._changes[key] = held
