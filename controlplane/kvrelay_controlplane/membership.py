"""Instances join, change, fall silent and leave, and all that depends on them follows."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kvrelay.v1 import OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import InstanceStatus, Register
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.base.context import MAX_NAME, Context
from kvrelay_controlplane.base.effects import Disconnect
from kvrelay_controlplane.controllers.cache_sync import Caches
from kvrelay_controlplane.controllers.experts.pools import ExpertPools
from kvrelay_controlplane.controllers.warming import Warming
from kvrelay_controlplane.fleet.instance import ROLES, Decision, Instance
from kvrelay_controlplane.fleet.links import Links
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.fleet.speeds import Speeds
from kvrelay_controlplane.requests.admission import Admission
from kvrelay_controlplane.requests.handover import Handover
from kvrelay_controlplane.transfers.tracker import Tracker
from kvrelay_core.names import sidecar_id

SILENCES_BEFORE_DROP = 3
"""How many further silence timeouts a silent sidecar stays listed."""

_LOSSES: Mapping[int, str] = {
    types.INSTANCE_STATE_SILENT: "fell silent",
    types.INSTANCE_STATE_EVICTED: "was evicted",
}


class JoinRefused(Exception):
    """A Register that is malformed. Like its subclasses, it leaves the cluster as it was."""


class WrongProtocol(JoinRefused):
    pass


class IdTaken(JoinRefused):
    pass


def agree_on_protocol(register: Register) -> int:
    """The newest that both speak."""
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
    _context: Context
    _registry: Registry
    _admission: Admission
    _tracker: Tracker
    _links: Links
    _caches: Caches
    _speeds: Speeds
    _warming: Warming
    _experts: ExpertPools
    _handover: Handover
    decisions: dict[str, Decision]
    _old_timings_until: float = field(default=0.0, init=False)

    def check(self, register: Register) -> None:
        name = register.instance_id
        agree_on_protocol(register)
        if not (0 < len(name) <= MAX_NAME and name.isprintable()):
            raise JoinRefused(f"an instance id must be 1 to {MAX_NAME} printable characters")
        if register.role not in (*ROLES, types.ROLE_FFN):
            raise JoinRefused("the role must be prefill, decode, both or ffn")
        if not register.sidecar_incarnation:
            raise JoinRefused("sidecar_incarnation is empty")
        holder = self._registry.get(name)
        namesake = holder and holder.sidecar_incarnation != register.sidecar_incarnation
        if holder and namesake and not holder.silent:
            raise IdTaken(f"the live sidecar at {holder.url[:MAX_NAME]} has the id {name!r}")

    def join(self, register: Register) -> Instance:
        name = register.instance_id
        if earlier := self._registry.get(name):
            self._context.deadlines.clear(earlier)
            self._caches.forget(earlier)
        returning = earlier and earlier.sidecar_incarnation == register.sidecar_incarnation
        instance = self._registry.add(register, self._in_force(name), agree_on_protocol(register))
        for request, running in self._admission.restore(name, register.requests):
            self._handover.expect(request, running)
        if earlier and returning and earlier.incarnation == instance.working_incarnation:
            self._interrupt_transfers(name)
        elif earlier:
            self._lose_engine(name, "restarted")
        self._follow(instance, joined=True)
        self._expect_word(instance)
        return instance

    def hear(self, instance: Instance) -> None:
        if instance.silent:
            instance.silent = False
            self._expect_word(instance)
            self.review(instance)
            return
        due = self._context.now + self._context.policy.silence_timeout
        if due > instance.must_speak.at:
            instance.must_speak.at = due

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
        self._experts.forget(instance.id)

    def decide(self, instance_id: str, decision: Decision) -> None:
        self.decisions[instance_id] = decision
        affected = [*self._registry.other_ranks(instance_id), self._registry.get(instance_id)]
        for instance in filter(None, affected):
            instance.decision = self._in_force(instance.id)
            if instance.decision.role:
                instance.rebalanced_to = types.ROLE_UNSPECIFIED
        for instance in filter(None, affected):
            self.review(instance)

    def follow_policy(self, old_silence_timeout: float) -> None:
        # Sidecars beat at the old rate until they have heard of the new one.
        self._old_timings_until = max(
            self._old_timings_until, self._context.now + old_silence_timeout
        )
        for instance in self._registry:
            self._context.send(instance.id, self._context.settings(instance.protocol_version))
            if not instance.silent:
                self._expect_word(instance)
            if instance.rebalanced_to and not self._context.policy.rebalance:
                instance.rebalanced_to = types.ROLE_UNSPECIFIED
                self.review(instance)

    def review(self, instance: Instance, was: str | None = None) -> None:
        """Publish a change, and move the work of an engine that it has put out of action."""
        was = instance.working_incarnation if was is None else was
        self._registry.publish(instance)
        if was and was != instance.working_incarnation:
            self._lose_engine(instance.id, _LOSSES.get(instance.state, "lost its engine"))
        self._follow(instance)

    def review_drain(self, instance: Instance) -> None:
        if instance.is_draining and self._registry.judge(instance) != instance.state:
            self.review(instance)

    def _in_force(self, instance_id: str) -> Decision:
        own, whole = (
            self.decisions.get(n, Decision()) for n in (instance_id, sidecar_id(instance_id))
        )
        return own.under(whole)

    def _follow(self, instance: Instance, *, joined: bool = False) -> None:
        self._caches.follow(instance)
        self._warming.follow(instance)
        self._experts.observe(instance.id, instance.status, instance.state, joined=joined)

    def _expect_word(self, instance: Instance) -> None:
        context = self._context
        due = max(context.now + context.policy.silence_timeout, self._old_timings_until)
        instance.must_speak = context.deadlines.set(instance, due, lambda: self._hush(instance))

    def _hush(self, instance: Instance) -> None:
        def drop() -> None:
            self._context.emit(Disconnect(instance.id, "the sidecar was silent for too long"))
            self.remove(instance, "fell silent")

        instance.silent = True
        self._admission.lose_gateway(instance.id, "fell silent")
        self.review(instance)
        due = self._context.now + SILENCES_BEFORE_DROP * self._context.policy.silence_timeout
        self._context.deadlines.set(instance, due, drop)

    def _lose_engine(self, instance_id: str, why: str) -> None:
        detail = f"{instance_id} {why}"
        for transfer in list(self._tracker.live.values()):
            if transfer.load.decode == instance_id:
                failure = Failure(reason=types.FAILURE_REASON_DECODE_LOST, detail=detail)
                self._tracker.lose_decode(transfer, failure)
        for transfer in list(self._tracker.by_lease.values()):
            if transfer.lease.prefill == instance_id:
                failure = Failure(reason=types.FAILURE_REASON_PREFILL_LOST, detail=detail)
                self._tracker.fail_attempt(transfer, failure)
        self._links.forget(instance_id)
        self._speeds.forget(instance_id)

    def _interrupt_transfers(self, instance_id: str) -> None:
        """The engine lives, but reports and orders may have been lost with its old stream."""
        detail = f"{instance_id} lost touch with the control plane"
        failure = Failure(reason=types.FAILURE_REASON_CONTROL_PLANE_LOST, detail=detail)
        for transfer in list(self._tracker.by_lease.values()):
            if instance_id in transfer.attempt.link:
                self._tracker.give_up(transfer, failure)
