"""One request's dealings with the control plane, and the prefill leg that they start and stop.

Messages take effect as they arrive, not when the request's task next runs, so a PrefillLeg or a
TransferEnded right behind its Pairing is never applied before it.
"""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Self

from kvrelay.v1.cluster_pb2 import (
    JoinRequest,
    JoinResponse,
    OpenTransfer,
    Pairing,
    PairRequest,
    PrefillFinished,
    PrefillLeg,
    Refusal,
    RefusalReason,
    RequestFinished,
    RunningRequest,
    TransferEnded,
)
from kvrelay.v1.types_pb2 import FailureReason
from kvrelay_core.engine_config import Ticket
from kvrelay_core.names import word
from kvrelay_core.timing import duration, seconds
from kvrelay_sidecar.api import eligibility
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.calls import InstanceLost
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.output import prefill_body
from kvrelay_sidecar.api.prefixes import prefix_keys
from kvrelay_sidecar.api.routes import RESPONSES
from kvrelay_sidecar.cluster.directory import max_model_len
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.job import Assignment, Job

log = logging.getLogger(__name__)

NO_CONTROL_PLANE = "no_control_plane"

_PREFILL_GRACE_SECONDS = 0.02

_Answer = Pairing | Refusal | Assignment | None
"""An Assignment is the gateway's own, in place of a refusal. None: there is no control plane."""


class Placement:
    def __init__(
        self, cluster: GatewayContext, job: Job, body: Body, fail: Callable[[ApiError], None]
    ) -> None:
        self.answered = False
        self._cluster = cluster
        self._job = job
        self._body = body
        self._fail = fail
        directory = cluster.directory
        demand = eligibility.demand(job.route, body, directory.longest_context(job.model))
        self._prefix = prefix_keys(job.route, body, directory.resolve(job.model), demand)
        local_reason = demand.local_reason
        if not local_reason and job.route is RESPONSES and directory.is_data_parallel(job.model):
            # On this route vLLM 0.32 picks a rank by itself, whatever the header says.
            local_reason = "data_parallel_response"
        self._request = PairRequest(
            request_id=secrets.token_hex(16),
            client_request_id=job.client_request_id,
            model=job.model,
            prompt_tokens=demand.prompt_tokens,
            priority=job.priority,
            local_reason=local_reason,
            traceparent=job.trace.traceparent,
            trial_id=job.trial_id,
        )
        if self._prefix:
            self._request.prefix.keys.extend(self._prefix.keys)
            self._request.prefix.end_tokens.extend(self._prefix.end_tokens)
        self._answer: asyncio.Future[_Answer] | None = None
        self._decode = ""
        self._live: PrefillLeg | None = None
        self._prefill: asyncio.Task[None] | None = None
        self._prefill_finished: PrefillFinished | None = None
        self._adoptable_since: float | None = None
        """When the live transfer was paired, as long as a new leader could carry it on."""

    def __enter__(self) -> Self:
        self._cluster.requests[self._request.request_id] = self
        return self

    def __exit__(self, *_: object) -> None:
        del self._cluster.requests[self._request.request_id]
        self._await_nothing()
        if self.answered and self._prefill and not self._prefill.done():
            # A short answer can overtake the prefill leg's, and an abort costs a connection.
            self._prefill.get_loop().call_later(_PREFILL_GRACE_SECONDS, self._stop_prefill)
        else:
            self._stop_prefill()
        finished = RequestFinished(request_id=self._request.request_id, answered=self.answered)
        self._cluster.control.send(JoinRequest(request_finished=finished))

    async def assign(self, avoid: Sequence[str]) -> Assignment:
        """Find the instance that answers. If there is a prefill leg, it has started."""
        self._decode = ""
        match await self._ask(avoid):
            case Pairing() as pairing:
                assignment = Assignment(
                    pairing.decode, pairing.prefill.transfer_id, pairing.local_reason
                )
            case Refusal() as refusal:
                assignment = self._despite(refusal, avoid)
            case Assignment() as assignment:
                pass
            case None:
                self._stop_prefill()
                assignment = self._alone(avoid)
        self._decode = assignment.decode
        if not assignment.transfer_id:
            self._await_nothing()
        return assignment

    def as_leg(self, body: Body, ticket: Ticket | None) -> Body:
        """`body` with what its engine's connector needs to know."""
        # Any transfer parameters in it are ours: a resumed chat's token ids.
        params = body.get("kv_transfer_params") or {}
        for part in (ticket, self._prefix):
            params |= part.to_params() if part else {}
        return body.edited(kv_transfer_params=params) if params else body

    def receive(self, message: JoinResponse) -> None:
        match message.WhichOneof("kind"):
            case "pairing" if self._answer and not self._answer.done():
                pairing = message.pairing
                self._decode = pairing.decode
                self._run_prefill(pairing.prefill if pairing.HasField("prefill") else None)
                self._answer.set_result(pairing)
            case "refusal" if self._answer and not self._answer.done():
                self._run_prefill(None)
                self._answer.set_result(self._overrule(message.refusal) or message.refusal)
            case "prefill_leg" if self._is_live(message.prefill_leg.transfer_id):
                self._run_prefill(message.prefill_leg)
            case "transfer_ended" if self._is_live(message.transfer_ended.transfer_id):
                self._transfer_ended(message.transfer_ended)

    def control_lost(self) -> None:
        self._await_nothing()
        if not (self._cluster.control.expects_successor and self._adoptable_since):
            self._stop_prefill()
        if self._answer and not self._answer.done():
            self._answer.set_result(None)

    def running(self) -> RunningRequest | None:
        if not self._decode:
            return None
        live = self._live or PrefillLeg()
        return RunningRequest(
            request_id=self._request.request_id,
            model=self._cluster.directory.resolve(self._request.model),
            decode=self._decode,
            prompt_tokens=self._request.prompt_tokens,
            transfer_id=live.transfer_id,
            prefill=live.prefill,
            open=self._open_transfer(),
        )

    def _open_transfer(self) -> OpenTransfer | None:
        if not (self._live and self._adoptable_since):
            return None
        return OpenTransfer(
            lease_id=self._live.lease_id,
            read_token=self._live.read_token,
            age=duration(time.monotonic() - self._adoptable_since),
            prefill_finished=self._prefill_finished,
            client_request_id=self._request.client_request_id,
            traceparent=self._request.traceparent,
        )

    async def _ask(self, avoid: Sequence[str]) -> _Answer:
        control = self._cluster.control
        if not control.joined:
            return None
        loop = asyncio.get_running_loop()
        self._answer = loop.create_future()
        self._request.avoid[:] = avoid
        control.awaiting.add(self._request.request_id)
        control.send(JoinRequest(pair=self._request))
        patience = seconds(control.settings.queue_timeout) + control.timings.silence_timeout
        timer = loop.call_later(patience, self._lose_patience)
        try:
            return await self._answer
        finally:
            timer.cancel()

    def _await_nothing(self) -> None:
        self._cluster.control.awaiting.discard(self._request.request_id)

    def _lose_patience(self) -> None:
        self._fail(ApiError(503, "The control plane did not place the request in time."))

    def _alone(self, avoid: Sequence[str]) -> Assignment:
        directory = self._cluster.directory
        peer = directory.choose(self._request.model, avoid)
        if peer:
            return Assignment(peer.id, local_reason=NO_CONTROL_PLANE)
        if not directory.knows(self._request.model) and (peer := directory.any_engine(avoid)):
            return Assignment(peer.id, local_reason="unknown_model")
        raise ApiError(503, "No instance can take the request.", retry_after=1)

    def _overrule(self, refusal: Refusal) -> Assignment | None:
        """A control plane that has just taken over refuses for want of instances that we know."""
        directory = self._cluster.directory
        full = refusal.reason == RefusalReason.REFUSAL_REASON_OVERLOADED
        if full and not directory.awaits_latecomers:
            return None
        peer = directory.latecomer(self._request.model, self._request.avoid)
        return Assignment(peer.id, local_reason=NO_CONTROL_PLANE) if peer else None

    def _despite(self, refusal: Refusal, avoid: Sequence[str]) -> Assignment:
        directory = self._cluster.directory
        retry_after = max(math.ceil(seconds(refusal.retry_after)), 1)
        if refusal.reason == RefusalReason.REFUSAL_REASON_OVERLOADED:
            raise ApiError(429, refusal.detail, retry_after=retry_after)
        peer = directory.choose(self._request.model, avoid)
        # A sidecar that is shutting down owes its own clients an answer, even as the last one.
        if peer and directory.is_own(peer.id) and self._cluster.instance.draining:
            return Assignment(peer.id, local_reason="shutting_down")
        unknown = refusal.reason == RefusalReason.REFUSAL_REASON_UNKNOWN_MODEL
        if unknown and not avoid and (peer := directory.any_engine()):
            # Only an engine has vLLM's words for this, or an adapter loaded a moment ago.
            return Assignment(peer.id, local_reason="unknown_model")
        raise ApiError(503, refusal.detail, retry_after=retry_after)

    def _is_live(self, transfer_id: str) -> bool:
        return self._live is not None and self._live.transfer_id == transfer_id

    def _transfer_ended(self, ended: TransferEnded) -> None:
        self._live = None
        self._await_nothing()
        if ended.stop_prefill:
            self._stop_prefill()
        if ended.fail_request:
            reason = ended.failure.reason
            cancelled = reason == FailureReason.FAILURE_REASON_OPERATOR
            cause = word(FailureReason.DESCRIPTOR, reason)
            message = f"KV transfer {ended.transfer_id} did not complete: {cause}."
            self._fail(ApiError(503 if cancelled else 502, message))

    def _run_prefill(self, leg: PrefillLeg | None) -> None:
        previous, self._live = self._live, leg
        if leg and previous and leg.lease_id == previous.lease_id:
            self._adoptable_since = None
            return
        self._stop_prefill()
        if leg:
            self._prefill = asyncio.create_task(self._prefill_leg(leg))
            # Only the leader that ordered a retry knows the attempt's number.
            if not (previous and previous.transfer_id == leg.transfer_id):
                self._adoptable_since = time.monotonic()

    def _stop_prefill(self) -> None:
        self._adoptable_since = self._prefill_finished = None
        if self._prefill:
            self._prefill.cancel()
            self._prefill = None

    async def _prefill_leg(self, leg: PrefillLeg) -> None:
        body = prefill_body(self._job.route, self._body, self._max_model_len())
        ticket = Ticket("prefill", leg.transfer_id, leg.lease_id, leg.read_token)
        call = self._job.call("prefill", self.as_leg(body, ticket), leg.transfer_id)
        finished = PrefillFinished(transfer_id=leg.transfer_id, lease_id=leg.lease_id)
        try:
            with await self._cluster.engines.send(leg.prefill, call) as reply:
                finished.status = (await reply.whole()).status
        except InstanceLost as lost:
            finished.detail = str(lost)
            ids = {"trace_id": self._job.trace.trace_id, "transfer_id": leg.transfer_id}
            log.warning("lost prefill instance %s: %s", leg.prefill, lost, extra=ids)
        self._prefill_finished = finished
        self._cluster.control.send(JoinRequest(prefill_finished=finished))

    def _max_model_len(self) -> int | None:
        peer = self._cluster.directory.get(self._decode)
        truncates = "truncate_prompt_tokens" in self._body.fields
        return max_model_len(peer) if peer and truncates else None
