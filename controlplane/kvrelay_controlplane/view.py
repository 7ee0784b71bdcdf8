"""What operators may ask about the cluster. Nothing here changes it."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from kvrelay.v1 import admin_pb2 as admin
from kvrelay_controlplane.admission import Admission
from kvrelay_controlplane.context import Context
from kvrelay_controlplane.ledger import Ledger
from kvrelay_controlplane.links import Links
from kvrelay_controlplane.pairing import Pairer
from kvrelay_controlplane.records import Entry, describe
from kvrelay_controlplane.registry import Registry
from kvrelay_controlplane.tracker import Tracker


@dataclass(frozen=True, slots=True)
class View:
    _context: Context
    _registry: Registry
    _ledger: Ledger
    _links: Links
    _pairer: Pairer
    _tracker: Tracker
    _admission: Admission

    @property
    def live_transfers(self) -> int:
        return len(self._tracker.live)

    @property
    def queued_requests(self) -> int:
        return len(self._admission.backlog)

    @property
    def links_down(self) -> int:
        return len(self._links.down())

    def blocked_pairs(self) -> Iterator[admin.BlockedPair]:
        return self._pairer.blocked()

    def recommendations(self) -> list[admin.Recommendation]:
        return []

    def instance(self, instance_id: str) -> admin.Instance | None:
        found = self._registry.get(instance_id)
        return found.to_proto(self._ledger[instance_id]) if found else None

    def instances(self) -> list[admin.Instance]:
        by_id = sorted(self._registry, key=lambda instance: instance.id)
        return [instance.to_proto(self._ledger[instance.id]) for instance in by_id]

    def serves(self, instance_id: str, model: str) -> bool:
        """Under any of its names."""
        found = self._registry.get(instance_id)
        return bool(found and any(served.name == model for served in found.models))

    def transfer(self, now: float, name: str) -> admin.Transfer | None:
        """By its id, or else the newest of the request that a client knows by this name."""
        live, history = self._tracker.live, self._tracker.history
        if name and name not in live and not history.get(name):
            for newest in self.transfers(now, admin.TransferFilter(request_id=name), 1):
                name = newest.record().id
        if name in live:
            return describe(live[name], now, timelines=True)
        entry = history.get(name)
        return entry.record() if entry else None

    def recent(self, limit: int) -> list[Entry]:
        """The last to have finished."""
        return list(itertools.islice(self._tracker.history, limit))

    def transfers(
        self, now: float, wanted: admin.TransferFilter, limit: int, before: float = float("inf")
    ) -> list[Entry]:
        """The newest that match, among those whose order is less than `before`."""
        live = (Entry.of(describe(t, now), t.order) for t in self._tracker.live.values())
        entries = itertools.chain(live, () if wanted.live else self._tracker.history)
        matching = (entry for entry in entries if entry.order < before)
        if wanted.ListFields():
            matching = (entry for entry in matching if entry.matches(wanted))
        return heapq.nlargest(limit, matching, key=lambda entry: entry.order)
