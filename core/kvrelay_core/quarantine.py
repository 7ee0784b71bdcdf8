"""The requests that are refused for a while, because they are suspected of stopping engines."""

from collections.abc import Iterator

from kvrelay.v1.cluster_pb2 import Quarantine
from kvrelay_core.timing import duration, seconds

MAX_QUARANTINED = 1024
"""Beyond this many, the request that was added first is let go."""
_DIGEST_BYTES = 32
_MAX_CAUSE = 1024


class Quarantined:
    """Each gateway has one of these lists, and so does the control plane, which passes it on."""

    def __init__(self) -> None:
        self._entries: dict[bytes, tuple[float, str]] = {}
        """By digest, when the quarantine ends and what its cause is."""

    def add(self, now: float, entry: Quarantine) -> None:
        ends = now + seconds(entry.remaining)
        self._entries[entry.digest[:_DIGEST_BYTES]] = ends, entry.cause[:_MAX_CAUSE]
        if len(self._entries) > MAX_QUARANTINED:
            del self._entries[next(iter(self._entries))]

    def is_empty(self, now: float) -> bool:
        entries = self._entries
        while entries and entries[oldest := next(iter(entries))][0] <= now:
            del entries[oldest]
        return not entries

    def find(self, now: float, digest: bytes) -> Quarantine | None:
        ends, cause = self._entries.get(digest, (now, ""))
        if ends <= now:
            return None
        return Quarantine(digest=digest, remaining=duration(ends - now), cause=cause)

    def entries(self, now: float) -> Iterator[Quarantine]:
        return filter(None, (self.find(now, digest) for digest in self._entries))
