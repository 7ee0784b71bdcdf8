"""The gateway's picture of the cluster.

The control plane vouches for the instances that it lists. The others are *unlisted*: all of them
while there is no control plane, those that have yet to rejoin a restarted one, and those that
left while a leg of ours was on them. An unlisted instance may well be alive, so it is kept while
it can be of use, and asked directly how it is.

The control plane knows only its own paths. An instance that this host has failed to reach is *cut
off*, listed or not: it is the last choice, and is asked directly until it answers.
"""

import random
import time
from collections.abc import Callable, Collection, Sequence

import msgspec

from kvrelay.v1 import cluster_pb2
from kvrelay.v1.cluster_pb2 import InstanceStatus, Model, Peer
from kvrelay.v1.types_pb2 import InstanceState, Role
from kvrelay_core.names import dp_instance_id, sidecar_id

STARTING = InstanceState.INSTANCE_STATE_STARTING
READY = InstanceState.INSTANCE_STATE_READY
DRAINING = InstanceState.INSTANCE_STATE_DRAINING
DRAINED = InstanceState.INSTANCE_STATE_DRAINED
SILENT = InstanceState.INSTANCE_STATE_SILENT
EVICTED = InstanceState.INSTANCE_STATE_EVICTED

Watcher = Callable[[Peer], None]

STRAGGLER_SECONDS = 600.0
"""How long after this instance has come up the others are still waited for."""


class _Card(msgspec.Struct):
    max_model_len: int | None = None


class _ModelFacts(msgspec.Struct):
    longest_context: int = 0
    data_parallel: bool = False


def max_model_len(peer: Peer) -> int | None:
    """An engine's limit, which is on its base model's card and not on its adapters'."""
    if not peer.models:
        return None
    return msgspec.json.decode(peer.models[0].card_json, type=_Card).max_model_len


def serves(peer: Peer, model: str) -> bool:
    """Whether `peer` has the model. As in vLLM, no name at all will do for any."""
    return any(not model or served.name == model for served in peer.models)


class Directory:
    def __init__(self, own: Peer) -> None:
        self.own_id = own.id
        self._own_ids = {own.id}
        self._peers = {own.id: own}
        self._listed: set[str] = set()
        self._cut_off: set[str] = set()
        self._rejoin_deadline: float | None = None
        self._watchers: dict[str, set[Watcher]] = {}
        self._facts: dict[str, _ModelFacts] | None = None
        self._complete = False
        self._all_came_up = False
        self._own_came_up_at: float | None = None

    @property
    def own(self) -> Peer:
        return self._peers[self.own_id]

    @property
    def own_ranks(self) -> list[Peer]:
        """The instances of this sidecar: one for each data-parallel rank of its engine."""
        return [self._peers[instance_id] for instance_id in self._own_ids]

    @property
    def cut_off(self) -> Collection[str]:
        return self._cut_off

    def is_own(self, instance_id: str) -> bool:
        return instance_id in self._own_ids

    def get(self, instance_id: str) -> Peer | None:
        return self._peers.get(instance_id)

    def peers(self) -> list[Peer]:
        """Every instance that is in the cluster, for all we know."""
        if self._rejoin_deadline is not None and time.monotonic() > self._rejoin_deadline:
            self._rejoin_deadline = None
            for instance_id in self._peers.keys() - self._listed:
                self._drop_if_unused(instance_id)
        return list(self._peers.values())

    def is_listed(self, instance_id: str) -> bool:
        return instance_id in self._listed

    def has_started(self) -> bool:
        """Whether the cluster's start is over. Instances that join later do not undo that."""
        if self._all_came_up or self._none_is_loading():
            return True
        since = self._own_came_up_at
        return since is not None and time.monotonic() - since >= STRAGGLER_SECONDS

    def apply(self, change: cluster_pb2.Directory, rejoin_seconds: float) -> None:
        if change.complete:
            self._complete = True
            self._listed.clear()
            self._rejoin_deadline = time.monotonic() + rejoin_seconds
        for peer in change.peers:
            if peer.role != Role.ROLE_FFN:
                self._listed.add(peer.id)
                self._put(peer)
        for instance_id in change.removed:
            self._listed.discard(instance_id)
            self.suspect(instance_id)
            self._drop_if_unused(instance_id)
        if self._complete and not self._all_came_up:
            self._all_came_up = self._none_is_loading()

    def control_lost(self) -> None:
        self._complete = False
        self._listed.clear()
        self._rejoin_deadline = None

    def observe(self, instance_id: str, status: InstanceStatus) -> None:
        """Take an instance's own word, unless the control plane speaks for it."""
        if (known := self.get(instance_id)) and not self.is_listed(instance_id):
            # Only the control plane knows of operators' decisions, and they still stand.
            decided = known.state in (DRAINING, DRAINED, EVICTED) and status.state == READY
            self._put(
                Peer(
                    id=instance_id,
                    peer_url=known.peer_url,
                    role=known.role,
                    state=known.state if decided else status.state,
                    incarnation=status.engine.incarnation,
                    models=status.models or known.models,
                    dp_rank=_dp_rank(known, status),
                    expert_outage=status.expert_need.outage,
                )
            )

    def observe_own(self, dp_rank: int, status: InstanceStatus) -> None:
        """As `observe`, for a rank of this sidecar's engine, which may be new."""
        instance_id = dp_instance_id(self.own_id, dp_rank)
        self._own_ids.add(instance_id)
        self._peers.setdefault(instance_id, Peer(id=instance_id, role=self.own.role))
        self.observe(instance_id, status)

    def suspect(self, instance_id: str) -> None:
        """Count an unlisted peer as silent until it speaks."""
        if (known := self.get(instance_id)) and not self.is_own(instance_id):
            status = InstanceStatus(state=SILENT)
            status.engine.incarnation = known.incarnation
            self.observe(instance_id, status)

    def note_path(self, instance_id: str, *, works: bool) -> None:
        """It holds for every data-parallel rank behind the same sidecar."""
        if works and instance_id not in self._cut_off:
            return
        ranks = {name for name in self._peers if sidecar_id(name) == sidecar_id(instance_id)}
        self._cut_off = self._cut_off - ranks if works else self._cut_off | ranks

    def to_avoid(self, model: str, failed: Sequence[str]) -> Sequence[str]:
        """`failed`, and the instances that are cut off unless the request has no other hope."""
        if not (self._cut_off and self.has_spare(model, failed)):
            return failed
        return [*failed, *sorted(self._cut_off.difference(failed))]

    def has_spare(self, model: str, avoid: Collection[str]) -> bool:
        """Whether another instance is ready, and within reach."""
        other = self.choose(model, {*avoid, *self._cut_off})
        return other is not None and other.state == READY

    def watch(self, instance_id: str, watcher: Watcher) -> None:
        """Tell `watcher` of each change to the instance, and keep the instance until `unwatch`."""
        self._watchers.setdefault(instance_id, set()).add(watcher)

    def unwatch(self, instance_id: str, watcher: Watcher) -> None:
        watchers = self._watchers[instance_id]
        watchers.remove(watcher)
        if not watchers:
            del self._watchers[instance_id]
            if self._listed and self._rejoin_deadline is None:
                self._drop_if_unused(instance_id)

    def unvouched(self) -> list[Peer]:
        """The peers that are cut off, and the unlisted ones that our legs depend on."""
        ids = (self._watchers.keys() - self._listed - self._own_ids) | self._cut_off
        return [self._peers[instance_id] for instance_id in ids]

    def choose(self, model: str, avoid: Collection[str] = ()) -> Peer | None:
        """The best instance to answer alone, chosen without the control plane."""

        def rank(peer: Peer) -> tuple[bool, bool, bool, bool, bool, float]:
            ready, decodes = peer.state == READY, peer.role != Role.ROLE_PREFILL
            alive = ready or peer.state in (DRAINING, DRAINED)
            reachable = peer.id not in self._cut_off
            return reachable, ready, alive, decodes, self.is_own(peer.id), random.random()

        model = self.resolve(model)
        candidates = [
            peer
            for peer in self.peers()
            if peer.id not in avoid and serves(peer, model) and self._is_worth_trying(peer)
        ]
        return max(candidates, key=rank, default=None)

    def latecomer(self, model: str, avoid: Collection[str]) -> Peer | None:
        """An instance that was ready, and that the control plane has yet to hear from."""
        peer = self.choose(model, {*avoid, *self._listed})
        return peer if peer and peer.state == READY else None

    @property
    def awaits_latecomers(self) -> bool:
        """Whether the control plane was joined so recently that others may be on their way."""
        return self._rejoin_deadline is not None and time.monotonic() <= self._rejoin_deadline

    def any_engine(self, avoid: Collection[str] = ()) -> Peer | None:
        """An instance of any model, for a request that every engine answers alike."""
        peers = [p for p in self.peers() if p.id not in avoid and p.state in (READY, DRAINING)]
        return max(
            peers, key=lambda p: (self.is_own(p.id), p.id not in self._cut_off), default=None
        )

    def knows(self, model: str) -> bool:
        model = self.resolve(model)
        return any(serves(peer, model) for peer in self.peers())

    def is_data_parallel(self, model: str) -> bool:
        """Whether any of the model's instances is one rank among several of its engine."""
        return self._model_facts(model).data_parallel

    def resolve(self, model: str) -> str:
        """The model that a request means. One that names none means this instance's."""
        return model or next((served.name for served in self.own.models), "")

    def models(self) -> list[Model]:
        by_name: dict[str, Model] = {}
        for peer in self.peers():
            for model in peer.models:
                by_name.setdefault(model.name, model)
        return list(by_name.values())

    def longest_context(self, model: str) -> int | None:
        """The largest max_model_len among the model's instances, if any has said."""
        return self._model_facts(model).longest_context or None

    def _model_facts(self, model: str) -> _ModelFacts:
        if self._facts is None:
            self._facts = {}
            for peer in self._peers.values():
                limit = max_model_len(peer) or 0
                for served in peer.models:
                    facts = self._facts.setdefault(served.name, _ModelFacts())
                    facts.longest_context = max(facts.longest_context, limit)
                    facts.data_parallel |= peer.HasField("dp_rank")
        return self._facts.get(self.resolve(model)) or _ModelFacts()

    def _none_is_loading(self) -> bool:
        return all(_came_up(self._peers[member]) for member in self._own_ids | self._listed)

    def _is_worth_trying(self, peer: Peer) -> bool:
        if self.is_own(peer.id) or self.is_listed(peer.id):
            return peer.state in (READY, DRAINING, DRAINED)
        # What we last heard of an unlisted peer may be long out of date.
        return peer.state != EVICTED

    def _put(self, peer: Peer) -> None:
        self._peers[peer.id] = peer
        self._facts = None
        if self._own_came_up_at is None and _came_up(self.own):
            self._own_came_up_at = time.monotonic()
        for watcher in list(self._watchers.get(peer.id, ())):
            watcher(peer)

    def _drop_if_unused(self, instance_id: str) -> None:
        used = instance_id in self._listed or instance_id in self._watchers
        if not used and not self.is_own(instance_id):
            self._peers.pop(instance_id, None)
            self._cut_off.discard(instance_id)
            self._facts = None


def _dp_rank(known: Peer, status: InstanceStatus) -> int | None:
    if status.engine.ranks:
        return status.engine.ranks[0].dp if status.engine.dp_size > 1 else None
    return known.dp_rank if known.HasField("dp_rank") else None


def _came_up(peer: Peer) -> bool:
    return bool(peer.models) or peer.state != STARTING
