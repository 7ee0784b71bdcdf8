"""Who is in the cluster, and telling everyone."""

from collections.abc import Iterable, Iterator

from kvrelay.v1.cluster_pb2 import Directory, InstanceStatus, JoinResponse, Register
from kvrelay_controlplane.context import Context
from kvrelay_controlplane.effects import InstanceChanged
from kvrelay_controlplane.instance import Decision, Instance
from kvrelay_controlplane.ledger import Ledger


class Registry:
    def __init__(self, context: Context, ledger: Ledger) -> None:
        self._context = context
        self._ledger = ledger
        self._instances: dict[str, Instance] = {}
        self._by_model: dict[str, dict[str, Instance]] = {}

    def __iter__(self) -> Iterator[Instance]:
        return iter(self._instances.values())

    def __len__(self) -> int:
        return len(self._instances)

    def get(self, instance_id: str) -> Instance | None:
        return self._instances.get(instance_id)

    def serving(self, model: str) -> Iterable[Instance]:
        """The instances, in any state, that answer to this name."""
        return self._by_model.get(model, {}).values()

    def default_model(self, gateway: Instance) -> str:
        """The gateway's own, or while that is unknown the cluster's only one."""
        if gateway.model:
            return gateway.model
        models = {instance.model for instance in self if instance.model}
        return models.pop() if len(models) == 1 else ""

    def add(self, register: Register, decision: Decision) -> Instance:
        """Enrol a sidecar in place of any namesake, so that nobody sees a gap between the two."""
        instance = Instance(
            id=register.instance_id,
            sidecar_incarnation=register.sidecar_incarnation,
            started_as=register.role,
            url=register.url,
            peer_url=register.peer_url,
            decision=decision,
        )
        if namesake := self._instances.pop(instance.id, None):
            instance.models = namesake.models
        self.set_status(instance, register.status)
        self.publish(instance)
        self._instances[instance.id] = instance
        everyone = Directory(complete=True, peers=[member.published for member in self])
        self._context.send(instance.id, JoinResponse(settings=self._context.policy.settings()))
        self._context.send(instance.id, JoinResponse(directory=everyone))
        return instance

    def remove(self, instance: Instance) -> None:
        self._context.emit(
            InstanceChanged(instance.to_proto(self._ledger[instance.id]), removed=True)
        )
        del self._instances[instance.id]
        self._unlist(instance)
        self._ledger.set_engine(instance.id, None)
        self.broadcast(JoinResponse(directory=Directory(removed=[instance.id])))

    def set_status(self, instance: Instance, status: InstanceStatus) -> None:
        self._unlist(instance)
        instance.take_status(status)
        for model in instance.models:
            self._by_model.setdefault(model.name, {})[instance.id] = instance
        self._ledger.set_engine(instance.id, instance.engine)

    def publish(self, instance: Instance) -> None:
        """Work out the instance's state, and tell the others if anything they know has changed."""
        account = self._ledger[instance.id]
        instance.state = instance.judge(account)
        peer = instance.to_peer()
        if peer != instance.published:
            instance.published = peer
            self.broadcast(JoinResponse(directory=Directory(peers=[peer])))
            self._context.emit(InstanceChanged(instance.to_proto(account)))

    def broadcast(self, message: JoinResponse) -> None:
        for instance_id in self._instances:
            self._context.send(instance_id, message)

    def _unlist(self, instance: Instance) -> None:
        for name in {model.name for model in instance.models}:
            serving = self._by_model.get(name, {})
            serving.pop(instance.id, None)
            if not serving:
                self._by_model.pop(name, None)
