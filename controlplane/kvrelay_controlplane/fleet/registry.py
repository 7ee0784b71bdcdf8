"""The instances in the cluster, and the directory of them that every gateway gets."""

from collections import Counter
from collections.abc import Iterable, Iterator

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Directory, InstanceStatus, JoinResponse, Register
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.base.effects import InstanceChanged
from kvrelay_controlplane.base.objectives import Objectives
from kvrelay_controlplane.fleet.candidates import CandidateSets
from kvrelay_controlplane.fleet.instance import Decision, Instance
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.profiles import EngineProfiles
from kvrelay_core.names import sidecar_id

_UNDRAINED = (types.INSTANCE_STATE_READY, types.INSTANCE_STATE_DRAINING)


class Registry:
    """Finds instances by id, model or sidecar, and publishes each change to one of them."""

    def __init__(self, context: Context, ledger: Ledger, candidates: CandidateSets) -> None:
        self._context = context
        self._ledger = ledger
        self._candidates = candidates
        self._profiles = EngineProfiles()
        self._instances: dict[str, Instance] = {}
        self._published: dict[str, bytes] = {}
        """For each instance, the serialized `Directory` that last described it."""
        self._peers: dict[str, None] = {}
        """The ids in the directory. FFN workers are left out, or a gateway might route to one."""
        self._by_model: dict[str, dict[str, Instance]] = {}
        self._base_models: Counter[str] = Counter()
        self._by_sidecar: dict[str, dict[str, Instance]] = {}
        self.get = self._instances.get

    def __iter__(self) -> Iterator[Instance]:
        return iter(self._instances.values())

    def __len__(self) -> int:
        return len(self._instances)

    @property
    def knows_models(self) -> bool:
        return bool(self._by_model)

    def serving(self, model: str) -> Iterable[Instance]:
        """The instances, in any state, that answer to this name."""
        return self._by_model.get(model, {}).values()

    def serves(self, instance_id: str, model: str) -> bool:
        return instance_id in self._by_model.get(model, ())

    def other_ranks(self, instance_id: str) -> list[Instance]:
        """The further data-parallel ranks of the sidecar with this id."""
        return [i for i in self._by_sidecar.get(instance_id, {}).values() if i.id != instance_id]

    def is_busy(self, instance_id: str) -> bool:
        instance = self.get(instance_id)
        return bool(instance and instance.is_busy(self._ledger[instance_id]))

    def default_model(self, gateway: Instance) -> str:
        """The gateway's own model. While that is unknown, the cluster's if it has just one."""
        return gateway.model or (
            next(iter(self._base_models)) if len(self._base_models) == 1 else ""
        )

    def add(self, register: Register, decision: Decision, protocol_version: int) -> Instance:
        """Add an instance. It replaces any with the same id, so gateways never see that id gone."""
        instance = Instance(register, decision, protocol_version)
        if previous := self.get(instance.id):
            self._delist(previous)
            instance.inherit(previous)
            if instance.is_ffn and not previous.is_ffn:
                self._tell_peers(Directory(removed=[instance.id]))
        elif self._context.policy.rebalance and not decision.role and _was_rebalanced(register):
            instance.rebalance_to(register.last_role)
        self._take_status(instance, register.status)
        self._instances[instance.id] = instance
        self._by_sidecar.setdefault(sidecar_id(instance.id), {})[instance.id] = instance
        self.send_settings(instance)
        self.publish(instance)
        directory = self._context.message(instance.id).directory
        directory.complete = True
        if not instance.is_ffn:
            self._peers[instance.id] = None
            directory.MergeFromString(b"".join([self._published[peer] for peer in self._peers]))
        return instance

    def remove(self, instance: Instance) -> None:
        self._context.emit(
            InstanceChanged(instance.to_proto(self._ledger[instance.id]), removed=True)
        )
        self._delist(instance)
        self._ledger.set_engine(instance.id, None)
        if not instance.is_ffn:
            self._tell_peers(Directory(removed=[instance.id]))
        self._review_first_rank(instance)

    def set_status(self, instance: Instance, status: InstanceStatus) -> None:
        """The caller must then call `publish`."""
        self._unlist_models(instance)
        self._take_status(instance, status)
        if self._objectives_of(instance) != instance.objectives:
            self.send_settings(instance)

    def send_settings(self, instance: Instance) -> None:
        """They follow from the policy, and from the names of the instance's model."""
        instance.set_objectives(self._objectives_of(instance))
        settings = self._context.settings(instance.protocol_version, instance.objectives)
        self._context.send(instance.id, settings)

    def derive_state(self, instance: Instance) -> types.InstanceState.ValueType:
        """Rank 0, which has its sidecar's id, is drained only once all other ranks are too.

        That is because whoever waits for a sidecar's drain is about to stop all of its ranks.
        """
        state = instance.derive_state(self._ledger[instance.id])
        drained = state == types.INSTANCE_STATE_DRAINED
        if drained and any(rank.state in _UNDRAINED for rank in self.other_ranks(instance.id)):
            return types.INSTANCE_STATE_DRAINING
        return state

    def publish(self, instance: Instance) -> None:
        """Bring the instance's state up to date, and tell the gateways if its entry changed."""
        instance.set_state(self.derive_state(instance))
        self.update_candidate(instance)
        change = Directory(peers=[instance.to_peer()])
        if (encoded := change.SerializeToString()) != self._published.get(instance.id):
            self._published[instance.id] = encoded
            if not instance.is_ffn:
                self._tell_peers(change)
            self.announce(instance)
            self._review_first_rank(instance)

    def announce(self, instance: Instance) -> None:
        """Tell the log and the admin API's watchers that the instance has changed."""
        self._context.emit(InstanceChanged(instance.to_proto(self._ledger[instance.id])))

    def update_candidate(self, instance: Instance) -> None:
        """Bring the instance's entries in the candidate sets up to date, unless it has left."""
        if self.get(instance.id) is instance:
            self._candidates.update(instance, self._ledger[instance.id])

    def _objectives_of(self, instance: Instance) -> Objectives:
        return self._context.policy.objectives(model.name for model in instance.models)

    def _tell_peers(self, change: Directory) -> None:
        self._context.broadcast(tuple(self._peers), JoinResponse(directory=change))

    def _review_first_rank(self, instance: Instance) -> None:
        """A change to a later data-parallel rank may complete the drain of rank 0."""
        first = self.get(sidecar_id(instance.id))
        if first and first.id != instance.id and first.is_draining:
            self.publish(first)

    def _take_status(self, instance: Instance, status: InstanceStatus) -> None:
        instance.take_status(status, self._profiles)
        for model in instance.models:
            self._by_model.setdefault(model.name, {})[instance.id] = instance
        self._base_models += Counter(model.name for model in instance.models[:1])
        self._ledger.set_engine(instance.id, instance.engine)

    def _delist(self, instance: Instance) -> None:
        del self._instances[instance.id], self._published[instance.id]
        self._peers.pop(instance.id, None)
        self._candidates.remove(instance.id)
        self._unlist_models(instance)
        _discard(self._by_sidecar, sidecar_id(instance.id), instance)

    def _unlist_models(self, instance: Instance) -> None:
        self._base_models -= Counter(model.name for model in instance.models[:1])
        for model in instance.models:
            _discard(self._by_model, model.name, instance)


def _was_rebalanced(register: Register) -> bool:
    """Whether an earlier leader had moved this instance between prefill and decode."""
    return {register.role, register.last_role} == {types.ROLE_PREFILL, types.ROLE_DECODE}


def _discard(groups: dict[str, dict[str, Instance]], name: str, instance: Instance) -> None:
    group = groups.get(name, {})
    group.pop(instance.id, None)
    if not group:
        groups.pop(name, None)
