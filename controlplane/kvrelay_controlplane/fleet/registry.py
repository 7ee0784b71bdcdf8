"""Who is in the cluster, and telling everyone."""

from collections import Counter
from collections.abc import Iterable, Iterator

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Directory, InstanceStatus, JoinResponse, Register
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.base.effects import InstanceChanged
from kvrelay_controlplane.fleet.candidates import CandidateSets
from kvrelay_controlplane.fleet.instance import Decision, Instance
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.profiles import EngineProfiles
from kvrelay_core.names import sidecar_id

_AT_WORK = (types.INSTANCE_STATE_READY, types.INSTANCE_STATE_DRAINING)


class Registry:
    def __init__(self, context: Context, ledger: Ledger, pools: CandidateSets) -> None:
        self._context = context
        self._ledger = ledger
        self._pools = pools
        self._kinds = EngineProfiles()
        self._instances: dict[str, Instance] = {}
        self._peers: dict[str, Instance] = {}
        """Those in the directory. FFN workers are not: a gateway might send one a request."""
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

    def other_ranks(self, instance_id: str) -> list[Instance]:
        """The further data-parallel ranks of the sidecar with this id."""
        return [i for i in self._by_sidecar.get(instance_id, {}).values() if i.id != instance_id]

    def is_busy(self, instance_id: str) -> bool:
        instance = self.get(instance_id)
        return bool(instance and instance.is_busy(self._ledger[instance_id]))

    def default_model(self, gateway: Instance) -> str:
        """The gateway's own, or while that is unknown the cluster's only one."""
        return gateway.model or (
            next(iter(self._base_models)) if len(self._base_models) == 1 else ""
        )

    def add(self, register: Register, decision: Decision, protocol_version: int) -> Instance:
        """Enrol a sidecar in place of any namesake, so that nobody sees a gap between the two."""
        instance = Instance(
            id=register.instance_id,
            sidecar_incarnation=register.sidecar_incarnation,
            started_as=register.role,
            url=register.url,
            peer_url=register.peer_url,
            decision=decision,
            protocol_version=protocol_version,
            kept_open=register.kept_open,
            runs_trials=register.runs_trials,
        )
        if namesake := self.get(instance.id):
            self._delist(namesake)
            if namesake.is_ffn == instance.is_ffn:
                instance.models, instance.dp_rank = namesake.models, namesake.dp_rank
            elif instance.is_ffn:
                self._tell_peers(Directory(removed=[instance.id]))
            if namesake.started_as == instance.started_as:
                instance.rebalanced_to = namesake.rebalanced_to
        elif self._context.policy.rebalance and not decision.role and _was_moved(register):
            instance.rebalanced_to = register.last_role
        self._take_status(instance, register.status)
        self._instances[instance.id] = instance
        self._by_sidecar.setdefault(sidecar_id(instance.id), {})[instance.id] = instance
        self._context.send(instance.id, self._context.settings(protocol_version))
        self.publish(instance)
        directory = self._context.message(instance.id).directory
        directory.complete = True
        if not instance.is_ffn:
            self._peers[instance.id] = instance
            directory.MergeFromString(b"".join([peer.published for peer in self._peers.values()]))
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
        """`publish` must follow."""
        self._unlist_models(instance)
        self._take_status(instance, status)

    def judge(self, instance: Instance) -> types.InstanceState.ValueType:
        """Whoever waits for a sidecar's drain is about to stop all of its ranks."""
        state = instance.judge(self._ledger[instance.id])
        drained = state == types.INSTANCE_STATE_DRAINED
        if drained and any(rank.state in _AT_WORK for rank in self.other_ranks(instance.id)):
            return types.INSTANCE_STATE_DRAINING
        return state

    def publish(self, instance: Instance) -> None:
        """Work out the instance's state, and tell the others if anything they know has changed."""
        instance.state = self.judge(instance)
        self.enrol(instance)
        change = Directory(peers=[instance.to_peer()])
        if (encoded := change.SerializeToString()) != instance.published:
            instance.published = encoded
            if not instance.is_ffn:
                self._tell_peers(change)
            self._context.emit(InstanceChanged(instance.to_proto(self._ledger[instance.id])))
            self._review_first_rank(instance)

    def enrol(self, instance: Instance) -> None:
        if self.get(instance.id) is instance:
            self._pools.enrol(instance, self._ledger[instance.id])

    def _tell_peers(self, change: Directory) -> None:
        self._context.broadcast(tuple(self._peers), JoinResponse(directory=change))

    def _review_first_rank(self, instance: Instance) -> None:
        first = self.get(sidecar_id(instance.id))
        if first and first.id != instance.id and first.is_draining:
            self.publish(first)

    def _take_status(self, instance: Instance, status: InstanceStatus) -> None:
        instance.take_status(status, self._kinds)
        for model in instance.models:
            self._by_model.setdefault(model.name, {})[instance.id] = instance
        self._base_models += Counter(model.name for model in instance.models[:1])
        self._ledger.set_engine(instance.id, instance.engine)

    def _delist(self, instance: Instance) -> None:
        del self._instances[instance.id]
        self._peers.pop(instance.id, None)
        self._pools.withdraw(instance.id)
        self._unlist_models(instance)
        _discard(self._by_sidecar, sidecar_id(instance.id), instance)

    def _unlist_models(self, instance: Instance) -> None:
        self._base_models -= Counter(model.name for model in instance.models[:1])
        for model in instance.models:
            _discard(self._by_model, model.name, instance)


def _was_moved(register: Register) -> bool:
    return {register.role, register.last_role} == {types.ROLE_PREFILL, types.ROLE_DECODE}


def _discard(groups: dict[str, dict[str, Instance]], name: str, instance: Instance) -> None:
    group = groups.get(name, {})
    group.pop(instance.id, None)
    if not group:
        groups.pop(name, None)
