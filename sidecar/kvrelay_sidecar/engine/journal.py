"""What a connector has lately reported about each lease and load, to be told to a new leader."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kvrelay.v1.connector_pb2 import Report

_ABOUT_LOADS = {"load_waiting", "load_reserved", "chunk_arrived", "pull_failed", "load_finished"}


@dataclass(slots=True)
class _Entry:
    mentioned: float
    """When the connector last reported on the lease or load, or listed it as held."""
    reports: list[tuple[float, Report]] = field(default_factory=list)


class Journal:
    """Keeps reports by lease id, or for a load by transfer id.

    An entry outlasts its lease or load, since the report of the end may have reached no leader.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def record(self, now: float, report: Report) -> None:
        match kind := report.WhichOneof("kind"):
            case "holdings":
                self._mention(now, report.holdings.lease_ids)
                self._mention(now, report.holdings.load_progress)
                return
            case "chunk_announced" | "lease_ended":
                name = getattr(report, kind).lease_id
            case str() if kind in _ABOUT_LOADS:
                name = getattr(report, kind).transfer_id
            case _:
                return
        entry = self._entries.get(name) or self._entries.setdefault(name, _Entry(now))
        entry.mentioned = now
        entry.reports.append((now, report))

    def forget(self, lease_id: str) -> None:
        self._entries.pop(lease_id, None)

    def forget_before(self, moment: float) -> None:
        self._entries = {n: entry for n, entry in self._entries.items() if entry.mentioned > moment}

    def replay(self, now: float) -> Iterator[Report]:
        """Yield each entry's reports in order, with a chunk's elapsed time brought up to `now`."""
        for entry in self._entries.values():
            for made, report in entry.reports:
                if not report.HasField("chunk_arrived"):
                    yield report
                    continue
                aged = Report(chunk_arrived=report.chunk_arrived)
                aged.chunk_arrived.elapsed_ms += (now - made) * 1000
                yield aged

    def _mention(self, now: float, names: Iterable[str]) -> None:
        for name in names:
            if entry := self._entries.get(name):
                entry.mentioned = now
