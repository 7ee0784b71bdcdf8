"""Answers gateways: admits a request once both pools can finish it, queues it, or refuses it."""

import itertools
import re
from collections import OrderedDict
from collections.abc import Iterable

from kvrelay.v1 import cluster_pb2 as cluster
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.base.context import MAX_DETAIL, MAX_NAME, Context
from kvrelay_controlplane.base.effects import RequestAnswered
from kvrelay_controlplane.fleet.candidates import DECODE
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.prefix_index import MAX_PIECES
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.planning.costs import Candidate
from kvrelay_controlplane.planning.plan import OneEngine, Pair, Unplaced
from kvrelay_controlplane.planning.planner import Pairer
from kvrelay_controlplane.planning.request import Request
from kvrelay_controlplane.requests.queue import RequestQueue, turn
from kvrelay_controlplane.requests.trials import Trials
from kvrelay_controlplane.transfers.tracker import Tracker, fill_prefill_leg
from kvrelay_controlplane.transfers.transfer import State, Transfer
from kvrelay_core.timing import duration

MAX_LOCAL_REASONS = 32
"""The gateways' reasons become metric labels. Any beyond this many count as "other"."""
_REASON = re.compile(r"[a-z][a-z0-9_]{0,39}")
_FINISHED_REMEMBERED = 4096
_ASKED_WHY = 16
_RETRY_AFTER_LEAST, _RETRY_AFTER_MOST = 1.0, 30.0


class Admission:
    def __init__(
        self,
        context: Context,
        registry: Registry,
        ledger: Ledger,
        pairer: Pairer,
        tracker: Tracker,
        trials: Trials,
    ) -> None:
        self._context = context
        self._registry = registry
        self._ledger = ledger
        self._pairer = pairer
        self._tracker = tracker
        self._trials = trials
        self._orders = itertools.count()
        self._requests: dict[str, dict[str, Request]] = {}
        """By gateway, then by id."""
        self._finished: OrderedDict[str, None] = OrderedDict()
        self._local_reasons: set[str] = set()
        self.backlog = RequestQueue()

    def ask(self, gateway: Instance, ask: cluster.PairRequest) -> None:
        request_id = ask.request_id
        # A question that turned up after its request's end would hold blocks for ever.
        if not 0 < len(request_id) <= MAX_NAME or request_id in self._finished:
            return
        requests = self._requests.setdefault(gateway.id, {})
        earlier = requests.get(request_id)
        if earlier and self._answer_again(earlier, ask):
            return
        prefix = ask.prefix
        pieces = min(len(prefix.keys), len(prefix.end_tokens), MAX_PIECES)
        request = requests[request_id] = Request(
            id=request_id,
            gateway=gateway.id,
            model=ask.model or self._registry.default_model(gateway),
            prompt_tokens=ask.prompt_tokens,
            order=earlier.order if earlier else next(self._orders),
            asked=self._context.now,
            priority=ask.priority,
            client_request_id=ask.client_request_id[:MAX_NAME],
            traceparent=ask.traceparent[:MAX_NAME],
            local_reason=self._bounded(ask.local_reason),
            avoid={*ask.avoid[:], *(earlier.avoid if earlier else ())},
            keys=prefix.keys[:pieces],
            end_tokens=prefix.end_tokens[:pieces],
        )
        if ask.trial_id:
            self._answer_trial(request, ask.trial_id)
        elif self.backlog.has_line(request.model) or not self._answer(request):
            self._enqueue(request)

    def finish(self, gateway: str, finished: cluster.RequestFinished) -> None:
        self._finished[finished.request_id[:MAX_NAME]] = None
        if len(self._finished) > _FINISHED_REMEMBERED:
            self._finished.popitem(last=False)
        request = self._requests.get(gateway, {}).get(finished.request_id)
        if request is None:
            return
        self._forget(request)
        transfer = self._tracker.live.get(request.transfer_id)
        if transfer is None:
            return
        if not finished.answered or transfer.phase is State.ORPHANED:
            # No Abandon: the gateway has hung up on the decode engine, and an order to
            # compute the prompt could get there first.
            detail = "its client left, or the decode engine rejected it"
            failure = Failure(reason=types.FAILURE_REASON_REQUEST_ENDED, detail=detail)
            self._tracker.end(transfer, types.TRANSFER_STATE_CANCELLED, failure)
        elif transfer.on_the_loop:
            self._tracker.close(transfer)

    def lose_gateway(self, gateway: str, why: str) -> None:
        failure = Failure(reason=types.FAILURE_REASON_GATEWAY_LOST, detail=f"{gateway} {why}")
        for request in list(self._requests.get(gateway, {}).values()):
            if request.claim is None:
                self._refuse(request, cluster.REFUSAL_REASON_UNAVAILABLE, failure.detail)
            self._forget(request)
            if transfer := self._tracker.live.get(request.transfer_id):
                self._context.abandon(transfer.load.decode, transfer.id)
                self._tracker.end(transfer, types.TRANSFER_STATE_CANCELLED, failure)
        self._requests.pop(gateway, None)

    def restore(
        self, gateway: str, running: Iterable[cluster.RunningRequest]
    ) -> list[tuple[Request, cluster.RunningRequest]]:
        """Take a joining gateway's word for what it has running, in place of what we thought.

        Returns the requests that had a transfer.
        """
        detail = f"{gateway} lost touch with the control plane"
        failure = Failure(reason=types.FAILURE_REASON_CONTROL_PLANE_LOST, detail=detail)
        for request in list(self._requests.get(gateway, {}).values()):
            self._forget(request)
            if transfer := self._tracker.live.get(request.transfer_id):
                self._tracker.give_up(transfer, failure)
        requests, with_transfers = self._requests.setdefault(gateway, {}), []
        for found in running:
            if not 0 < len(found.request_id) <= MAX_NAME or found.request_id in requests:
                continue
            request = requests[found.request_id] = Request(
                id=found.request_id,
                gateway=gateway,
                model=found.model,
                prompt_tokens=found.prompt_tokens,
                order=next(self._orders),
                asked=self._context.now,
                client_request_id=found.open.client_request_id[:MAX_NAME],
                traceparent=found.open.traceparent[:MAX_NAME],
                claim=self._ledger.claim(found.decode, found.prompt_tokens, answers=True),
            )
            if found.transfer_id:
                with_transfers.append((request, found))
        return with_transfers

    def is_running(self, request: Request) -> bool:
        return self._requests.get(request.gateway, {}).get(request.id) is request

    def admit_waiting(self) -> None:
        """Nobody overtakes within a model, or short prompts would starve a long one."""
        full: set[str] = set()
        while heads := [head for head in self.backlog.heads() if head.model not in full]:
            request = min(heads, key=turn)
            if not self._answer(request):
                full.add(request.model)

    def _answer(self, request: Request) -> bool:
        """Admit the request or refuse it, unless it must wait for room."""
        return self._follow(request, self._pairer.place(request))

    def _answer_trial(self, request: Request, trial_id: str) -> None:
        trial = request.trial = self._trials.served_by(request.gateway, trial_id)
        if trial is None:
            self._refuse(request, cluster.REFUSAL_REASON_UNAVAILABLE, "The trial is over.")
            return
        prefill, decode = self._registry.get(trial.prefill), self._registry.get(trial.decode)
        placed = self._pairer.place_trial(request, trial, prefill, decode)
        trial.has_transfer |= isinstance(placed, Pair)
        if placed is Unplaced.NO_INSTANCE:
            detail = "An instance of the trial has failed, or is no longer ready."
            self._refuse(request, cluster.REFUSAL_REASON_UNAVAILABLE, detail)
        elif not self._follow(request, placed):
            detail = "Other requests have left no room for the prompt in a block pool."
            self._refuse(request, cluster.REFUSAL_REASON_OVERLOADED, detail)

    def _follow(self, request: Request, placed: Pair | OneEngine | Unplaced) -> bool:
        match placed:
            case Pair() as pair:
                request.transfer_id = self._tracker.open(request, pair).id
                self._admit(request, pair.decode, request.prompt_tokens)
            case OneEngine(bid, reason):
                request.local_reason = reason
                self._admit(request, bid, request.prompt_tokens)
            case Unplaced.NO_INSTANCE:
                self._refuse_unserved(request)
            case Unplaced.NO_ROOM:
                return False
        return True

    def _answer_again(self, request: Request, ask: cluster.PairRequest) -> bool:
        """Deal with a repeated question, or else undo the first answer and return False."""
        if request.claim is None:
            return True
        decode = request.claim.instance_id
        transfer = self._tracker.live.get(request.transfer_id)
        stands = transfer.on_the_loop if transfer else request.local_reason
        instance = self._registry.get(decode)
        if stands and decode not in ask.avoid and instance and instance.working_incarnation:
            self._send_pairing(request, decode)
            return True
        request.avoid.update(ask.avoid)
        self._context.deadlines.clear(request)
        self._ledger.drop(request.claim)
        return transfer is not None and self._fail_over(request, transfer, ask)

    def _fail_over(self, request: Request, transfer: Transfer, ask: cluster.PairRequest) -> bool:
        detail = f"{transfer.load.decode} failed to answer {request.gateway}"
        failure = Failure(reason=types.FAILURE_REASON_DECODE_LOST, detail=detail)
        self._tracker.lose_decode(transfer, failure)
        if transfer.phase is not State.ORPHANED:
            return False
        # A stream that resumes has a longer prompt than the one under the lease.
        same_prompt = ask.prompt_tokens == request.prompt_tokens and not ask.local_reason
        if same_prompt and (pair := self._tracker.rehome(transfer)):
            request.asked = self._context.now
            self._admit(request, pair.decode, transfer.prompt_tokens)
            return True
        self._tracker.end(transfer, types.TRANSFER_STATE_FAILED, transfer.attempt.failure)
        return False

    def _enqueue(self, request: Request) -> None:
        policy = self._context.policy
        late = f"no instance had room for the request within {policy.queue_timeout:g} s"
        self.backlog.add(request)
        self._context.deadlines.set(
            request,
            self._context.now + policy.queue_timeout,
            lambda: self._refuse(request, cluster.REFUSAL_REASON_OVERLOADED, late),
        )
        self.admit_waiting()
        if self.backlog.size > policy.max_queued:
            full = f"every instance is full, and so is the queue of {policy.max_queued}"
            self._refuse(self.backlog.least_deserving(), cluster.REFUSAL_REASON_OVERLOADED, full)

    def _admit(self, request: Request, bid: Candidate, prompt_tokens: int) -> None:
        self._dequeue(request)
        alone = not request.transfer_id
        claim = self._pairer.assign(request, DECODE, bid, prompt_tokens, computes=alone)
        request.claim = claim
        if alone:
            # Nobody reports on a prompt that runs on one engine, so the forecast has to do.
            computed = self._context.now + bid.wait + bid.compute
            self._context.deadlines.set(request, computed, lambda: self._ledger.owe(claim, 0))
        self._note(request, self._send_pairing(request, bid.instance.id))

    def _send_pairing(self, request: Request, decode: str) -> cluster.Pairing:
        pairing = self._context.message(request.gateway).pairing
        pairing.request_id, pairing.decode = request.id, decode
        if transfer := self._tracker.live.get(request.transfer_id):
            fill_prefill_leg(pairing.prefill, transfer)
        else:
            pairing.local_reason = request.local_reason
        return pairing

    def _refuse_unserved(self, request: Request) -> None:
        model, serving = request.model[:MAX_NAME], self._registry.serving(request.model)
        # Until some engine has come up, nobody can say that a model does not exist.
        if model and self._registry.knows_models and not serving:
            detail = f"The model `{model}` does not exist."
            self._refuse(request, cluster.REFUSAL_REASON_UNKNOWN_MODEL, detail)
            return
        detail = f"no instance is ready to serve {f'`{model}`' if model else 'the request'}"
        for instance in itertools.islice(serving, _ASKED_WHY):
            status = instance.status
            if status.HasField("expert_need") and instance.state == types.INSTANCE_STATE_STARTING:
                detail += f" ({instance.id}: {status.detail[:MAX_DETAIL]})"
                break
        self._refuse(request, cluster.REFUSAL_REASON_UNAVAILABLE, detail)

    def _refuse(
        self, request: Request, reason: cluster.RefusalReason.ValueType, detail: str
    ) -> None:
        refusal = cluster.Refusal(request_id=request.id, reason=reason, detail=detail)
        if reason != cluster.REFUSAL_REASON_UNKNOWN_MODEL:
            # How long the line's head has waited is the best guess at how long it takes to move.
            heads = [head for head in self.backlog.heads() if head.model == request.model]
            waits = [self._context.now - head.asked for head in heads]
            wait = min(max([_RETRY_AFTER_LEAST, *waits]), _RETRY_AFTER_MOST)
            refusal.retry_after.CopyFrom(duration(wait))
        self._forget(request)
        self._context.send(request.gateway, cluster.JoinResponse(refusal=refusal))
        self._note(request, refusal)

    def _note(self, request: Request, answer: cluster.Pairing | cluster.Refusal) -> None:
        waited = self._context.now - request.asked
        model = request.model[:MAX_NAME]
        self._context.emit(RequestAnswered(answer, model, request.traceparent, waited))

    def _dequeue(self, request: Request) -> None:
        if self.backlog.size:
            self.backlog.discard(request)
        self._context.deadlines.clear(request)

    def _forget(self, request: Request) -> None:
        self._dequeue(request)
        self._requests[request.gateway].pop(request.id, None)
        if request.claim:
            self._ledger.drop(request.claim)

    def _bounded(self, reason: str) -> str:
        if reason and _REASON.fullmatch(reason) and len(self._local_reasons) < MAX_LOCAL_REASONS:
            self._local_reasons.add(reason)
        return reason if not reason or reason in self._local_reasons else "other"
