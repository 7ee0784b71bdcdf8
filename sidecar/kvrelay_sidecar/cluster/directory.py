"""The gateway's picture of the cluster. It does no I/O, and the time comes in as an argument.

An instance is *listed* while the control plane reports on it. The others are *unlisted*: all of
them while there is no control plane, those that have yet to rejoin a restarted one, and those that
left while one of our legs was on them. An unlisted instance may well be alive, so it is kept while
it can be of use, and its sidecar is probed directly.

The control plane knows only of its own network paths. An instance that this host has failed to
reach is *unreachable*, listed or not. It is the last choice, and is probed until it answers.
"""

from collections.abc import Callable, Collection, Sequence

from kvrelay.v1 import cluster_pb2
from kvrelay.v1.cluster_pb2 import InstanceStatus, Model, Peer
from kvrelay.v1.types_pb2 import InstanceState, Role
from kvrelay_core.names import dp_instance_id, sidecar_id
from kvrelay_sidecar.cluster.model_facts import ModelFacts, facts_by_model, max_model_len

STARTING = InstanceState.INSTANCE_STATE_STARTING
READY = InstanceState.INSTANCE_STATE_READY
DRAINING = InstanceState.INSTANCE_STATE_DRAINING
DRAINED = InstanceState.INSTANCE_STATE_DRAINED
SILENT = InstanceState.INSTANCE_STATE_SILENT
EVICTED = InstanceState.INSTANCE_STATE_EVICTED

_OPEN_ENDED_TOKENS = 4096
"""The room that is sought for an output whose length the request leaves to the engine."""

Watcher = Callable[[Peer], None]

STARTUP_WAIT_SECONDS = 600.0
"""How long after this instance has come up `/health` waits for others that are still loading."""


def serves(peer: Peer, model: str) -> bool:
    """Whether `peer` has the model. As in vLLM, an empty name matches any model."""
    return any(not model or served.name == model for served in peer.models)


class Directory:
    """Every instance that this sidecar knows of, and the choice among them when it routes alone."""

    def __init__(self, own: Peer, tie_break: Callable[[], float]) -> None:
        """`tie_break` gives random numbers, which spread requests over equally good instances."""
        self.on_engine_lost: Callable[[str, str], None] = lambda *_: None
        """Is told the instance and the cause, whenever an engine dies or falls silent."""
        self._tie_break = tie_break
        self.own_id = own.id
        self._own_ids = {own.id}
        self._peers = {own.id: own}
        """It holds every own, listed, watched and unreachable instance."""
        self._listed: set[str] = set()
        self._unreachable: set[str] = set()
        self._rejoin_deadline: float | None = None
        """Until then, unlisted instances may still rejoin a control plane that we just joined."""
        self._watchers: dict[str, dict[Watcher, None]] = {}
        """The inner dictionaries are ordered sets, so that a simulation replays exactly."""
        self._facts: dict[str, ModelFacts] | None = None
        """A cache by model name, which any change to `_peers` clears."""
        self._complete = False
        """Whether the current control plane has sent its whole directory."""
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
    def unreachable(self) -> Collection[str]:
        return self._unreachable

    def is_own(self, instance_id: str) -> bool:
        return instance_id in self._own_ids

    def get(self, instance_id: str) -> Peer | None:
        return self._peers.get(instance_id)

    def peers(self) -> list[Peer]:
        """Every instance that is in the cluster, for all we know."""
        return list(self._peers.values())

    def is_listed(self, instance_id: str) -> bool:
        return instance_id in self._listed

    def has_started(self, now: float) -> bool:
        """Whether the cluster's start is over. Instances that join later do not undo that."""
        if self._all_came_up or self._none_is_loading():
            return True
        since = self._own_came_up_at
        return since is not None and now - since >= STARTUP_WAIT_SECONDS

    def apply(self, now: float, change: cluster_pb2.Directory, rejoin_seconds: float) -> None:
        """After a complete directory, the caller must call `expire` in `rejoin_seconds`."""
        if change.complete:
            self._complete = True
            self._listed.clear()
            self._rejoin_deadline = now + rejoin_seconds
        for peer in change.peers:
            if peer.role != Role.ROLE_FFN:
                self._listed.add(peer.id)
                self._put(peer)
        for instance_id in change.removed:
            self._listed.discard(instance_id)
            self.suspect(instance_id)
            self._drop_if_unused(instance_id)
        self._note_own_startup(now)
        if self._complete and not self._all_came_up:
            self._all_came_up = self._none_is_loading()

    def expire(self, now: float) -> None:
        """Forget the instances that have not rejoined in time, unless a leg still runs on them."""
        if self._rejoin_deadline is not None and now >= self._rejoin_deadline:
            self._rejoin_deadline = None
            for instance_id in self._peers.keys() - self._listed:
                self._drop_if_unused(instance_id)

    def control_lost(self) -> None:
        self._complete = False
        self._listed.clear()
        self._rejoin_deadline = None

    def observe(self, instance_id: str, status: InstanceStatus) -> None:
        """Record the status that an instance gives of itself, unless the control plane lists it."""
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

    def observe_own(self, now: float, dp_rank: int, status: InstanceStatus) -> None:
        """As `observe`, for a rank of this sidecar's engine, which may be new."""
        instance_id = dp_instance_id(self.own_id, dp_rank)
        self._own_ids.add(instance_id)
        self._peers.setdefault(instance_id, Peer(id=instance_id, role=self.own.role))
        self.observe(instance_id, status)
        self._note_own_startup(now)

    def suspect(self, instance_id: str) -> None:
        """Count an unlisted peer as silent until it answers a probe."""
        if (known := self.get(instance_id)) and not self.is_own(instance_id):
            status = InstanceStatus(state=SILENT)
            status.engine.incarnation = known.incarnation
            self.observe(instance_id, status)

    def note_path(self, instance_id: str, *, works: bool) -> None:
        """Record whether this host reaches an instance, and so all ranks of the same sidecar."""
        if works and instance_id not in self._unreachable:
            return
        ranks = {name for name in self._peers if sidecar_id(name) == sidecar_id(instance_id)}
        self._unreachable = self._unreachable - ranks if works else self._unreachable | ranks

    def to_avoid(self, model: str, failed: Sequence[str]) -> Sequence[str]:
        """Return `failed`, plus the unreachable instances if the request can do without them."""
        if not (self._unreachable and self.has_spare(model, failed)):
            return failed
        return [*failed, *sorted(self._unreachable.difference(failed))]

    def too_short(
        self, model: str, prompt_tokens: int, output_tokens: int | None, avoid: Collection[str] = ()
    ) -> list[str]:
        """The instances whose context would not hold a request's leg. Engines differ in that during
        a rollout. If no ready instance is long enough, those with the longest context will do."""
        facts = self._model_facts(model)
        total = prompt_tokens + (_OPEN_ENDED_TOKENS if output_tokens is None else output_tokens)
        if facts.shortest_context >= min(total, facts.longest_context):
            return []
        contexts, peers = facts.contexts, self._peers
        ready = {name for name in contexts if name not in avoid and peers[name].state == READY}
        prefills = {name for name in contexts if peers[name].role == Role.ROLE_PREFILL}
        longest = max((contexts[name] for name in ready), default=0)
        longest_decode = max((contexts[name] for name in ready - prefills), default=0)
        if output_tokens is None and prompt_tokens < longest_decode:
            # An answer that only might be longer is not worth having a prefill instance write it.
            total = min(total, longest_decode)
        return [
            name
            for name, context in contexts.items()
            if context < min(prompt_tokens + 1 if name in prefills else total, longest)
        ]

    def has_spare(self, model: str, avoid: Collection[str]) -> bool:
        """Whether another instance is ready, and within reach."""
        other = self.choose(model, {*avoid, *self._unreachable})
        return other is not None and other.state == READY

    def watch(self, instance_id: str, watcher: Watcher) -> None:
        """Tell `watcher` of each change to the instance, and keep the instance until `unwatch`."""
        self._watchers.setdefault(instance_id, {})[watcher] = None

    def unwatch(self, instance_id: str, watcher: Watcher) -> None:
        watchers = self._watchers[instance_id]
        del watchers[watcher]
        if not watchers:
            del self._watchers[instance_id]
            if self._listed and self._rejoin_deadline is None:
                self._drop_if_unused(instance_id)

    def to_probe(self) -> list[Peer]:
        """The peers that are unreachable, and the unlisted ones that our legs depend on."""
        ids = (self._watchers.keys() - self._listed - self._own_ids) | self._unreachable
        return [self._peers[instance_id] for instance_id in ids]

    def choose(self, model: str, avoid: Collection[str] = ()) -> Peer | None:
        """The best instance to answer alone, chosen without the control plane."""

        def rank(peer: Peer) -> tuple[bool, bool, bool, bool, bool, float]:
            ready, decodes = peer.state == READY, peer.role != Role.ROLE_PREFILL
            alive = ready or peer.state in (DRAINING, DRAINED)
            reachable = peer.id not in self._unreachable
            return reachable, ready, alive, decodes, self.is_own(peer.id), self._tie_break()

        model = self.resolve(model)
        candidates = [
            peer
            for peer in self.peers()
            if peer.id not in avoid and serves(peer, model) and self._is_worth_trying(peer)
        ]
        return max(candidates, key=rank, default=None)

    def not_yet_rejoined(self, model: str, avoid: Collection[str]) -> Peer | None:
        """An instance that was ready, and that the control plane has yet to hear from."""
        peer = self.choose(model, {*avoid, *self._listed})
        return peer if peer and peer.state == READY else None

    @property
    def awaits_rejoins(self) -> bool:
        """Whether the control plane was joined so recently that others may yet rejoin it."""
        return self._rejoin_deadline is not None

    def any_engine(self, avoid: Collection[str] = ()) -> Peer | None:
        """An instance of any model, for a request that every engine answers alike."""
        peers = [p for p in self.peers() if p.id not in avoid and p.state in (READY, DRAINING)]
        return max(
            peers, key=lambda p: (self.is_own(p.id), p.id not in self._unreachable), default=None
        )

    def knows(self, model: str) -> bool:
        model = self.resolve(model)
        return any(serves(peer, model) for peer in self.peers())

    def is_data_parallel(self, model: str) -> bool:
        """Whether any of the model's instances is one rank among several of its engine."""
        return self._model_facts(model).data_parallel

    def exchanges_media(self, model: str) -> bool:
        """Whether all of the model's engines would know an image by the same hash."""
        hashings = self._model_facts(model).media_hashings
        return len(hashings) == 1 and all(hashings)

    def cache_name(self, model: str) -> str:
        """The name that goes into prefix keys. A model's aliases share one, and adapters do not."""
        return self._model_facts(model).cache_name or self.resolve(model)

    def resolve(self, model: str) -> str:
        """The model that a request means. A request that names none means this instance's model."""
        return model or next((served.name for served in self.own.models), "")

    def models(self) -> list[Model]:
        """Each model's card comes from the same instance on every sidecar: one whose context is
        the longest, since that is the longest request that the cluster can serve."""
        by_name = {model.name: model for peer in self.peers() for model in peer.models}
        for peer in sorted(self.peers(), key=lambda peer: (max_model_len(peer) or 0, peer.id)):
            by_name.update((model.name, model) for model in peer.models)
        return list(by_name.values())

    def longest_context(self, model: str) -> int | None:
        """The largest max_model_len among the model's instances, if any has said."""
        return self._model_facts(model).longest_context or None

    def _model_facts(self, model: str) -> ModelFacts:
        if self._facts is None:
            self._facts = facts_by_model(self._peers.values())
        return self._facts.get(self.resolve(model)) or ModelFacts()

    def _none_is_loading(self) -> bool:
        return all(_came_up(self._peers[member]) for member in self._own_ids | self._listed)

    def _is_worth_trying(self, peer: Peer) -> bool:
        if self.is_own(peer.id) or self.is_listed(peer.id):
            return peer.state in (READY, DRAINING, DRAINED)
        # What we last heard of an unlisted peer may be long out of date.
        return peer.state != EVICTED

    def _note_own_startup(self, now: float) -> None:
        if self._own_came_up_at is None and _came_up(self.own):
            self._own_came_up_at = now

    def _put(self, peer: Peer) -> None:
        before, self._peers[peer.id] = self._peers.get(peer.id), peer
        self._facts = None
        if before and before.state != EVICTED:
            if before.incarnation not in ("", peer.incarnation):
                self.on_engine_lost(peer.id, "its engine is gone")
            elif peer.state == SILENT and before.state != SILENT:
                self.on_engine_lost(peer.id, "it has fallen silent")
        for watcher in list(self._watchers.get(peer.id, ())):
            watcher(peer)

    def _drop_if_unused(self, instance_id: str) -> None:
        used = instance_id in self._listed or instance_id in self._watchers
        if not used and not self.is_own(instance_id):
            self._peers.pop(instance_id, None)
            self._unreachable.discard(instance_id)
            self._facts = None


def _dp_rank(known: Peer, status: InstanceStatus) -> int | None:
    if status.engine.ranks:
        return status.engine.ranks[0].dp if status.engine.dp_size > 1 else None
    return known.dp_rank if known.HasField("dp_rank") else None


def _came_up(peer: Peer) -> bool:
    return bool(peer.models) or peer.state != STARTING
