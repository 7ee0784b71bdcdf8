"""Answers gateways: admits a request once all of its legs have room, queues it, or refuses it."""

import itertools
import re
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from kvrelay.v1 import cluster_pb2 as cluster
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import REQUEST_STATE_REFUSED, REQUEST_STATE_UNANSWERED
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.base.context import MAX_NAME, Context
from kvrelay_controlplane.controllers.cache_sync import CacheSync
from kvrelay_controlplane.controllers.drains import Drains
from kvrelay_controlplane.fleet.instance import LOANS_PROTOCOL, Instance
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.prefix_index import MAX_PIECES
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.fleet.rests import Rests
from kvrelay_controlplane.planning.plan import Leg, Plan, Unplaced
from kvrelay_controlplane.planning.planner import Planner
from kvrelay_controlplane.planning.request import Request, Tenant
from kvrelay_controlplane.requests import answers
from kvrelay_controlplane.requests.outcomes import Outcomes
from kvrelay_controlplane.requests.queue import RequestQueue
from kvrelay_controlplane.requests.records import Records
from kvrelay_controlplane.requests.tenants import Tenants
from kvrelay_controlplane.requests.trials import Trials
from kvrelay_controlplane.transfers.tracker import Tracker
from kvrelay_controlplane.transfers.transfer import State, Transfer
from kvrelay_core.reasons import LocalReason

MAX_LOCAL_REASONS = 32
"""The gateways' reasons become metric labels. Any beyond this many count as "other"."""
_REASON = re.compile(r"[a-z][a-z0-9_]{0,39}")
_FINISHED_REMEMBERED = 4096
_HELD_SECONDS, _MAX_HELD_TRIED = 0.02, 8


@dataclass(slots=True)
class Admission:
    """Holds every request from its gateway's `PairRequest` to its `RequestFinished`.

    A request is *admitted* once the planner has a plan for it: room is claimed for all of its legs,
    its transfers are opened, and the gateway is sent a `Pairing`. Until then it waits in the queue.
    A gateway asks again about a request when the instance that was to answer it has failed.
    """

    _context: Context
    _registry: Registry
    _ledger: Ledger
    _planner: Planner
    _tracker: Tracker
    _trials: Trials
    _rests: Rests
    _caches: CacheSync
    _drains: Drains
    _outcomes: Outcomes
    _records: Records
    queue: RequestQueue = field(init=False)
    _tenants: Tenants = field(default_factory=Tenants, init=False)
    _orders: Iterator[int] = field(default_factory=itertools.count, init=False)
    _requests: dict[str, dict[str, Request]] = field(default_factory=dict, init=False)
    """The queued and the admitted requests, by gateway and then by id."""
    _finished: OrderedDict[str, None] = field(default_factory=OrderedDict, init=False)
    """The ids of the requests that finished most recently. A question that comes after its request
    has finished is ignored, since nothing would ever free its claims."""
    _local_reasons: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        self.queue = RequestQueue(self._tenants.served)

    def ask(self, gateway: Instance, ask: cluster.PairRequest) -> None:
        request_id = ask.request_id
        if not 0 < len(request_id) <= MAX_NAME or request_id in self._finished:
            return
        earlier = self._requests.setdefault(gateway.id, {}).get(request_id)
        if earlier and self._answer_again(earlier, ask):
            return
        if earlier:
            self._tenants.remove(earlier)
        prefix = ask.prefix
        pieces = min(len(prefix.keys), len(prefix.end_tokens), MAX_PIECES)
        request = Request(
            id=request_id,
            gateway=gateway.id,
            model=ask.model or self._registry.default_model(gateway),
            prompt_tokens=ask.prompt_tokens,
            order=earlier.order if earlier else next(self._orders),
            asked=self._context.now,
            priority=ask.priority,
            tenant=Tenant.from_proto(ask.tenant),
            client_request_id=ask.client_request_id[:MAX_NAME],
            traceparent=ask.traceparent[:MAX_NAME],
            local_reason=ask.local_reason and self._as_label(ask.local_reason),
            avoid={*ask.avoid[:], *(earlier.avoid if earlier else ())},
            keys=prefix.keys[:pieces],
            end_tokens=prefix.end_tokens[:pieces],
            may_borrow=gateway.protocol_version >= LOANS_PROTOCOL and not ask.local_reason,
            has_media=ask.has_media,
            committed=ask.committed or earlier is not None,
            may_be_held=bool(ask.tenant.name)
            and not (ask.continues or earlier or ask.HasField("move")),
        )
        _take_losses(request, ask)
        self._add(request)
        if ask.trial_id:
            self._answer_trial(request, ask.trial_id)
        elif ask.HasField("move"):
            self._answer_move(request, ask.move)
        elif self._tenants.is_over_limit(request) and not request.committed:
            tenant = request.tenant
            detail = f"the tenant {tenant.name} is at its limit of {tenant.max_requests} requests"
            self._refuse(request, cluster.REFUSAL_REASON_OVERLOADED, detail)
        elif self.queue.head(request.model) or not self._answer(request):
            self._enqueue(request)

    def finish(self, gateway: str, finished: cluster.RequestFinished) -> None:
        """Free a request's claims, and end or close its transfers.

        The sink of a cancelled transfer is sent no `Abandon`. The gateway has hung up on that
        engine, and an order to compute the prompt could get there before the engine notices.
        """
        self._finished[finished.request_id[:MAX_NAME]] = None
        if len(self._finished) > _FINISHED_REMEMBERED:
            self._finished.popitem(last=False)
        request = self._requests.get(gateway, {}).get(finished.request_id)
        if request is None:
            return
        self._outcomes.finished(request, finished, others_wait=bool(self.queue.head(request.model)))
        self._records.finished(request, finished)
        self._tenants.charge(request, finished.tokens)
        self._forget(request)
        if finished.answered and request.claim:
            self._rests.succeeded(request.claim.instance_id)
            for instance_id in finished.failed:
                self._rests.failed(instance_id)
            if request.keys and (keys := finished.answer_keys):
                self._caches.note_answer(request.claim.instance_id, request.keys[-1], keys)
        for transfer in self._tracker.transfers_of(request):
            if not finished.answered or transfer.state is State.ORPHANED:
                detail = "its client left, or the decode engine rejected it"
                failure = Failure(reason=types.FAILURE_REASON_REQUEST_ENDED, detail=detail)
                self._tracker.end(transfer, types.TRANSFER_STATE_CANCELLED, failure)
            elif transfer.is_active:
                self._tracker.close(transfer)

    def lose_gateway(self, gateway: str, why: str) -> None:
        failure = Failure(reason=types.FAILURE_REASON_GATEWAY_LOST, detail=f"{gateway} {why}")
        for request in list(self._requests.get(gateway, {}).values()):
            if request.claim is None:
                self._refuse(request, cluster.REFUSAL_REASON_UNAVAILABLE, failure.detail)
            self._records.end(request, REQUEST_STATE_UNANSWERED, failure.detail)
            self._forget(request)
            for transfer in self._tracker.transfers_of(request):
                self._context.abandon(transfer.load.sink, transfer.id)
                self._tracker.end(transfer, types.TRANSFER_STATE_CANCELLED, failure)
        self._requests.pop(gateway, None)

    def restore(
        self, gateway: str, running: Sequence[cluster.RunningRequest]
    ) -> list[tuple[Request, cluster.RunningRequest]]:
        """Replace what is known of a joining gateway's requests with its own list of them.

        Returns the requests that had a transfer, which the `Handover` may yet adopt.
        """
        detail = f"{gateway} lost touch with the control plane"
        failure = Failure(reason=types.FAILURE_REASON_CONTROL_PLANE_LOST, detail=detail)
        still_running = {found.request_id for found in running}
        for request in list(self._requests.get(gateway, {}).values()):
            if request.id not in still_running:
                self._records.end(request, REQUEST_STATE_UNANSWERED, detail)
            self._forget(request)
            for transfer in self._tracker.transfers_of(request):
                self._tracker.give_up(transfer, failure)
        requests, with_transfers = self._requests.setdefault(gateway, {}), []
        for found in running:
            if not 0 < len(found.request_id) <= MAX_NAME or found.request_id in requests:
                continue
            request = Request(
                id=found.request_id,
                gateway=gateway,
                model=found.model,
                prompt_tokens=found.prompt_tokens,
                order=next(self._orders),
                asked=self._context.now,
                tenant=Tenant.from_proto(found.tenant),
                client_request_id=(found.client_request_id or found.open.client_request_id)[
                    :MAX_NAME
                ],
                traceparent=found.open.traceparent[:MAX_NAME],
                claim=self._ledger.claim(found.decode, found.prompt_tokens, answers=True),
            )
            self._add(request)
            self._tenants.note_running(request)
            self._records.found_running(request, found.decode[:MAX_NAME])
            if request.claim:
                self._ledger.begin_stream(request.claim)
            for transfer_id, source in sorted(found.earlier_transfers.items()):
                loan = cluster.RunningRequest(model=found.model, prompt_tokens=found.prompt_tokens)
                loan.transfer_id, loan.prefill, loan.decode = transfer_id, source, found.prefill
                self._tracker.record_lost(loan, is_loan=True)
            if found.transfer_id:
                with_transfers.append((request, found))
        return with_transfers

    def adopt(self, request: Request, plan: Plan, running: cluster.RunningRequest) -> None:
        """Give a request from `restore` its transfer back."""
        self._tracker.adopt(request, plan, running)
        request.transfers.append(running.transfer_id)

    def is_running(self, request: Request) -> bool:
        return self._requests.get(request.gateway, {}).get(request.id) is request

    def admit_waiting(self) -> None:
        """No request overtakes one of its model that lacks room, or short prompts would starve a
        long one. One that is only held stops no other tenant's, of which the next few are tried."""
        full: set[str] = set()
        held: set[Request] = set()
        while heads := [it for it in self.queue.heads() if it.model not in full and it not in held]:
            request = min(heads, key=self.queue.turn)
            if not self._answer(request):
                held.add(request)
                if (
                    not request.is_held
                    or sum(it.model == request.model for it in held) >= _MAX_HELD_TRIED
                ):
                    full.add(request.model)

    def _answer(self, request: Request) -> bool:
        """Admit the request or refuse it. Returns False if it must wait for room instead."""
        request.tenant_running = self._tenants.running(request.tenant.name)
        plan = self._planner.plan(request)
        if plan is Unplaced.NO_INSTANCE and self._rests.wake(request.model, request.avoid):
            plan = self._planner.plan(request)
        if isinstance(plan, Plan):
            self._admit(request, plan)
        elif plan is Unplaced.NO_INSTANCE:
            self._refuse(request, *answers.why_unserved(self._registry, request))
        elif plan is Unplaced.TOO_LATE:
            self._refuse_as_late(request)
        request.is_held = plan is Unplaced.HELD
        if request.is_held:  # A backlog shrinks unreported. Every tick tries the queue again.
            self._context.deadlines.set("held", self._context.now + _HELD_SECONDS, lambda: None)
        return plan not in (Unplaced.NO_ROOM, Unplaced.HELD)

    def _answer_move(self, request: Request, move: cluster.Move) -> None:
        """A move takes no room that a queued request waits for, and does not wait itself."""
        request.holder, request.has_client = move.holder[:MAX_NAME] or "?", move.has_client
        self._drains.note_move(request.holder)
        plan = Unplaced.NO_ROOM if self.queue.head(request.model) else self._planner.plan(request)
        if isinstance(plan, Plan):
            self._admit(request, plan)
        else:
            detail = f"no other instance can borrow the prompt from {request.holder} now"
            answers.decline_move(self._context, request, detail)
            self._records.end(request, REQUEST_STATE_REFUSED, detail)
            self._forget(request)

    def _answer_trial(self, request: Request, trial_id: str) -> None:
        trial = request.trial = self._trials.served_by(request.gateway, trial_id)
        if trial is None:
            self._refuse(request, cluster.REFUSAL_REASON_UNAVAILABLE, "The trial is over.")
            return
        source, sink = self._registry.get(trial.prefill), self._registry.get(trial.decode)
        plan = self._planner.plan_trial(request, trial, source, sink)
        if isinstance(plan, Plan):
            trial.has_transfer |= not plan.local_reason
            self._admit(request, plan)
        elif plan is Unplaced.NO_INSTANCE:
            detail = "An instance of the trial has failed, or is no longer ready."
            self._refuse(request, cluster.REFUSAL_REASON_UNAVAILABLE, detail)
        else:
            detail = "Other requests have left no room for the prompt in a block pool."
            self._refuse(request, cluster.REFUSAL_REASON_OVERLOADED, detail)

    def _answer_again(self, request: Request, ask: cluster.PairRequest) -> bool:
        """Deal with a repeated question, or else undo the first answer and return False."""
        if request.claim is None:
            return True
        decode = request.claim.instance_id
        transfer = self._tracker.live.get(request.transfers[-1]) if request.transfers else None
        stands = transfer.is_active if transfer else request.local_reason
        instance = self._registry.get(decode)
        if stands and decode not in ask.avoid and instance and instance.working_incarnation:
            answers.send_pairing(self._context, request, decode, self._active(request))
            return True
        request.avoid.update(ask.avoid)
        request.committed = True
        _take_losses(request, ask)
        self._context.deadlines.clear(request)
        self._ledger.drop(request.claim)
        return transfer is not None and self._fail_over(request, transfer, ask)

    def _fail_over(self, request: Request, transfer: Transfer, ask: cluster.PairRequest) -> bool:
        """Have another sink pull the blocks that the source still holds, or return False.

        This requires the same prompt. A stream that resumes has a longer one than the lease holds.
        """
        detail = f"{transfer.load.sink} failed to answer {request.gateway}"
        failure = Failure(reason=types.FAILURE_REASON_DECODE_LOST, detail=detail)
        self._tracker.lose_sink(transfer, failure)
        if transfer.state is not State.ORPHANED:
            return False
        same_prompt = ask.prompt_tokens == request.prompt_tokens and not ask.local_reason
        if same_prompt and (sink := self._tracker.replace_sink(transfer)):
            request.asked = self._context.now
            self._assign_last_leg(request, sink, transfer)
            return True
        self._tracker.end(transfer, types.TRANSFER_STATE_FAILED, transfer.attempt.failure)
        return False

    def _enqueue(self, request: Request) -> None:
        policy, head = self._context.policy, self.queue.head(request.model)
        if head:  # It has not been planned, and is taken to be like the one that has.
            request.served_model, request.objectives = head.served_model, head.objectives
            request.is_paced, request.prefill_seconds = head.is_paced, head.prefill_seconds
        timeout = policy.queue_timeout
        if request.is_paced and request.objectives.first_token and not request.committed:
            timeout = min(timeout, request.objectives.first_token)
            request.forecast = self._outcomes.queue_wait(request, self.queue.place(request))
            if head and request.forecast > timeout:
                self._refuse_as_late(request)
                return
        late = f"no instance had room for the request within {timeout:g} s"
        self.queue.add(request)
        self._context.deadlines.set(
            request,
            self._context.now + timeout,
            lambda: self._refuse(request, cluster.REFUSAL_REASON_OVERLOADED, late),
        )
        self.admit_waiting()
        head = self.queue.head(request.model)
        if head and head.is_held and self.is_running(request) and request.claim is None:
            self._answer(request)  # It may need only engines that the held request does not.
        if self.queue.size > policy.max_queued:
            full = f"every instance is full, and so is the queue of {policy.max_queued}"
            self._refuse(self.queue.first_to_refuse(), cluster.REFUSAL_REASON_OVERLOADED, full)

    def _admit(self, request: Request, plan: Plan) -> None:
        self._dequeue(request)
        self._outcomes.admitted(request)
        self._tenants.admit(request)
        request.local_reason, transfer = plan.local_reason, None
        last_legs = {leg.instance: leg for leg in plan.legs}
        for source, sink in itertools.pairwise(plan.legs):
            transfer = self._tracker.open(request, source, sink)
            request.transfers.append(transfer.id)
            if source is not last_legs[source.instance]:
                self._tracker.share_room(transfer)
        self._assign_last_leg(request, plan.legs[-1], transfer)

    def _assign_last_leg(self, request: Request, leg: Leg, transfer: Transfer | None) -> None:
        """Claim room for the leg that answers, which `transfer` fills, and tell the gateway.

        Unless the engine reports its progress, what it computes for itself counts as pending for as
        long as it was predicted to take.
        """
        computes = transfer is None or transfer.is_loan
        self._planner.claim(request, leg, answers=True, computes=computes)
        claim = request.claim = leg.claim
        due = request.asked + request.forecast
        self._ledger.expect_stream(claim, due, request.id if request.reports_progress else "")
        if transfer and transfer.lease.tail_tokens:
            self._ledger.set_pending(claim, transfer.lease.tail_tokens)
        if not request.reports_progress and (computes or request.is_paced):
            if not request.is_paced:
                due = self._context.now + leg.candidate.wait + leg.candidate.compute
            self._context.deadlines.set(request, due, lambda: self._ledger.begin_stream(claim))
        transfers = self._active(request)
        self._records.admitted(request, claim.instance_id, transfers)
        pairing = answers.send_pairing(self._context, request, claim.instance_id, transfers)
        answers.record(self._context, request, pairing)

    def _active(self, request: Request) -> list[Transfer]:
        return [transfer for transfer in self._tracker.transfers_of(request) if transfer.is_active]

    def _refuse_as_late(self, request: Request) -> None:
        detail = answers.why_too_late(self._context, request)
        self._refuse(request, cluster.REFUSAL_REASON_OVERLOADED, detail)

    def _refuse(self, request: Request, reason: answers.Reason, detail: str) -> None:
        if reason == cluster.REFUSAL_REASON_OVERLOADED:
            self._outcomes.refused(request)
        answers.send_refusal(self._context, self.queue, request, reason, detail)
        self._records.end(request, REQUEST_STATE_REFUSED, detail)
        self._forget(request)

    def _add(self, request: Request) -> None:
        self._requests[request.gateway][request.id] = request
        self._tenants.add(request)
        self._records.asked(request)

    def _dequeue(self, request: Request) -> None:
        if self.queue.size:
            self.queue.discard(request)
        self._context.deadlines.clear(request)

    def _forget(self, request: Request) -> None:
        self._dequeue(request)
        if self._requests[request.gateway].pop(request.id, None):
            self._tenants.remove(request)
        if request.claim:
            self._ledger.drop(request.claim)

    def _as_label(self, reason: str) -> str:
        """Pass on a gateway's reason even if this release does not know it, within limits."""
        if _REASON.fullmatch(reason) and len(self._local_reasons) < MAX_LOCAL_REASONS:
            self._local_reasons.add(reason)
        return reason if reason in self._local_reasons else LocalReason.OTHER


def _take_losses(request: Request, ask: cluster.PairRequest) -> None:
    if ask.HasField("lost_engines"):
        request.lost_engines, request.suspect = ask.lost_engines, ask.lost_engines > 0
