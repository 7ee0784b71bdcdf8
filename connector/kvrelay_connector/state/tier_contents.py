"""Which blocks the tiers below the block pool hold, as their connectors' events have told.

An event names a block by the low 64 bits of vLLM's hash, which is its *digest* here.
"""

from collections.abc import Iterable

from kvrelay.v1.connector_pb2 import MEDIUM_DISK, MEDIUM_HOST, Medium

MAX_BLOCKS = 1 << 20
"""The most that are remembered of one medium. A file system's tier reports no deletions."""


def digest_of(content: bytes | int) -> int:
    return content if isinstance(content, int) else int.from_bytes(content[-8:])


class TierContents:
    """The engine's thread writes this, and the sidecar link's thread also reads it."""

    def __init__(self, groups: Iterable[int] = (0,), *, needs_all_groups: bool = False) -> None:
        """With `needs_all_groups`, a block counts only if each of these groups has stored it."""
        self._all_groups = sum(1 << group for group in groups)
        self._needs_all_groups = needs_all_groups
        self._media: dict[Medium.ValueType, dict[int, int]] = {MEDIUM_HOST: {}, MEDIUM_DISK: {}}
        """For each medium, the fastest first: by digest, a mask of the groups that are there."""

    def __bool__(self) -> bool:
        return any(self._media.values())

    @property
    def host_blocks(self) -> int:
        return len(self._media[MEDIUM_HOST])

    def medium(self, digest: int) -> Medium.ValueType | None:
        """The fastest medium that has the block."""
        for medium, blocks in self._media.items():
            groups = blocks.get(digest, 0)
            if groups == self._all_groups or (groups and not self._needs_all_groups):
                return medium
        return None

    def store(self, medium: Medium.ValueType, group: int | None, digests: list[int]) -> list[int]:
        """Returns the blocks whose medium may have changed. No `group` stands for all of them."""
        blocks, mask = self._media[medium], self._mask(group)
        for digest in digests:
            blocks[digest] = blocks.get(digest, 0) | mask
        if len(blocks) <= MAX_BLOCKS:
            return digests
        # Forget in batches, since a dict is slow to find its first key after many deletions.
        oldest = list(blocks)[: len(blocks) - MAX_BLOCKS * 31 // 32]
        self.remove(medium, None, oldest)
        return digests + oldest

    def remove(self, medium: Medium.ValueType, group: int | None, digests: Iterable[int]) -> None:
        blocks, others = self._media[medium], ~self._mask(group)
        for digest in digests:
            if left := blocks.get(digest, 0) & others:
                blocks[digest] = left
            else:
                blocks.pop(digest, None)

    def clear(self) -> list[int]:
        """Forget every block, and return them."""
        digests = [digest for blocks in self._media.values() for digest in blocks]
        self._media = {medium: {} for medium in self._media}
        return digests

    def _mask(self, group: int | None) -> int:
        return self._all_groups if group is None else 1 << group
