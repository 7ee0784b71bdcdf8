"""What happens across the cluster when an instance joins, changes, falls silent or leaves."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvrelay.v1 import OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import InstanceStatus, Register
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.base.context import MAX_NAME, Context
from kvrelay_controlplane.base.effects import Disconnect
from kvrelay_controlplane.controllers.cache_sync import CacheSync
from kvrelay_controlplane.controllers.drains import Drains
from kvrelay_controlplane.controllers.experts.pools import ExpertPools
from kvrelay_controlplane.controllers.warming import Warming
from kvrelay_controlplane.fleet.instance import ROLES, Decision, Instance
from kvrelay_controlplane.fleet.links import Links
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.fleet.rests import Rests
from kvrelay_controlplane.fleet.speeds import Speeds
from kvrelay_controlplane.requests.admission import Admission
from kvrelay_controlplane.requests.handover import Handover
from kvrelay_controlplane.transfers.tracker import Tracker
from kvrelay_core.names import sidecar_id

SILENCES_BEFORE_DROP = 3
"""How many further silence timeouts a silent sidecar stays listed."""

_WHY_LOST: Mapping[int, str] = {
    types.INSTANCE_STATE_SILENT: "fell silent",
    types.INSTANCE_STATE_EVICTED: "was evicted",
}


class JoinRefused(Exception):
    """A `Register` is malformed. A refused join, for any reason, leaves the cluster unchanged."""


class WrongProtocol(JoinRefused):
    """The sidecar and the control plane have no protocol version in common."""


class IdTaken(JoinRefused):
    """Another sidecar that is still answering has this instance id."""


def agree_on_protocol(register: Register) -> int:
    """The newest protocol version that both the sidecar and this control plane speak."""
    oldest = register.protocol_version
    newest = max(oldest, register.newest_protocol_version)
    agreed = min(newest, PROTOCOL_VERSION)
    if agreed >= max(oldest, OLDEST_PROTOCOL_VERSION):
        return agreed
    raise WrongProtocol(
        f"the sidecar speaks protocol {_span(oldest, newest)} and the control plane "
        f"{_span(OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION)}: upgrade the "
        f"{'control plane' if oldest > PROTOCOL_VERSION else 'sidecar'}"
    )


def _span(oldest: int, newest: int) -> str:
    return str(newest) if oldest == newest else f"{oldest} to {newest}"


@dataclass(slots=True)
class Membership:
    """Passes each change of an instance on to everything that depends on that instance."""

    _context: Context
    _registry: Registry
    _admission: Admission
    _tracker: Tracker
    _links: Links
    _rests: Rests
    _caches: CacheSync
    _speeds: Speeds
    _warming: Warming
    _drains: Drains
    _experts: ExpertPools
    _handover: Handover
    decisions: dict[str, Decision]
    """By instance id, including ids that no instance has at present."""
    _old_timings_until: float = field(default=0.0, init=False)
    """Until then, sidecars may still send heartbeats at the rate of an earlier policy."""

    def check(self, register: Register) -> None:
        """Raise `JoinRefused` unless `join` can accept this sidecar."""
        name = register.instance_id
        agree_on_protocol(register)
        if not (0 < len(name) <= MAX_NAME and name.isprintable()):
            raise JoinRefused(f"an instance id must be 1 to {MAX_NAME} printable characters")
        if register.role not in (*ROLES, types.ROLE_FFN):
            raise JoinRefused("the role must be prefill, decode, both or ffn")
        if not register.sidecar_incarnation:
            raise JoinRefused("sidecar_incarnation is empty")
        holder = self._registry.get(name)
        other_sidecar = holder and holder.sidecar_incarnation != register.sidecar_incarnation
        if holder and other_sidecar and not holder.silent:
            raise IdTaken(f"the live sidecar at {holder.url[:MAX_NAME]} has the id {name!r}")

    def join(self, register: Register) -> Instance:
        name = register.instance_id
        if earlier := self._registry.get(name):
            self._context.deadlines.clear(earlier)
            self._caches.forget(earlier)
            self._drains.forget(earlier)
            self._rests.forget(name)
        returning = earlier and earlier.sidecar_incarnation == register.sidecar_incarnation
        decision, protocol = self._decision_for(name), agree_on_protocol(register)
        instance = self._registry.add(register, decision, protocol)
        for request, running in self._admission.restore(name, register.requests):
            self._handover.expect(request, running)
        if earlier and returning and earlier.incarnation == instance.working_incarnation:
            self._interrupt_transfers(name)
        elif earlier:
            self._lose_engine(name, "restarted")
        self._follow(instance, joined=True)
        self._start_silence_timeout(instance)
        return instance

    def hear(self, instance: Instance) -> None:
        """Any message from a sidecar shows that it is alive."""
        if instance.silent:
            instance.set_silent(False)
            self._start_silence_timeout(instance)
            self.review(instance)
        else:
            context = self._context
            context.deadlines.extend(instance, context.now + context.policy.silence_timeout)

    def take_status(self, instance: Instance, status: InstanceStatus) -> None:
        was = instance.working_incarnation
        self._registry.set_status(instance, status)
        self.review(instance, was)

    def remove(self, instance: Instance, why: str) -> None:
        self._context.deadlines.clear(instance)
        self._admission.lose_gateway(instance.id, why)
        self._registry.remove(instance)
        self._lose_engine(instance.id, why)
        self._caches.forget(instance)
        self._warming.forget(instance)
        self._drains.forget(instance)
        self._experts.forget(instance.id)

    def decide(self, instance_id: str, decision: Decision) -> None:
        self.decisions[instance_id] = decision
        affected = [*self._registry.other_ranks(instance_id), self._registry.get(instance_id)]
        for instance in filter(None, affected):
            instance.take_decision(self._decision_for(instance.id))
        for instance in filter(None, affected):
            self.review(instance)

    def follow_policy(self, old_silence_timeout: float) -> None:
        until = self._context.now + old_silence_timeout
        self._old_timings_until = max(self._old_timings_until, until)
        for instance in self._registry:
            self._registry.send_settings(instance)
            if not instance.silent:
                self._start_silence_timeout(instance)
            if instance.rebalanced_to and not self._context.policy.rebalance:
                instance.rebalance_to(instance.started_as)
                self.review(instance)

    def review(self, instance: Instance, was: str | None = None) -> None:
        """Publish a change of the instance, and move its transfers if its engine is now lost.

        `was` is its `working_incarnation` before the change, if the change may have replaced that.
        """
        was = instance.working_incarnation if was is None else was
        self._drains.follow(instance, on_timeout=lambda: self.handed_over(instance))
        self._registry.publish(instance)
        if was and was != instance.working_incarnation:
            self._lose_engine(instance.id, _WHY_LOST.get(instance.state, "lost its engine"))
        self._follow(instance)

    def handed_over(self, instance: Instance) -> None:
        self._drains.finish(instance)
        self.review_drain(instance)

    def review_drain(self, instance: Instance) -> None:
        """A draining instance may have become idle, or a drained one busy again."""
        if instance.is_draining and self._registry.derive_state(instance) != instance.state:
            self.review(instance)

    def _decision_for(self, instance_id: str) -> Decision:
        whole = self.decisions.get(sidecar_id(instance_id), Decision())
        return self.decisions.get(instance_id, Decision()).under(whole)

    def _follow(self, instance: Instance, *, joined: bool = False) -> None:
        """Let the controllers follow a change of the instance."""
        self._caches.follow(instance)
        self._warming.follow(instance)
        self._experts.follow(instance, joined=joined)

    def _start_silence_timeout(self, instance: Instance) -> None:
        context = self._context
        due = max(context.now + context.policy.silence_timeout, self._old_timings_until)
        context.deadlines.set(instance, due, lambda: self._fall_silent(instance))

    def _fall_silent(self, instance: Instance) -> None:
        def drop() -> None:
            self._context.emit(Disconnect(instance.id, "the sidecar was silent for too long"))
            self.remove(instance, "fell silent")

        instance.set_silent(True)
        self._admission.lose_gateway(instance.id, "fell silent")
        self.review(instance)
        due = self._context.now + SILENCES_BEFORE_DROP * self._context.policy.silence_timeout
        self._context.deadlines.set(instance, due, drop)

    def _lose_engine(self, instance_id: str, why: str) -> None:
        detail = f"{instance_id} {why}"
        for transfer in list(self._tracker.live.values()):
            if transfer.load.sink == instance_id:
                failure = Failure(reason=types.FAILURE_REASON_DECODE_LOST, detail=detail)
                self._tracker.lose_sink(transfer, failure)
        for transfer in list(self._tracker.by_lease.values()):
            if transfer.lease.source.id == instance_id:
                failure = Failure(reason=types.FAILURE_REASON_PREFILL_LOST, detail=detail)
                self._tracker.fail_attempt(transfer, failure)
        self._links.forget(instance_id)
        self._rests.forget(instance_id)
        self._speeds.forget(instance_id)

    def _interrupt_transfers(self, instance_id: str) -> None:
        """The engine lives, but reports and orders may have been lost with its old stream."""
        detail = f"{instance_id} lost touch with the control plane"
        failure = Failure(reason=types.FAILURE_REASON_CONTROL_PLANE_LOST, detail=detail)
        for transfer in list(self._tracker.by_lease.values()):
            if instance_id in transfer.attempt.link:
                self._tracker.give_up(transfer, failure)
