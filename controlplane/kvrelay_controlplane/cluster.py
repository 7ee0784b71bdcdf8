"""The control plane's logic: events and the time go in, and effects come out.

Nothing here or below does I/O, reads a clock or draws a random number, so a test or a simulation
drives the very code that runs in production. The caller must ensure three things:

- `now` is in seconds, on a clock that never goes back.
- `tick` is called when `next_deadline` comes. A call that is more than a heartbeat late means that
  this process was paused, and every deadline is put off by as much.
- Once `join` has accepted a stream, nothing from that instance's earlier stream is passed on.
"""

from collections.abc import Callable, Iterable, Mapping

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import RunTrialRequest
from kvrelay.v1.cluster_pb2 import Heartbeat, InstanceStatus, JoinRequest, JoinResponse, Register
from kvrelay.v1.connector_pb2 import PoolUsage, Report
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.base.effects import Effect
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.controllers.adapters import Adapter, Adapters
from kvrelay_controlplane.controllers.cache_sync import CacheSync
from kvrelay_controlplane.controllers.drains import Drains
from kvrelay_controlplane.controllers.experts.pools import ExpertPools
from kvrelay_controlplane.controllers.rebalancing import Rebalancer
from kvrelay_controlplane.controllers.warming import Warming
from kvrelay_controlplane.fleet.candidates import CandidateSets
from kvrelay_controlplane.fleet.instance import Decision, Instance
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.links import Links
from kvrelay_controlplane.fleet.prefix_index import PrefixIndex
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.fleet.rests import Rests
from kvrelay_controlplane.fleet.speeds import Speeds
from kvrelay_controlplane.fleet.tiers import Tiers
from kvrelay_controlplane.fleet.traffic import Traffic
from kvrelay_controlplane.membership import Membership
from kvrelay_controlplane.planning.loans import Loans
from kvrelay_controlplane.planning.planner import Planner
from kvrelay_controlplane.requests.admission import Admission
from kvrelay_controlplane.requests.handover import Handover
from kvrelay_controlplane.requests.outcomes import Outcomes
from kvrelay_controlplane.requests.quarantines import Quarantines
from kvrelay_controlplane.requests.records import Records
from kvrelay_controlplane.requests.trials import Trials
from kvrelay_controlplane.transfers.reports import Reports
from kvrelay_controlplane.transfers.tracker import Tracker
from kvrelay_controlplane.view import View
from kvrelay_core.step_times import StepTimes

_HEARTBEAT = JoinResponse(heartbeat=Heartbeat())


class Cluster:
    """The whole state of a cluster, as its leading control plane knows it.

    Each public method that takes `now` is one event: a sidecar's message, the passing of time, or
    an operator's call. It hands the event to the part that deals with it, and returns the effects.
    `view` answers questions.

    A request passes through `Admission`, which asks the `Planner` where it should run and has the
    `Tracker` open its transfer. `Reports` then applies what the two engines say of that transfer.
    `Membership` deals with instances that come and go.
    """

    def __init__(
        self,
        policy: Policy,
        new_id: Callable[[], str],
        *,
        decisions: Mapping[str, Decision] | None = None,
        adapters: Iterable[Adapter] = (),
        wall_time: Callable[[float], float] = float,
        term: int = 0,
    ) -> None:
        """`new_id` makes ids and read tokens. `wall_time` turns a `now` into seconds since 1970."""
        self._context = context = Context(policy, new_id, wall_time, term)
        index, links = PrefixIndex(), Links(context)
        self._speeds = speeds = Speeds(context)
        self._candidates = candidates = CandidateSets(index, speeds)
        self._ledger = ledger = Ledger(context, on_change=candidates.note_change)
        self._registry = registry = Registry(context, ledger, candidates)
        self._tiers = tiers = Tiers(context, index, speeds)
        self._caches = caches = CacheSync(context, registry, index, tiers)
        rests = Rests(context, registry)
        loans = Loans(registry, ledger, index, links, speeds, tiers)
        traffic = Traffic()
        self._planner = planner = Planner(
            context, ledger, candidates, index, links, speeds, rests, loans, tiers, traffic
        )
        self._tracker = tracker = Tracker(context, registry, ledger, links, rests, planner)
        self._reports = reports = Reports(context, ledger, tracker, speeds)
        self._trials = trials = Trials(context, registry)
        self._quarantines = Quarantines(context, registry)
        drains, outcomes = Drains(context, registry), Outcomes(context, ledger, traffic)
        self._records = records = Records(context)
        self._adapters = Adapters(context, registry, adapters)
        self._admission = admission = Admission(
            context, registry, ledger, planner, tracker, trials, rests, caches, drains, outcomes,
            records,
        )  # fmt: skip
        self._handover = handover = Handover(context, registry, ledger, admission, tracker, reports)
        self._rebalancer = rebalancer = Rebalancer(context, ledger, speeds, traffic)
        warming = Warming(context, registry, candidates)
        experts = ExpertPools(context, registry.is_busy)
        self._members = Membership(
            context, registry, admission, tracker, links, rests, caches, speeds, warming,
            drains, experts, handover, dict(decisions or {}),
        )  # fmt: skip
        self.view = View(
            context, registry, ledger, links, tracker, admission, index, caches, rebalancer,
            experts, traffic, records, self._adapters,
        )  # fmt: skip

    def take_over(self, now: float) -> list[Effect]:
        """Begin to adopt the transfers of an earlier leader, which the sidecars may still have."""
        self._begin(now)
        self._handover.open()
        return self._settle()

    @property
    def is_taking_over(self) -> bool:
        """Whether some of the last leader's sidecars may not have joined this one yet."""
        return self._handover.is_open

    # Sidecars.

    def join(self, now: float, register: Register) -> list[Effect]:
        """Accept a new stream in place of any that the instance has, or raise JoinRefused."""
        self._members.check(register)
        self._begin(now)
        instance = self._members.join(register)
        self._quarantines.tell(instance)
        self._adapters.tell(instance)
        for report in register.reports:
            self._take_report(instance, report)
        self._handover.adopt()
        if len(self._registry) == 1:
            self._schedule_review()
        return self._settle(reconsider=True)

    def receive(self, now: float, instance_id: str, *messages: JoinRequest) -> list[Effect]:
        """Handle messages that came together as one event, in their order."""
        instance = self._registry.get(instance_id)
        if instance is None:
            return []
        self._begin(now)
        reconsider, queue = instance.silent, self._admission.queue
        self._members.hear(instance)
        for message in messages:
            match message.WhichOneof("kind"):
                case "report":
                    self._take_report(instance, message.report)
                case "pair":
                    self._admission.ask(instance, message.pair)
                case "prefill_finished":
                    self._handover.prefill_finished(instance_id, message.prefill_finished)
                    self._reports.prefill_finished(instance_id, message.prefill_finished)
                case "request_finished":
                    waiting = queue.size
                    self._admission.finish(instance_id, message.request_finished)
                    reconsider |= queue.size < waiting
                case "trial_answer":
                    self._trials.answered(instance_id, message.trial_answer)
                case "quarantine":
                    self._quarantines.add(message.quarantine)
                case "handed_over":
                    self._members.handed_over(instance)
                case "heartbeat":
                    instance.take_heartbeat(message.heartbeat.active_legs)
                    self._context.send(instance_id, _HEARTBEAT)
                    self._members.review_drain(instance)
                case "status":
                    self._members.take_status(instance, message.status)
                    reconsider = True
        return self._settle(reconsider=reconsider)

    def leave(self, now: float, instance_id: str) -> list[Effect]:
        """The instance's stream has ended."""
        self._begin(now)
        if instance := self._registry.get(instance_id):
            self._members.remove(instance, "left the cluster")
        return self._settle(reconsider=True)

    def withdraw(self, now: float, instance_id: str) -> list[Effect]:
        """Give the instance no new work, and leave alone what it has. `leave` is to follow.

        An FFN worker is left as it is. Taking it off the expert maps would stop attention engines
        whose own streams are about to end too, as they do when this control plane shuts down.
        """
        self._begin(now)
        instance = self._registry.get(instance_id)
        if instance and instance.status.state == types.INSTANCE_STATE_READY and not instance.is_ffn:
            status = InstanceStatus()
            status.CopyFrom(instance.status)
            status.state, status.detail = types.INSTANCE_STATE_DRAINING, "its stream has ended"
            del status.engine.features[:]  # Without a stream it can hand nothing over.
            self._members.take_status(instance, status)
        return self._settle()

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
        """Running waits keep their deadlines, and running attempts their overlap and checksum."""
        self._begin(now)
        old, self._context.policy = self.policy, policy
        self._members.follow_policy(old.silence_timeout)
        self._planner.follow_policy()
        self._schedule_review()
        self._tracker.history.trim(policy.history_size)
        self._records.trim()
        return self._settle(reconsider=True)

    def new_adapter(self, asked: types.Adapter) -> Adapter:
        """What `set_adapters` is to be given for this one. Raises InvalidAdapter."""
        return self._adapters.new_revision(asked)

    def set_adapters(self, now: float, adapters: Iterable[Adapter]) -> list[Effect]:
        self._begin(now)
        self._adapters.replace_all(adapters)
        return self._settle()

    def watch_transfers(self, watched: bool) -> None:
        """Say whether anybody wants TransferChanged, which is costly to build."""
        self._context.transfers_watched = watched

    def decision(self, instance_id: str) -> Decision:
        return self._members.decisions.get(instance_id, Decision())

    def decide(self, now: float, instance_id: str, decision: Decision) -> list[Effect]:
        """Drain, evict or resume an instance, or change its role.

        The decision holds for whichever instance has this id, now or later, and for its sidecar's
        other data-parallel ranks.
        """
        self._begin(now)
        self._members.decide(instance_id, decision)
        return self._settle(reconsider=True)

    def cancel(self, now: float, transfer_id: str) -> list[Effect]:
        """End a transfer and its request, if it is live."""
        self._begin(now)
        if transfer := self._tracker.live.get(transfer_id):
            detail = "an operator cancelled the transfer"
            failure = Failure(reason=types.FAILURE_REASON_OPERATOR, detail=detail)
            self._tracker.end(transfer, types.TRANSFER_STATE_CANCELLED, failure, fail_request=True)
        return self._settle()

    def start_trial(self, now: float, request: RunTrialRequest) -> tuple[str, list[Effect]]:
        """Return the id under which TrialFinished will come, or raise TrialRefused."""
        self._trials.check(request)
        self._begin(now)
        return self._trials.start(request), self._settle()

    # Around every event.

    def _begin(self, now: float) -> None:
        context = self._context
        context.now = now
        due = context.deadlines.earliest()
        if due is not None and now > due and now - due > context.policy.timings.heartbeat_interval:
            # This process was paused, so postpone deadlines until queued messages are read.
            context.deadlines.postpone(now - due)

    def _settle(self, *, reconsider: bool = False) -> list[Effect]:
        """Finish an event: act on the room that it has freed, and return its effects.

        With `reconsider`, queued requests are tried again even if no room was freed.
        """
        context, gained_room = self._context, self._ledger.gained_room
        if (gained_room or reconsider) and self._admission.queue.size:
            self._admission.admit_waiting()
        while gained_room:
            if instance := self._registry.get(gained_room.popitem()[0]):
                self._members.review_drain(instance)
        if self._trials.running:
            self._trials.review()
        effects, context.effects = context.effects, []
        return effects

    def _schedule_review(self) -> None:
        """Keep a deadline within one heartbeat, since `_begin` detects a pause by a missed one."""
        if len(self._registry):
            due = self._context.now + self.policy.timings.heartbeat_interval
            self._context.deadlines.set("fleet review", due, self._review_fleet)

    def _review_fleet(self) -> None:
        """The work that looks at every instance runs here, once a heartbeat, never per request."""
        for instance in self._speeds.review(self._registry):
            self._candidates.note_change(instance.id)
        for instance in self._rebalancer.review(self._registry):
            self._members.review(instance)
        self._schedule_review()

    def _take_report(self, instance: Instance, report: Report) -> None:
        match kind := report.WhichOneof("kind"):
            case "cache":
                self._caches.update(instance, report.cache)
            case "leg_counted":
                self._reports.leg_counted(instance.id, report.leg_counted)
                self._tiers.note_leg(instance, report.leg_counted)
            case "leg_timed":
                self._records.leg_timed(instance.id, report.leg_timed)
            case "progress":
                self._ledger.note_progress(instance.id, report.progress.tokens_left)
            case "step_times":
                instance.take_step_times(StepTimes.from_proto(report.step_times))
                self._speeds.note_step_times(instance)
            case "conversation":
                pass  # It is meant for the sidecar.
            case "usage":
                self._take_usage(instance, report.usage)
            case "holdings":
                holdings = report.holdings
                self._reports.holdings(instance.id, holdings, lenient=self._handover.is_open)
                self._caches.check(instance, holdings.cache_sequence)
                instance.take_idle_seconds(self._context.now, holdings.idle_seconds)
                self._take_usage(instance, holdings.usage)
            case _ if not (self._handover.is_open and self._handover.keeps(instance.id, report)):
                self._reports.receive(instance.id, kind, report)

    def _take_usage(self, instance: Instance, usage: PoolUsage) -> None:
        instance.take_usage(usage)
        self._candidates.note_change(instance.id)
        self._members.review_drain(instance)
