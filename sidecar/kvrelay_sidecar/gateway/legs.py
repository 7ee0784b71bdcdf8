"""Sends one request's legs to their engines, and its messages to the control plane."""

import asyncio
import logging
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Self

from msgspec.structs import replace

from kvrelay.v1 import cluster_pb2 as pb
from kvrelay_core.engine_config import REQUEST_ID, Ticket
from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.calls import InstanceLost, Unavailable
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.output import prefill_body
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.job import Job, Prompt
from kvrelay_sidecar.gateway.large_bodies import work_on
from kvrelay_sidecar.gateway.latency import Latency
from kvrelay_sidecar.gateway.placement import Assignment, Effect, Placement, StopLeg, ticket_of
from kvrelay_sidecar.gateway.stored import with_id
from kvrelay_sidecar.http.client import Reply
from kvrelay_sidecar.http.dead_peers import GivesUp

log = logging.getLogger(__name__)


class Legs:
    """Feeds events to one prompt's `Placement`, and carries out the effects that it returns.

    Inside the `with`, the request is known to the control plane and gets its messages.
    """

    def __init__(
        self, context: GatewayContext, job: Job, prompt: Prompt, fail: Callable[[ApiError], None]
    ) -> None:
        """`fail` must raise its error in the request's task, whatever that is waiting for."""
        self.answered = False
        """Whether the answering leg has produced a token, which means that its load is over."""
        self.blamed: Sequence[str] = ()
        """The instances that gave a server error before that."""
        self.answer_keys: Sequence[int] = ()
        self.latency = Latency(time.monotonic())
        self.prompt = prompt
        """What the next leg is made from. It grows if a stream fails to move, and stays."""
        self._context = context
        self._job = job
        self._size = prompt.body.size
        self._fail = fail
        self._id = secrets.token_hex(16)
        request = pb.PairRequest(
            request_id=self._id,
            client_request_id=job.client_request_id,
            model=job.model,
            prompt_tokens=prompt.demand.prompt_tokens,
            priority=job.priority,
            local_reason=prompt.demand.local_reason,
            traceparent=job.trace.traceparent,
            trial_id=job.trial_id,
            move=prompt.move,
            committed=job.committed or prompt.is_continued,
            continues=prompt.is_continued,
            has_media=prompt.demand.has_media,
            tenant=job.tenant.to_proto(),
        )
        if prompt.prefix:
            request.prefix.keys.extend(prompt.prefix.keys)
            request.prefix.end_tokens.extend(prompt.prefix.end_tokens)
        self._placement = Placement(context, request, job.budget)
        self._loop = asyncio.get_running_loop()
        self._assignment: asyncio.Future[Assignment]
        self._source_tasks: dict[str, asyncio.Task[None]] = {}

    def __enter__(self) -> Self:
        self._context.requests[self._id] = self
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    def finish(self) -> None:
        """Stop the source legs, and have the control plane free the request's room."""
        if self._context.requests.pop(self._id, None):
            ending = self._placement.finish(
                answered=self.answered,
                blamed=self.blamed,
                answer_keys=self.answer_keys,
                latency=self.latency,
            )
            self._perform(ending)

    async def assign(self, avoid: Sequence[str]) -> Assignment:
        """Find the instance that answers. Any source legs have been started on return."""
        self._assignment = self._loop.create_future()
        self._perform(self._placement.ask(avoid))
        timer = self._loop.call_later(self._placement.timeout, self._timed_out)
        try:
            return await self._assignment
        finally:
            timer.cancel()

    async def send_answering_leg(
        self, assignment: Assignment, response_id: str, gives_up: GivesUp
    ) -> Reply:
        transfer_id = assignment.transfer_id
        ticket = Ticket("decode", transfer_id) if transfer_id else None
        body = self._for_connector(self.prompt.body, ticket)
        if response_id:
            body = with_id(body, response_id)
        call = await work_on(self._size, lambda: self._job.call("decode", body, transfer_id))
        return await self._context.leg_client.send(assignment.decode, call, gives_up)

    def receive(self, message: pb.JoinResponse) -> None:
        self._perform(self._placement.receive(time.monotonic(), message))

    def engine_lost(self, instance_id: str, cause: str) -> None:
        if not self.answered:  # Otherwise an engine has computed this prompt, and lives.
            self._perform(self._placement.engine_lost(time.monotonic(), instance_id, cause))

    async def wait_out_doubt(self) -> None:
        """Call this after losing an engine. News of another loss meanwhile ends the request."""
        if not self.answered and (delay := self._placement.time_in_doubt(time.monotonic())):
            await asyncio.sleep(delay)

    def control_lost(self) -> None:
        self._perform(self._placement.control_lost())

    def running(self) -> pb.RunningRequest | None:
        return self._placement.running(time.monotonic())

    def _timed_out(self) -> None:
        self._perform(self._placement.timed_out())

    def _perform(self, effects: list[Effect]) -> None:
        control = self._context.control
        if self._placement.awaits_control:
            control.awaiting.add(self._id)
        else:
            control.awaiting.discard(self._id)
        for effect in effects:  # On these classes `type` is much faster than `isinstance`.
            if type(effect) is pb.JoinRequest:
                control.send(effect)
            elif type(effect) is pb.PrefillLeg:
                task = self._loop.create_task(self._run_source_leg(effect))
                self._source_tasks[effect.lease_id] = task
            elif type(effect) is StopLeg and effect.delay:
                self._loop.call_later(effect.delay, self._source_tasks.pop(effect.lease_id).cancel)
            elif type(effect) is StopLeg:
                self._source_tasks.pop(effect.lease_id).cancel()
            elif type(effect) is Assignment and not self._assignment.done():
                self._assignment.set_result(effect)
            elif isinstance(effect, ApiError):
                self._fail(effect)

    async def _run_source_leg(self, leg: pb.PrefillLeg) -> None:
        body = self._for_connector(prefill_body(self._job.route, self.prompt.body), ticket_of(leg))
        call = await work_on(self._size, lambda: self._job.call("prefill", body, leg.transfer_id))
        finished = pb.PrefillFinished(transfer_id=leg.transfer_id, lease_id=leg.lease_id)
        died = False
        try:
            with await self._context.leg_client.send(leg.prefill, call) as reply:
                answer = await reply.whole()
            events.raise_if_engine_died(answer)
            finished.status = answer.status
        except InstanceLost as lost:
            finished.detail, died = str(lost), not isinstance(lost, Unavailable)
            ids = {"trace_id": self._job.trace.trace_id, "transfer_id": leg.transfer_id}
            log.warning("lost prefill instance %s: %s", leg.prefill, lost, extra=ids)
        report = self._placement.source_finished(finished, lost=died and not self.answered)
        if died:
            await self.wait_out_doubt()
        self._perform(report)

    def _for_connector(self, body: Body, ticket: Ticket | None) -> Body:
        """Add the ticket, the prefix keys and the request's id, which the engine's connector reads.

        Any transfer parameters already in `body` are the gateway's, for continuing a stream.
        """
        params = body.get("kv_transfer_params") or {}
        prefix, held = self.prompt.prefix, self._placement.tokens_held
        name = self._id if self._placement.reports_progress else ""
        if prefix and (held or name):
            prefix = replace(prefix, tokens_held=held, request_id=name)
        for part in (ticket, prefix):
            params |= part.to_params() if part else {}
        if params or not self.prompt.demand.local_reason:  # Not every other route takes any.
            params[REQUEST_ID] = self._id
        return body.edited(kv_transfer_params=params) if params else body
