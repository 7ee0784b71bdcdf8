"""Takes each transfer through its life, and decides what follows a failure."""

import itertools

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import OpenTransfer, PrefillLeg, RunningRequest
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.base.context import MAX_NAME, Context
from kvrelay_controlplane.base.effects import AttemptFailed, TransferChanged, TransferFinished
from kvrelay_controlplane.fleet.candidates import DECODE, PREFILL, Phase
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.links import Links
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.planning.plan import Pair
from kvrelay_controlplane.planning.planner import Pairer
from kvrelay_controlplane.planning.request import Request
from kvrelay_controlplane.transfers.records import (
    History,
    describe,
    describe_attempt,
    describe_lost,
)
from kvrelay_controlplane.transfers.transfer import (
    LIFE,
    Attempt,
    Event,
    Lease,
    Load,
    State,
    Transfer,
)
from kvrelay_core.timing import seconds

_OLDEST_SECONDS = 86_400.0


def fill_prefill_leg(leg: PrefillLeg, transfer: Transfer) -> None:
    lease = transfer.lease
    leg.request_id, leg.transfer_id = transfer.request.id, transfer.id
    leg.prefill, leg.lease_id, leg.read_token = lease.prefill, lease.id, lease.read_token


class Tracker:
    def __init__(
        self, context: Context, registry: Registry, ledger: Ledger, links: Links, pairer: Pairer
    ) -> None:
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._links = links
        self._pairer = pairer
        self._orders = itertools.count(1)
        self.live: dict[str, Transfer] = {}
        self.by_lease: dict[str, Transfer] = {}
        """The leases that are still wanted."""
        self.history = History()

    # The way forward.

    def open(self, request: Request, pair: Pair) -> Transfer:
        transfer = self._enter(self._context.new_id(), request, began=self._context.now)
        load = Load(pair.decode.instance.id)
        self._begin_attempt(transfer, pair, self._grant(transfer, pair), load)
        return transfer

    def adopt(self, request: Request, pair: Pair, found: OpenTransfer) -> None:
        """Open a transfer under the ids that an earlier leader gave it."""
        age = min(max(seconds(found.age), 0.0), _OLDEST_SECONDS)
        transfer = self._enter(request.transfer_id, request, began=self._context.now - age)
        lease = self._grant(transfer, pair, found.lease_id, found.read_token)
        self._begin_attempt(transfer, pair, lease, Load(pair.decode.instance.id))
        transfer.attempt.began = transfer.began

    def knows(self, transfer_id: str) -> bool:
        return transfer_id in self.live or self.history.get(transfer_id) is not None

    def advance(self, transfer: Transfer, *, progress: bool = False) -> None:
        """Act on a new fact: order what can be pulled, and see whose turn it is now."""
        if not transfer.on_the_loop:
            return
        self._order_pulls(transfer)
        before = transfer.phase
        transfer.pass_paid_phases()
        if transfer.phase is not before:
            self._enter_phase(transfer)
        elif progress:
            self._start_deadline(transfer)

    def learn_length(self, transfer: Transfer, prompt_tokens: int) -> None:
        """An engine has counted the prompt, of which admission had only an estimate."""
        if prompt_tokens and prompt_tokens != transfer.prompt_tokens:
            transfer.prompt_tokens = prompt_tokens
            self._ledger.correct(transfer.lease.claim, prompt_tokens)
            if transfer.request.claim:
                self._ledger.correct(transfer.request.claim, prompt_tokens)

    def expect_announcements(self, transfer: Transfer) -> None:
        """The prefill leg has succeeded, so whatever it has not announced is about to be."""
        lease = transfer.lease

        def check() -> None:
            if not lease.is_whole:
                detail = (
                    f"{lease.prefill} answered its leg without announcing the prompt's blocks: "
                    "check that its engine runs the kvrelay connector"
                )
                failure = Failure(reason=types.FAILURE_REASON_PREFILL_FAILED, detail=detail)
                self.fail_attempt(transfer, failure)

        due = self._context.now + self._context.policy.silence_timeout
        self._context.deadlines.set(lease, due, check)

    # Failures.

    def fail_attempt(self, transfer: Transfer, failure: Failure, *, retry: bool = True) -> None:
        """Go on with another prefill instance if that could help, and else as the policy says."""
        if transfer.phase is State.ORPHANED:
            self.end(transfer, types.TRANSFER_STATE_FAILED, failure)
        elif transfer.attempt.has_delivered:
            self.close(transfer)
        elif failure.reason == types.FAILURE_REASON_NOT_TRANSFERABLE:
            self.give_up(transfer, failure)
        elif retry and (pair := self._replacement(transfer, PREFILL)):
            self._end_attempt(transfer, failure)
            self._release(transfer.lease)
            transfer.move(Event.RETRIED)
            self._begin_attempt(transfer, pair, self._grant(transfer, pair), transfer.load)
            fill_prefill_leg(self._context.message(transfer.request.gateway).prefill_leg, transfer)
        elif self._context.policy.on_failure == admin.ON_FAILURE_FAIL:
            self.end(transfer, types.TRANSFER_STATE_FAILED, failure, fail_request=True)
        else:
            self.give_up(transfer, failure)

    def give_up(self, transfer: Transfer, failure: Failure) -> None:
        """Have the decode engine compute whatever it still lacks."""
        if transfer.phase is State.ORPHANED:
            self.end(transfer, types.TRANSFER_STATE_FAILED, failure)
        elif transfer.on_the_loop:
            self._end_attempt(transfer, failure)
            self._context.abandon(transfer.load.decode, transfer.id)
            # The outcome is known, though its figures are not, and the prefill leg should stop.
            self._tell_gateway(transfer, types.TRANSFER_STATE_RECOMPUTED, failure)
            self.close(transfer)

    def lose_decode(self, transfer: Transfer, failure: Failure) -> None:
        if transfer.phase is State.ORPHANED:
            return
        self._context.abandon(transfer.load.decode, transfer.id)
        if transfer.on_the_loop and self._replacement(transfer, DECODE):
            self._end_attempt(transfer, failure)
            transfer.move(Event.DECODE_LOST)
            self._enter_phase(transfer)
        else:
            self.end(transfer, types.TRANSFER_STATE_FAILED, failure)

    def rehome(self, transfer: Transfer) -> Pair | None:
        """Give an orphan's lease to another decode instance, if one is fit."""
        pair = self._replacement(transfer, DECODE)
        if pair:
            transfer.move(Event.RETRIED)
            self._begin_attempt(transfer, pair, transfer.lease, Load(pair.decode.instance.id))
        return pair

    # Endings.

    def close(self, transfer: Transfer) -> None:
        """Nothing more will be pulled. Free the pins now, and wait for the load's account."""
        self._release(transfer.lease)
        transfer.move(Event.CLOSED)
        self._start_deadline(transfer)

    def end(
        self,
        transfer: Transfer,
        state: types.TransferState.ValueType,
        failure: Failure | None = None,
        *,
        fail_request: bool = False,
    ) -> None:
        self._end_attempt(transfer, failure)
        trial = transfer.request.trial
        if state == types.TRANSFER_STATE_COMPLETED and transfer.attempt.arrivals and not trial:
            self._links.carried(transfer.attempt.link)
        self._release(transfer.lease)
        if fail_request or not transfer.gateway_told:
            self._tell_gateway(transfer, state, failure, fail_request=fail_request)
        record = describe(transfer, self._context.now, timelines=True)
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
        ends = tuple(end for attempt in transfer.attempts for end in attempt.link)
        self._file(record, transfer.order, ends, transfer.request.traceparent)

    def record_lost(self, running: RunningRequest) -> None:
        """Note a transfer that an earlier control plane began, so that it does not vanish."""
        if self.knows(running.transfer_id[:MAX_NAME]):
            return
        record = describe_lost(running, self._context.wall_time(self._context.now))
        self._file(record, next(self._orders), (record.prefill, record.decode), traceparent="")

    def _expire(self, transfer: Transfer) -> None:
        prefill, decode = transfer.attempt.link
        waited = f"{LIFE[transfer.phase].patience(self._context.policy):g} s"
        match transfer.phase:
            case State.PAIRED:
                detail = f"{prefill} announced nothing for {waited}"
                failure = Failure(reason=types.FAILURE_REASON_QUEUE_TIMEOUT, detail=detail)
                self.fail_attempt(transfer, failure)
            case State.ANNOUNCED:
                detail = f"{decode} reserved no blocks in {waited}"
                failure = Failure(reason=types.FAILURE_REASON_QUEUE_TIMEOUT, detail=detail)
                self.fail_attempt(transfer, failure, retry=False)
            case State.PULLING:
                detail = f"nothing moved from {prefill} to {decode} for {waited}"
                failure = Failure(reason=types.FAILURE_REASON_STALLED, detail=detail)
                self.fail_attempt(transfer, failure)
            case State.ORPHANED:
                self.end(transfer, types.TRANSFER_STATE_FAILED, transfer.attempt.failure)
            case State.CLOSING if transfer.attempt.has_delivered:
                self.end(transfer, types.TRANSFER_STATE_COMPLETED)
            case State.CLOSING:
                detail = (
                    f"{decode} answered without accounting for its load: "
                    "check that its engine runs the kvrelay connector"
                )
                failure = Failure(reason=types.FAILURE_REASON_INTERNAL, detail=detail)
                transfer.load.tokens_recomputed = max(
                    0, transfer.prompt_tokens - transfer.load.held
                )
                failure = transfer.attempt.failure or failure
                self.end(transfer, types.TRANSFER_STATE_RECOMPUTED, failure)

    def _replacement(self, transfer: Transfer, duty: Phase) -> Pair | None:
        if len(transfer.attempts) >= self._context.policy.max_attempts:
            return None
        links = [attempt.link for attempt in transfer.attempts]
        if duty is PREFILL:
            partner, tried = transfer.load.decode, [link.prefill for link in links]
        else:
            partner, tried = transfer.lease.prefill, [link.decode for link in links]
        return self._pairer.replace(transfer.request, duty, self._registry.get(partner), tried)

    def _enter(self, transfer_id: str, request: Request, began: float) -> Transfer:
        transfer = self.live[transfer_id] = Transfer(
            id=transfer_id,
            order=next(self._orders),
            request=request,
            began=began,
            start_time=self._context.wall_time(began),
            queued=max(0.0, began - request.asked),
            prompt_tokens=request.prompt_tokens,
        )
        return transfer

    def _grant(self, transfer: Transfer, pair: Pair, lease_id: str = "", token: str = "") -> Lease:
        bid, request, tokens = pair.prefill, transfer.request, transfer.prompt_tokens
        lease = Lease(
            id=lease_id or self._context.new_id(),
            read_token=token or self._context.new_id(),
            prefill=bid.instance.id,
            instance=bid.instance,
            source=bid.instance.source,
            claim=self._pairer.assign(request, PREFILL, bid, tokens, computes=True),
            expected_cached=bid.cached,
        )
        self.by_lease[lease.id] = transfer
        return lease

    def _release(self, lease: Lease) -> None:
        if self.by_lease.pop(lease.id, None):
            self._context.release(lease.prefill, lease.id)
            self._context.deadlines.clear(lease)
            self._ledger.drop(lease.claim)

    def _begin_attempt(self, transfer: Transfer, pair: Pair, lease: Lease, load: Load) -> None:
        trial = transfer.request.trial
        attempt = Attempt(
            number=len(transfer.attempts) + 1,
            lease=lease,
            load=load,
            link=pair.link,
            choice=pair.choice,
            forecast=pair.forecast,
            began=self._context.now,
            overlap=self._context.policy.overlap,
            checksum=self._context.policy.checksum or bool(trial and trial.checksum),
            transport=pair.transport,
        )
        transfer.begin(attempt)
        if not trial:
            self._links.attempt_began(attempt.link, transfer.id)
        transfer.pass_paid_phases()
        self._enter_phase(transfer)

    def _end_attempt(self, transfer: Transfer, failure: Failure | None) -> None:
        attempt = transfer.attempt
        self._links.attempt_ended(attempt.link, transfer.id)
        if failure and not attempt.failure:
            attempt.failure = failure
            described = describe_attempt(transfer, attempt)
            self._context.emit(AttemptFailed(transfer.id, transfer.request.trace_id, described))
            if not transfer.request.trial:
                self._links.attempt_failed(attempt.link, failure.reason)

    def _order_pulls(self, transfer: Transfer) -> None:
        attempt, lease = transfer.attempt, transfer.lease
        if not transfer.load.waiting or attempt.ordered == lease.announced:
            return
        order = self._context.command(transfer.load.decode).pull_order
        order.MergeFromString(lease.source)
        order.transfer_id, order.attempt = transfer.id, attempt.number
        order.lease_id, order.read_token = lease.id, lease.read_token
        order.prompt_digest, order.transport = lease.digest, attempt.transport
        order.overlap, order.checksum = attempt.overlap, attempt.checksum
        while attempt.ordered < lease.announced:
            order.chunks.append(chunk := lease.chunks[attempt.ordered])
            attempt.ordered = chunk.end_token

    def _enter_phase(self, transfer: Transfer) -> None:
        self._start_deadline(transfer)
        if self._context.transfers_watched:
            self._context.emit(TransferChanged(describe(transfer, self._context.now)))

    def _start_deadline(self, transfer: Transfer) -> None:
        due = self._context.now + LIFE[transfer.phase].patience(self._context.policy)
        self._context.deadlines.set(transfer, due, lambda: self._expire(transfer))

    def _tell_gateway(
        self,
        transfer: Transfer,
        state: types.TransferState.ValueType,
        failure: Failure | None,
        *,
        fail_request: bool = False,
    ) -> None:
        # A leg whose prompt has all been pulled is a moment from its end. Cutting it
        # off would only cost a connection.
        finishing = state == types.TRANSFER_STATE_COMPLETED and transfer.lease.is_whole
        ended = self._context.message(transfer.request.gateway).transfer_ended
        ended.request_id, ended.transfer_id, ended.state = transfer.request.id, transfer.id, state
        ended.fail_request = fail_request
        ended.stop_prefill = not (transfer.lease.leg_over or finishing)
        if failure:
            ended.failure.CopyFrom(failure)
        transfer.gateway_told = True

    def _file(
        self, record: admin.Transfer, order: int, ends: tuple[str, ...], traceparent: str
    ) -> None:
        self.history.add(record, order, ends)
        self.history.trim(self._context.policy.history_size)
        self._context.emit(TransferFinished(record, traceparent))
