"""Takes each transfer from its plan to its record, and decides what follows a failure."""

import itertools
from http import HTTPStatus

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import RunningRequest
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.base.context import MAX_NAME, Context
from kvrelay_controlplane.base.effects import AttemptFailed, TransferChanged, TransferFinished
from kvrelay_controlplane.fleet.candidates import DECODE, PREFILL, Phase
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.links import Links
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.fleet.rests import Rests
from kvrelay_controlplane.planning.plan import Leg, Plan
from kvrelay_controlplane.planning.planner import Planner
from kvrelay_controlplane.planning.request import Request
from kvrelay_controlplane.transfers import deadlocks, messages, records
from kvrelay_controlplane.transfers.ends import Lease, Load
from kvrelay_controlplane.transfers.transfer import Event, Outcome, State, Transfer
from kvrelay_core.timing import seconds

_MAX_ADOPTED_AGE = 86_400.0


class Tracker:
    """Holds the live transfers, and does for them all that involves the rest of the cluster.

    It arms their deadlines, claims and frees the room of their sources, finds a replacement for an
    end that has failed, and sends the messages that each change calls for. The changes themselves
    are methods of `Transfer`.
    """

    def __init__(
        self,
        context: Context,
        registry: Registry,
        ledger: Ledger,
        links: Links,
        rests: Rests,
        planner: Planner,
    ) -> None:
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._links = links
        self._rests = rests
        self._planner = planner
        self._orders = itertools.count(1)
        self.live: dict[str, Transfer] = {}
        """The transfers that are not yet over, by id."""
        self.by_lease: dict[str, Transfer] = {}
        """The live transfers whose lease has not been released, by the id of that lease."""
        self.history = records.History()

    def knows(self, transfer_id: str) -> bool:
        return transfer_id in self.live or self.history.get(transfer_id) is not None

    def transfers_of(self, request: Request) -> list[Transfer]:
        """The request's transfers that are still live, in chain order."""
        return [self.live[name] for name in request.transfers if name in self.live]

    # While all goes well.

    def open(self, request: Request, source: Leg, sink: Leg) -> Transfer:
        """Begin the transfer between two neighbouring legs, and claim room for the source."""
        transfer = self._add(self._context.new_id(), request, source, age=0.0)
        self._begin_attempt(transfer, self._grant(transfer, source), Load(sink.instance.id), sink)
        self._fit_claim(transfer)
        if transfer.stripe and transfer.stripe.is_last:
            transfer.follow_stripes([it for it in self.transfers_of(request) if it.feeds_stripe])
        return transfer

    def share_room(self, transfer: Transfer) -> None:
        """The source's engine also has a later leg, which claims the very blocks that this pins."""
        self._ledger.resize(transfer.lease.claim, 0)

    def adopt(self, request: Request, plan: Plan, running: RunningRequest) -> None:
        """Open a transfer under the ids that an earlier leader gave it."""
        (source, sink), earlier = plan.legs, running.open
        age = min(max(seconds(earlier.age), 0.0), _MAX_ADOPTED_AGE)
        transfer = self._add(running.transfer_id, request, source, age)
        lease = self._grant(transfer, source, earlier.lease_id, earlier.read_token)
        self._begin_attempt(transfer, lease, Load(sink.instance.id), sink)

    def advance(self, transfer: Transfer, *, progress: bool = False) -> None:
        """Act on a new fact. If it shows `progress`, the current state's timeout starts again."""
        if not transfer.is_active:
            return
        if chunks := transfer.attempt.order_chunks():
            to_sink = self._context.command(transfer.load.sink)
            messages.fill_pull_order(to_sink.pull_order, transfer, chunks)
        if moved := transfer.advance():
            self._note_new_state(transfer)
        elif progress:
            self._start_timeout(transfer)
        if transfer.is_partial and (progress or moved):
            for later in self.transfers_of(transfer.request):
                if later.order > transfer.order and later.state is State.PAIRED:
                    self._start_timeout(later)

    def learn_length(self, transfer: Transfer, prompt_tokens: int) -> None:
        """An engine has counted the prompt, of which admission had only an estimate."""
        if prompt_tokens and (prompt_tokens != transfer.prompt_tokens or transfer.is_partial):
            transfer.set_length(prompt_tokens)
            self._fit_claim(transfer)
            if transfer.request.claim:
                self._ledger.resize(transfer.request.claim, prompt_tokens)

    def _fit_claim(self, transfer: Transfer) -> None:
        """Claim the most that the source could pin, unless it shares the room of another leg.

        Until a lender has announced, that is the whole prompt. If it could pin more than it had
        claimed, two engines that lend to each other might leave no room for either's load.
        """
        lease = transfer.lease
        if lease.claim.end_token:
            self._ledger.resize(lease.claim, lease.end_token or transfer.prompt_tokens)

    def expect_announcements(self, transfer: Transfer) -> None:
        """The source's leg has succeeded, so any chunk not yet announced should be on its way."""
        lease = transfer.lease

        def time_out() -> None:
            if failure := lease.time_out():
                self.fail_attempt(transfer, failure)

        due = self._context.now + self._context.policy.silence_timeout
        self._context.deadlines.set(lease, due, time_out)

    # Failures.

    def fail_attempt(
        self, transfer: Transfer, failure: Failure, *, retry: bool = True, culprit: str = ""
    ) -> None:
        """Go on with another source if that could help, and else as `on_failure` says.

        `culprit` is the instance that has lost an earlier stripe, if that is the cause.
        """
        if transfer.state is State.OVER:  # It went with another stripe of its prompt.
            return
        transfer.request.suspect |= transfer.lease.may_have_crashed(failure)
        is_refused = failure.reason == types.FAILURE_REASON_NOT_TRANSFERABLE
        if transfer.state is State.ORPHANED:
            self.end(transfer, types.TRANSFER_STATE_FAILED, failure)
        elif transfer.attempt.has_delivered:
            self.close(transfer)
        elif transfer.is_partial or (is_refused and not transfer.is_striped):
            self.give_up(transfer, failure)
        elif self._puts_off(transfer, failure):
            pass
        elif retry and (plan := self._replacement(transfer, PREFILL, culprit)):
            source, sink = plan.legs
            self._end_attempt(transfer, failure)
            self._release(transfer.lease)
            self._cancel_earlier(transfer)
            self._begin_attempt(transfer, self._grant(transfer, source), transfer.load, sink)
            to_gateway = self._context.message(transfer.request.gateway)
            messages.fill_prefill_leg(to_gateway.prefill_leg, transfer)
        elif self._context.policy.on_failure == admin.ON_FAILURE_FAIL and not is_refused:
            self.end(transfer, types.TRANSFER_STATE_FAILED, failure, fail_request=True)
        else:
            self.give_up(transfer, failure)

    def give_up(self, transfer: Transfer, failure: Failure) -> None:
        """Have the sink compute whatever it still lacks.

        The gateway is told at once, before the sink's counts come, so that it stops the source.
        """
        if transfer.state is State.ORPHANED:
            self.end(transfer, types.TRANSFER_STATE_FAILED, failure)
        elif transfer.is_active and transfer.feeds_stripe:
            self._lose_stripe(transfer, failure, transfer.lease.source.id)
        elif transfer.is_active and not transfer.request.has_client:
            self.end(transfer, types.TRANSFER_STATE_FAILED, failure, fail_request=True)
        elif transfer.is_active:
            self._end_attempt(transfer, failure)
            self._context.abandon(transfer.load.sink, transfer.id)
            ended = self._context.message(transfer.request.gateway).transfer_ended
            messages.fill_transfer_ended(ended, transfer, types.TRANSFER_STATE_RECOMPUTED, failure)
            self.close(transfer)
            self._cancel_earlier(transfer)

    def give_up_whole(self, transfer: Transfer, failure: Failure) -> None:
        """The same, but if it is a stripe, no other engine of the ring takes its prompt over."""
        last = self.transfers_of(transfer.request)[-1]
        self.give_up(last if transfer.feeds_stripe else transfer, failure)

    def lose_sink(self, transfer: Transfer, failure: Failure) -> None:
        """Orphan the transfer if another sink could take it over, and else end it."""
        if transfer.state in (State.ORPHANED, State.OVER):
            return
        self._context.abandon(transfer.load.sink, transfer.id)
        if transfer.is_active and transfer.feeds_stripe:
            self._lose_stripe(transfer, failure, transfer.load.sink)
        elif transfer.is_active and self._replacement(transfer, DECODE):
            self._end_attempt(transfer, failure)
            transfer.move(Event.SINK_LOST)
            self._note_new_state(transfer)
        else:
            self.end(transfer, types.TRANSFER_STATE_FAILED, failure)

    def replace_sink(self, transfer: Transfer) -> Leg | None:
        """Give an orphaned transfer another sink if one is fit. The caller claims that leg."""
        if not (plan := self._replacement(transfer, DECODE)):
            return None
        sink = plan.legs[-1]
        self._begin_attempt(transfer, transfer.lease, Load(sink.instance.id), sink)
        return sink

    def _lose_stripe(self, transfer: Transfer, failure: Failure, culprit: str) -> None:
        """No later stripe can be computed, so the last one's transfer must have another source."""
        self.end(transfer, types.TRANSFER_STATE_FAILED, failure)
        last = self.live.get(transfer.request.transfers[-1])
        if last and last.is_striped and last.state is not State.CLOSING:
            # The fault is not on its own link, which must not be counted as failing.
            is_refused = failure.reason == types.FAILURE_REASON_NOT_TRANSFERABLE
            reason = failure.reason if is_refused else types.FAILURE_REASON_PREFILL_FAILED
            detail = "a stripe from {} to {} was lost: ".format(*transfer.attempt.link)
            lost = Failure(reason=reason, detail=detail + failure.detail)
            self.fail_attempt(last, lost, culprit=culprit)

    def _cancel_earlier(self, transfer: Transfer) -> None:
        """The transfer's first source is no longer wanted, and so neither is what would fill it."""
        for earlier in (self.live.get(transfer.previous_id), *transfer.earlier_stripes):
            if earlier and earlier.is_active:
                detail = f"{earlier.load.sink} is no longer to compute the prompt"
                failure = Failure(reason=types.FAILURE_REASON_REQUEST_ENDED, detail=detail)
                self.end(earlier, types.TRANSFER_STATE_CANCELLED, failure)

    def _puts_off(self, transfer: Transfer, failure: Failure) -> bool:
        """Whether to wait, because this source may be the last engine that the request may lose.

        A broken link is often the first sign of a crash, and a recovery would hand the prompt to
        one more engine at once. The gateway counts lost engines, and soon knows which it was. It
        then either ends the request, or reports the end of the source's leg.

        A striped prompt has been on several engines at once. Word that one is lost may come before
        word of the others, which may have waited for a layer first. So it waits that much longer.
        """
        lease, lost, policy = transfer.lease, transfer.request.lost_engines, self._context.policy
        is_known = lease.leg_finished and (lease.leg_status or not transfer.earlier_stripes)
        if lost is None or is_known or lease.has_waited or not lease.may_have_crashed(failure):
            return False
        lost += sum(
            earlier.lease.may_have_crashed(earlier.failure) for earlier in transfer.attempts
        )
        if lost + 1 < policy.max_lost_engines:
            return False

        def time_out() -> None:
            lease.stop_waiting()
            self.fail_attempt(transfer, failure)

        if lease.leg_finished or not lease.put_off:
            lease.put_off_until_leg_ends(failure)
            unnoticed = policy.silence_timeout if lease.leg_finished else policy.step_timeout
            due = self._context.now + unnoticed + policy.silence_timeout
            self._context.deadlines.set(lease, due, time_out)
        return True

    def _replacement(self, transfer: Transfer, phase: Phase, culprit: str = "") -> Plan | None:
        """A plan in which an instance that has not been tried takes this phase's end.

        For a striped prompt, the other engines of its ring come first. If the prompt is what stops
        engines, it then reaches no more of them.
        """
        if transfer.is_partial or len(transfer.attempts) >= self._context.policy.max_attempts:
            return None
        sources, sinks = zip(*(attempt.link for attempt in transfer.attempts), strict=True)
        partner, tried = (sinks[-1], sources) if phase is PREFILL else (sources[-1], sinks)
        request, kept, plan = transfer.request, self._registry.get(partner), None
        if kept and phase is PREFILL and transfer.is_striped:
            ring = dict.fromkeys(it.lease.source.id for it in (*transfer.earlier_stripes, transfer))
            heirs = (self._registry.get(name) for name in ring if name != (culprit or sources[-1]))
            plan, tried = self._planner.take_over(request, filter(None, heirs), kept), (*ring,)
        plan = plan or self._planner.replace(request, phase, kept, tried)
        if plan:  # The planner has only the gateway's estimate, and an engine may have counted.
            source, sink = plan.legs
            source.end_token, sink.end_token = transfer.end_token, transfer.prompt_tokens
        return plan

    # Endings.

    def follow(self, transfer: Transfer, outcome: Outcome) -> None:
        """Act on what the transfer has made of a timeout, or of the end of its load."""
        if outcome.ends_as:
            self.end(transfer, outcome.ends_as, outcome.failure)
        elif outcome.failure:
            self.fail_attempt(transfer, outcome.failure, retry=outcome.retry)

    def close(self, transfer: Transfer) -> None:
        """Nothing more will be pulled. Free the pins now, and wait for the sink's final counts."""
        self._release(transfer.lease)
        transfer.move(Event.CLOSED)
        self._start_timeout(transfer)

    def end(
        self,
        transfer: Transfer,
        state: types.TransferState.ValueType,
        failure: Failure | None = None,
        *,
        fail_request: bool = False,
    ) -> None:
        """Record the outcome. With `fail_request`, the gateway gives its client an error."""
        # Only `give_up` closes a transfer whose attempt has failed, and it has sent the outcome.
        gateway_knows = transfer.attempt.failure and transfer.state is State.CLOSING
        self._end_attempt(transfer, failure)
        trial = transfer.request.trial
        if state == types.TRANSFER_STATE_COMPLETED and transfer.attempt.arrivals and not trial:
            self._links.carried(transfer.attempt.link)
            self._rests.succeeded(transfer.lease.source.id)
            for attempt in transfer.attempts[:-1]:
                if attempt.lease.leg_status == HTTPStatus.INTERNAL_SERVER_ERROR:
                    self._rests.failed(attempt.lease.source.id)
        self._release(transfer.lease)
        if fail_request or not gateway_knows:
            ended = self._context.message(transfer.request.gateway).transfer_ended
            messages.fill_transfer_ended(ended, transfer, state, failure)
            ended.fail_request = fail_request
        record = records.describe(transfer, self._context.now, timelines=True)
        record.state = state
        if failure:
            record.failure.CopyFrom(failure)
        elif transfer.attempt.failure:
            record.ClearField("failure")
        if trial:
            trial.transfer = record
        transfer.move(Event.ENDED)
        del self.live[transfer.id]
        self._context.deadlines.clear(transfer)
        self._context.deadlines.clear((deadlocks, transfer))
        ends = tuple(end for attempt in transfer.attempts for end in attempt.link)
        self._record(record, transfer.order, ends, transfer.request.traceparent)
        # After a whole pull, the transfer before has ended too, and its report is on the way. And
        # a stripe that its sink had cached may still be on its way to the engine that answers.
        was_pulled = transfer.attempt.has_delivered and transfer.attempt.arrivals
        if not (was_pulled or (transfer.feeds_stripe and not failure)):
            self._cancel_earlier(transfer)

    def record_lost(self, running: RunningRequest, *, is_loan: bool = False) -> None:
        """Put in the history a transfer that an earlier leader began and this one cannot adopt."""
        if not self.knows(running.transfer_id[:MAX_NAME]):
            record = records.describe_lost(running, self._context.wall_time(self._context.now))
            record.cached_only = is_loan
            self._record(record, next(self._orders), (record.prefill, record.decode), "")

    def _record(
        self, record: admin.Transfer, order: int, ends: tuple[str, ...], traceparent: str
    ) -> None:
        self.history.add(record, order, ends)
        self.history.trim(self._context.policy.history_size)
        self._context.emit(TransferFinished(record, traceparent))

    # Leases, attempts and timeouts.

    def _add(self, transfer_id: str, request: Request, source: Leg, age: float) -> Transfer:
        transfer = Transfer(self._context, transfer_id, next(self._orders), request, source, age)
        self.live[transfer_id] = transfer
        return transfer

    def _grant(self, transfer: Transfer, source: Leg, lease_id: str = "", token: str = "") -> Lease:
        self._planner.claim(
            transfer.request, source, answers=False, computes=not source.cached_only
        )
        lease = Lease(lease_id or self._context.new_id(), token or self._context.new_id(), source)
        self.by_lease[lease.id] = transfer
        return lease

    def _release(self, lease: Lease) -> None:
        if self.by_lease.pop(lease.id, None):
            self._context.release(lease.source.id, lease.id)
            self._context.deadlines.clear(lease)
            self._ledger.drop(lease.claim)

    def _begin_attempt(self, transfer: Transfer, lease: Lease, load: Load, sink: Leg) -> None:
        transfer.begin_attempt(lease, load, sink, self._context)
        if not transfer.request.trial:
            self._links.attempt_began(transfer.attempt.link, transfer.id)
        self._note_new_state(transfer)

    def _end_attempt(self, transfer: Transfer, failure: Failure | None) -> None:
        attempt = transfer.attempt
        self._links.attempt_ended(attempt.link, transfer.id)
        if failure and attempt.fail(failure):
            described = records.describe_attempt(transfer, attempt, admin.Attempt, timelines=False)
            self._context.emit(AttemptFailed(transfer.id, transfer.request.trace_id, described))
            if not transfer.request.trial:
                self._links.attempt_failed(attempt.link, failure.reason)

    def _note_new_state(self, transfer: Transfer) -> None:
        self._start_timeout(transfer)
        flows_back = transfer.is_loan or transfer.feeds_stripe or transfer.request.is_paced
        if transfer.state is State.ANNOUNCED and flows_back:
            self._watch_for_deadlock(transfer)
        if self._context.transfers_watched:
            self._context.emit(TransferChanged(records.describe(transfer, self._context.now)))

    def _watch_for_deadlock(self, transfer: Transfer) -> None:
        """Computing a prompt again is better than holding two engines for `queue_timeout`."""

        def check() -> None:
            live = self.live.values()
            if deadlocks.may_close_a_circle(transfer, live, self._registry, self._ledger):
                detail = "{} and {} each had too many pins for a load".format(
                    *transfer.attempt.link
                )
                failure = Failure(reason=types.FAILURE_REASON_QUEUE_TIMEOUT, detail=detail)
                self.give_up_whole(transfer, failure)
            elif transfer.state is State.ANNOUNCED:
                self._watch_for_deadlock(transfer)

        due = self._context.now + self._context.policy.silence_timeout
        self._context.deadlines.set((deadlocks, transfer), due, check)

    def _start_timeout(self, transfer: Transfer) -> None:
        def time_out() -> None:
            self.follow(transfer, transfer.time_out(self._context.policy))

        due = self._context.now + transfer.timeout(self._context.policy)
        self._context.deadlines.set(transfer, due, time_out)
