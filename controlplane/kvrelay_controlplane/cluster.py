"""The control plane's logic: events and the time go in, and effects come out.

Nothing here or below does I/O, reads a clock or draws a random number, so a test or a simulation
drives the very code that runs in production. The caller owes three things:

- `now` is in seconds, on a clock that never goes back.
- `tick` is called when `next_deadline` comes. A call that is more than a heartbeat late means that
  this process was paused, and every deadline is put off by as much.
- Once `join` has accepted a stream, nothing from that instance's earlier stream is passed on.
"""

from collections.abc import Callable, Mapping

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Heartbeat, JoinRequest, JoinResponse, Register
from kvrelay.v1.connector_pb2 import Report
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.admission import Admission
from kvrelay_controlplane.context import MAX_NAME, Context
from kvrelay_controlplane.effects import Disconnect, Effect, Send
from kvrelay_controlplane.instance import ROLES, Decision, Instance
from kvrelay_controlplane.ledger import Ledger
from kvrelay_controlplane.links import Links
from kvrelay_controlplane.pairing import Pairer, Scorer, least_loaded
from kvrelay_controlplane.policy import Policy
from kvrelay_controlplane.registry import Registry
from kvrelay_controlplane.reports import Reports
from kvrelay_controlplane.tracker import Tracker
from kvrelay_controlplane.view import View

SILENCES_BEFORE_DROP = 3
"""How many further silence timeouts a silent sidecar stays listed."""


class JoinRefused(Exception):
    """A Register that is malformed. Like its subclasses, it leaves the cluster as it was."""


class WrongProtocol(JoinRefused):
    pass


class IdTaken(JoinRefused):
    pass


class Cluster:
    def __init__(
        self,
        policy: Policy,
        new_id: Callable[[], str],
        *,
        decisions: Mapping[str, Decision] | None = None,
        wall_time: Callable[[float], float] = float,
        score: Scorer = least_loaded,
    ) -> None:
        """`new_id` makes ids and read tokens. `wall_time` turns a `now` into seconds since 1970."""
        self._context = context = Context(policy, new_id, wall_time)
        self._decisions = dict(decisions or {})
        self._ledger = ledger = Ledger()
        self._links = links = Links(context)
        self._registry = registry = Registry(context, ledger)
        self._pairer = pairer = Pairer(context, registry, ledger, links, score)
        self._tracker = tracker = Tracker(context, ledger, links, pairer)
        self._reports = Reports(context, tracker)
        self._admission = Admission(context, registry, ledger, pairer, tracker)
        self.view = View(context, registry, ledger, links, pairer, tracker, self._admission)
        self._old_pulse_until = 0.0

    # Sidecars.

    def join(self, now: float, register: Register) -> list[Effect]:
        """Accept a new stream in place of any that the instance has, or raise JoinRefused."""
        self._check(register)
        self._begin(now)
        name = register.instance_id
        earlier = self._registry.get(name)
        returning = earlier and earlier.sidecar_incarnation == register.sidecar_incarnation
        instance = self._registry.add(register, self.decision(name))
        self._admission.restore(name, register.requests)
        if earlier and returning and earlier.incarnation == instance.working_incarnation:
            self._interrupt_transfers(name)
        elif earlier:
            self._lose_engine(name, "restarted")
        self._expect_word(instance)
        self._keep_pulse()
        return self._settle(reconsider=True)

    def receive(self, now: float, instance_id: str, message: JoinRequest) -> list[Effect]:
        instance = self._registry.get(instance_id)
        if instance is None:
            return []
        self._begin(now)
        self._expect_word(instance)
        woke, instance.silent = instance.silent, False
        if woke:
            self._review(instance)
        waiting = len(self._admission.backlog)
        match message.WhichOneof("kind"):
            case "heartbeat":
                instance.active_legs = message.heartbeat.active_legs
                self._context.send(instance_id, JoinResponse(heartbeat=Heartbeat()))
                self._review_drain(instance_id)
            case "status":
                was = instance.working_incarnation
                self._registry.set_status(instance, message.status)
                self._review(instance, was)
            case "report":
                self._take_report(instance, message.report)
            case "pair":
                self._admission.ask(instance, message.pair)
            case "prefill_finished":
                self._reports.prefill_finished(instance_id, message.prefill_finished)
            case "request_finished":
                self._admission.finish(instance_id, message.request_finished)
        line_moved = len(self._admission.backlog) < waiting
        return self._settle(reconsider=woke or line_moved or message.HasField("status"))

    def leave(self, now: float, instance_id: str) -> list[Effect]:
        """The instance's stream has ended."""
        self._begin(now)
        if instance := self._registry.get(instance_id):
            self._remove(instance, "left the cluster")
        return self._settle(reconsider=True)

    # Time.

    def next_deadline(self) -> float | None:
        return self._context.deadlines.earliest()

    def tick(self, now: float) -> list[Effect]:
        self._begin(now)
        self._context.deadlines.expire(now)
        return self._settle(reconsider=True)

    # Operators.

    @property
    def policy(self) -> Policy:
        return self._context.policy

    def set_policy(self, now: float, policy: Policy) -> list[Effect]:
        """Waits that have begun keep their deadlines, and attempts their overlap and checksum."""
        self._begin(now)
        # Sidecars beat at the old rate until they have heard of the new one.
        self._old_pulse_until = max(self._old_pulse_until, now + self.policy.silence_timeout)
        self._context.policy = policy
        self._registry.broadcast(JoinResponse(settings=policy.settings()))
        for instance in self._registry:
            if not instance.silent:
                self._expect_word(instance)
        self._keep_pulse()
        self._tracker.history.trim(policy.history_size)
        return self._settle(reconsider=True)

    def watch_transfers(self, watched: bool) -> None:
        """Say whether anybody wants TransferChanged, which is costly to make for nobody."""
        self._context.transfers_watched = watched

    def decision(self, instance_id: str) -> Decision:
        return self._decisions.get(instance_id, Decision())

    def decide(self, now: float, instance_id: str, decision: Decision) -> list[Effect]:
        """Drain, evict, resume or change a role. It holds for whoever has the id, now or later."""
        self._begin(now)
        self._decisions[instance_id] = decision
        if instance := self._registry.get(instance_id):
            instance.decision = decision
            self._review(instance)
        return self._settle(reconsider=True)

    def cancel(self, now: float, transfer_id: str) -> list[Effect]:
        """End a transfer and its request, if it is live."""
        self._begin(now)
        if transfer := self._tracker.live.get(transfer_id):
            detail = "an operator cancelled the transfer"
            failure = Failure(reason=types.FAILURE_REASON_OPERATOR, detail=detail)
            self._tracker.end(transfer, types.TRANSFER_STATE_CANCELLED, failure, fail_request=True)
        return self._settle()

    # Around every event.

    def _begin(self, now: float) -> None:
        self._context.now = now
        due = self.next_deadline()
        if due is not None and now - due > self.policy.pulse.heartbeat_interval:
            # The silence was ours. What the others said meanwhile is still in our sockets.
            self._context.deadlines.postpone(now - due)

    def _keep_pulse(self) -> None:
        """Keep a deadline near at all times, since it is by missing one that a pause shows."""
        if len(self._registry):
            due = self._context.now + self.policy.pulse.heartbeat_interval
            self._context.deadlines.set("pulse", due, self._keep_pulse)

    def _settle(self, *, reconsider: bool = False) -> list[Effect]:
        relieved = self._ledger.take_relieved()
        if relieved or reconsider:
            self._admission.admit_waiting()
        for instance_id in relieved:
            self._review_drain(instance_id)
        effects, self._context.effects = self._context.effects, []
        return [e for e in effects if not isinstance(e, Send) or self._registry.get(e.instance_id)]

    # Instances.

    def _check(self, register: Register) -> None:
        name = register.instance_id
        if register.protocol_version != PROTOCOL_VERSION:
            raise WrongProtocol(
                f"the sidecar speaks protocol {register.protocol_version} "
                f"and the control plane {PROTOCOL_VERSION}"
            )
        if not (0 < len(name) <= MAX_NAME and name.isprintable()):
            raise JoinRefused(f"an instance id must be 1 to {MAX_NAME} printable characters")
        if register.role not in ROLES:
            raise JoinRefused("the role must be prefill, decode or both")
        if not register.sidecar_incarnation:
            raise JoinRefused("sidecar_incarnation is empty")
        holder = self._registry.get(name)
        namesake = holder and holder.sidecar_incarnation != register.sidecar_incarnation
        if holder and namesake and not holder.silent:
            raise IdTaken(f"the live sidecar at {holder.url[:MAX_NAME]} has the id {name!r}")

    def _take_report(self, instance: Instance, report: Report) -> None:
        self._reports.receive(instance.id, report)
        if report.HasField("usage") or report.HasField("holdings"):
            instance.usage = report.usage if report.HasField("usage") else report.holdings.usage
            self._review_drain(instance.id)

    def _expect_word(self, instance: Instance) -> None:
        due = max(self._context.now + self.policy.silence_timeout, self._old_pulse_until)
        self._context.deadlines.set(f"instance {instance.id}", due, lambda: self._hush(instance))

    def _hush(self, instance: Instance) -> None:
        def drop() -> None:
            self._context.emit(Disconnect(instance.id, "the sidecar was silent for too long"))
            self._remove(instance, "fell silent")

        instance.silent = True
        self._admission.lose_gateway(instance.id, "fell silent")
        self._review(instance)
        due = self._context.now + SILENCES_BEFORE_DROP * self.policy.silence_timeout
        self._context.deadlines.set(f"instance {instance.id}", due, drop)

    def _remove(self, instance: Instance, why: str) -> None:
        self._context.deadlines.clear(f"instance {instance.id}")
        self._admission.lose_gateway(instance.id, why)
        self._registry.remove(instance)
        self._lose_engine(instance.id, why)
        self._pairer.forget(instance.id)

    def _review(self, instance: Instance, was: str | None = None) -> None:
        """Publish a change, and move the work of an engine that it has put out of action."""
        was = instance.working_incarnation if was is None else was
        self._registry.publish(instance)
        if was and was != instance.working_incarnation:
            why = {
                types.INSTANCE_STATE_SILENT: "fell silent",
                types.INSTANCE_STATE_EVICTED: "was evicted",
            }
            self._lose_engine(instance.id, why.get(instance.state, "lost its engine"))

    def _review_drain(self, instance_id: str) -> None:
        instance = self._registry.get(instance_id)
        if instance and instance.judge(self._ledger[instance_id]) != instance.state:
            self._registry.publish(instance)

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

    def _interrupt_transfers(self, instance_id: str) -> None:
        """The engine lives, but reports and orders may have been lost with its old stream."""
        detail = f"{instance_id} lost touch with the control plane"
        failure = Failure(reason=types.FAILURE_REASON_CONTROL_PLANE_LOST, detail=detail)
        for transfer in list(self._tracker.by_lease.values()):
            if instance_id in transfer.attempt.link:
                self._tracker.give_up(transfer, failure)
