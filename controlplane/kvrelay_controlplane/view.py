"""What operators may ask about the cluster. Nothing here changes it."""

import heapq
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1.experts_pb2 import ExpertPool
from kvrelay_controlplane.base.context import MAX_NAME, Context
from kvrelay_controlplane.controllers.adapters import Adapter, Adapters
from kvrelay_controlplane.controllers.cache_sync import CacheSync
from kvrelay_controlplane.controllers.experts.pools import ExpertPools
from kvrelay_controlplane.controllers.rebalancing import Rebalancer
from kvrelay_controlplane.fleet.candidates import Phase
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.links import Links
from kvrelay_controlplane.fleet.prefix_index import PrefixIndex
from kvrelay_controlplane.fleet.profiles import EngineProfile
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.fleet.traffic import Outcome, Traffic
from kvrelay_controlplane.requests.admission import Admission
from kvrelay_controlplane.requests.records import Records
from kvrelay_controlplane.transfers.records import Entry, describe
from kvrelay_controlplane.transfers.tracker import Tracker
from kvrelay_core.timing import duration


class Gauges(NamedTuple):
    """The numbers in `admin.Instance`, at a fraction of its cost."""

    id: str
    role: int
    state: int
    pinned_blocks: int
    free_blocks: int
    active_requests: int


@dataclass(frozen=True, slots=True)
class View:
    """The read-only side of `Cluster`, for the admin API, the status page and the metrics."""

    _context: Context
    _registry: Registry
    _ledger: Ledger
    _links: Links
    _tracker: Tracker
    _admission: Admission
    _index: PrefixIndex
    _caches: CacheSync
    _rebalancer: Rebalancer
    _experts: ExpertPools
    _traffic: Traffic
    _records: Records
    _adapters: Adapters

    @property
    def live_transfers(self) -> int:
        return len(self._tracker.live)

    @property
    def queued_requests(self) -> int:
        return self._admission.queue.size

    @property
    def links_down(self) -> int:
        return len(self._links.down())

    @property
    def resting_instances(self) -> int:
        return sum(bool(instance.rest) for instance in self._registry)

    @property
    def cached_keys(self) -> int:
        return len(self._index)

    @property
    def resyncs(self) -> int:
        return self._caches.resyncs

    @property
    def role_changes(self) -> int:
        return self._rebalancer.role_changes

    def blocked_pairs(self) -> Iterator[admin.BlockedPair]:
        """The pairs whose link is down, and those whose engines do not fit."""
        for link, why in self._links.down().items():
            yield admin.BlockedPair(prefill=link.source, decode=link.sink, detail=why)
        alike: dict[tuple[str, EngineProfile], list[Instance]] = {}
        for instance in self._registry:
            if instance.profile:
                alike.setdefault((instance.model, instance.profile), []).append(instance)
        for ours, theirs in itertools.product(alike, repeat=2):
            if ours[0] == theirs[0] and (why := ours[1].feeding(theirs[1]).obstacle):
                prefills = [i for i in alike[ours] if Phase.PREFILL.suits(i.role)]
                decodes = [i for i in alike[theirs] if Phase.DECODE.suits(i.role)]
                for p, d in itertools.product(prefills, decodes):
                    if p is not d:
                        yield admin.BlockedPair(prefill=p.id, decode=d.id, detail=why)

    def recommendations(self) -> list[admin.Recommendation]:
        return list(self._rebalancer.recommendations(self._registry))

    def attainments(self) -> Iterator[admin.Attainment]:
        objectives = {i.model: i.objectives for i in self._registry if i.engine and i.objectives}
        for model, its in sorted(objectives.items()):
            outcomes = self._traffic[model].outcomes
            yield admin.Attainment(
                model=model,
                first_token_objective=duration(its.first_token),
                token_gap_objective=duration(its.token_gap),
                **{outcome.value: outcomes[outcome] for outcome in Outcome},
            )

    def expert_pools(self) -> list[ExpertPool]:
        return list(self._experts.describe())

    def gauges(self) -> Iterator[Gauges]:
        for i in self._registry:
            active = len(self._ledger[i.id].claims)
            yield Gauges(i.id, i.role, i.state, i.pinned_blocks, i.free_blocks, active)

    def instance(self, instance_id: str) -> admin.Instance | None:
        found = self._registry.get(instance_id)
        return found.to_proto(self._ledger[instance_id]) if found else None

    def instances(self) -> list[admin.Instance]:
        by_id = sorted(self._registry, key=lambda instance: instance.id)
        return [instance.to_proto(self._ledger[instance.id]) for instance in by_id]

    def serves(self, instance_id: str, model: str) -> bool:
        """Whether the instance serves the model, under any of its names."""
        found = self._registry.get(instance_id)
        return bool(found and any(served.name == model for served in found.models))

    def adapters(self) -> dict[str, Adapter]:
        return dict(sorted(self._adapters.by_name.items()))

    def adapter_status(self, adapter: Adapter) -> admin.AdapterStatus:
        return self._adapters.status(adapter)

    def requests(
        self, now: float, wanted: admin.RequestFilter, limit: int, before: float = float("inf")
    ) -> dict[int, admin.Request]:
        """The newest requests that match, by their order, which is less than `before`."""
        found = self._records.newest(wanted, limit, before)
        return {record.order: self._records.describe(record, now) for record in found}

    def request(self, now: float, name: str) -> admin.Request | None:
        found = self.requests(now, admin.RequestFilter(id=name[:MAX_NAME]), 1) if name else {}
        return next(iter(found.values()), None)

    def transfer(self, now: float, name: str) -> admin.Transfer | None:
        """The transfer with this id, or else the newest one of the client request with this id."""
        live, history = self._tracker.live, self._tracker.history
        if name and name not in live and not history.get(name):
            for newest in self.transfers(now, admin.TransferFilter(request_id=name), 1):
                name = newest.record().id
        if name in live:
            return describe(live[name], now, timelines=True)
        entry = history.get(name)
        return entry.record() if entry else None

    def recent(self, limit: int) -> list[Entry]:
        """The transfers that finished last, newest first."""
        return list(itertools.islice(self._tracker.history, limit))

    def transfers(
        self, now: float, wanted: admin.TransferFilter, limit: int, before: float = float("inf")
    ) -> list[Entry]:
        """The newest transfers that match, among those whose order is less than `before`."""
        live = (Entry.of(describe(t, now), t.order) for t in self._tracker.live.values())
        entries = itertools.chain(live, () if wanted.live else self._tracker.history)
        matching = (entry for entry in entries if entry.order < before)
        if wanted.ListFields():
            matching = (entry for entry in matching if entry.matches(wanted))
        return heapq.nlargest(limit, matching, key=lambda entry: entry.order)
