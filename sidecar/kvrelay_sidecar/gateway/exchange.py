"""Carries one prompt from its client to an engine and back, through any failovers."""

import logging
import time
from contextlib import aclosing, suppress

from msgspec.structs import replace

from kvrelay.v1.cluster_pb2 import Move
from kvrelay_core.telemetry import bind_log_ids
from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.answer_reader import AnswerReader
from kvrelay_sidecar.api.calls import Answer, InstanceLost
from kvrelay_sidecar.api.continuation import Continuation
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.routes import RESPONSES
from kvrelay_sidecar.api.transcript import Inexact
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.failover import Failover, Verdict
from kvrelay_sidecar.gateway.job import Job, Prompt, ResponseWriter
from kvrelay_sidecar.gateway.large_bodies import work_on
from kvrelay_sidecar.gateway.legs import Legs
from kvrelay_sidecar.gateway.moves import Moves
from kvrelay_sidecar.gateway.placement import Assignment, MoveRefused
from kvrelay_sidecar.gateway.prompts import Prompts
from kvrelay_sidecar.gateway.stored import new_response_id
from kvrelay_sidecar.gateway.stream import read_events
from kvrelay_sidecar.gateway.watchdog import InstanceWatchdog, Interrupter
from kvrelay_sidecar.http.client import Reply

log = logging.getLogger(__name__)


class _StreamBroke(Exception):
    """The instance was lost after the client had tokens from it."""


class _TryAnother(Exception):
    """The instance failed before its first token, and another may do better."""


class _Drains(Exception):
    """The instance is draining, and the stream has been broken off to go on elsewhere."""

    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt


class Exchange:
    """Serves one prompt. If its instance fails, it starts again or continues on another.

    A stream also continues on another instance if its own drains: see `moves.py`.
    """

    _continuation: Continuation
    _failover: Failover
    _prompts: Prompts
    _moves: Moves
    _reader: AnswerReader

    def __init__(self, context: GatewayContext, job: Job, writer: ResponseWriter) -> None:
        self._context = context
        self._job = job
        self._writer = writer
        self._response_id = ""

    async def run(self, prompt: Prompt | None = None) -> Answer | None:
        """Return the engine's whole answer, or None once its stream has gone to the writer.

        Only a handover gives the `prompt`, since its keys do not follow from its body.
        """
        context, job = self._context, self._job
        continuation = await work_on(job.body.size, lambda: Continuation(job.route, job.body))
        self._continuation, self._reader = continuation, AnswerReader(continuation.transcript)
        failover = self._failover = Failover(context, job.model, continuation, job.budget)
        failover.is_heavy = job.body.is_heavy
        self._prompts = Prompts(context, job, continuation, failover)
        self._moves = Moves(context.metrics, continuation, failover)
        prompt = prompt or await self._prompts.first()
        try:
            while True:
                try:
                    return await self._serve(prompt)
                except _StreamBroke:
                    if continuation.finished:
                        await self._writer.send(continuation.transcript.ending(), lambda: None)
                        return None
                prompt = await self._prompts.continued()
        except Inexact as inexact:
            self._follow(failover.cannot_continue(str(inexact)))
            raise

    async def _serve(self, prompt: Prompt) -> Answer | None:
        """Serve one prompt. A continued stream has a longer prompt, and so a new transfer."""
        failover = self._failover
        if not self._job.trial_id:  # A trial runs where its operator said, or not at all.
            failover.demand = prompt.demand
        async with (interrupter := Interrupter()):
            while True:
                with Legs(self._context, self._job, prompt, interrupter.interrupt) as legs:
                    # The control plane avoids whatever it was ever told to for one request id. So
                    # once an instance that was too short is the best one left, we need new legs.
                    avoided: set[str] = set()
                    while avoided.issubset(avoid := failover.to_avoid()):
                        avoided.update(avoid)
                        with suppress(_TryAnother):
                            return await self._try(legs, await legs.assign(avoid))

    async def _try(self, legs: Legs, assignment: Assignment) -> Answer | None:
        try:
            return await self._answer(legs, assignment)
        except InstanceLost as lost:
            log.warning("lost decode instance %s: %s", assignment.decode, lost)
            self._follow(self._failover.instance_lost(assignment.decode, lost))
            await legs.wait_out_doubt()
            raise (_StreamBroke if legs.answered else _TryAnother) from None
        except _Drains as drains:
            return await self._move(legs, assignment.decode, drains.prompt)

    async def _move(self, legs: Legs, decode: str, prompt: Prompt) -> Answer | None:
        self._moves.begin(legs)
        self._job.trace.span.add_event("kvrelay.move", {"instance": decode})
        try:
            return await self._serve(replace(prompt, move=Move(holder=decode, has_client=True)))
        except (ApiError, Inexact) as error:
            if self._moves.leaving is not legs:
                raise
            self._moves.fail(decode, error)
            untouched = isinstance(error, MoveRefused)
        legs.prompt = prompt if untouched else await self._prompts.continued()
        try:
            return await self._try(legs, Assignment(decode))
        except _TryAnother:  # These legs were placed for a shorter prompt, and may have finished.
            raise _StreamBroke from None

    async def _answer(self, legs: Legs, assignment: Assignment) -> Answer | None:
        decode, failover = assignment.decode, self._failover
        self._writer.assigned(assignment)
        bind_log_ids(transfer_id=assignment.transfer_id)
        if self._job.route is RESPONSES and not failover.streaming:
            self._response_id = new_response_id(decode)
        watchdog = InstanceWatchdog(self._context, decode, lambda: failover.can_leave(decode))
        async with watchdog:
            sent = legs.send_answering_leg(assignment, self._response_id, watchdog.gives_up)
            with await sent as reply:
                if reply.is_stream:
                    await self._pass_stream(legs, decode, reply, watchdog)
                    return None
                answer = await reply.whole()
        events.raise_if_engine_died(answer)
        if answer.status == 200 and events.says_aborted(self._job.route, answer.body):
            raise InstanceLost("its engine died")
        self._begin_answer(legs, decode, answer.status)
        if answer.status != 200:
            return answer
        if self._prompts.keyed:
            await work_on(len(answer.body), lambda: self._reader.take_whole(answer.body))
            self._key_answer(legs)
        return replace(answer, body=self._continuation.transcript.for_client(answer.body))

    async def _pass_stream(
        self, legs: Legs, decode: str, reply: Reply, watchdog: InstanceWatchdog
    ) -> None:
        continuation, writer = self._continuation, self._writer
        writer.accepted(reply.headers)
        if reply.parses_reasoning:
            continuation.note_reasoning_parser()
        stream, begun = read_events(self._job.route, reply, watchdog, hold_opening=True), False
        async with aclosing(stream):
            async for arrived in stream:
                if not begun:
                    self._begin_answer(legs, decode, events.refusal_status(arrived) or 200)
                    self._failover.streaming = begun = True
                if continuation.is_resumed:
                    async for event in continuation.rewrite(arrived):
                        await self._send(legs, event)
                    if continuation.is_over:
                        return
                else:
                    await self._send(legs, continuation.record(arrived))
                if watchdog.is_draining and self._moves.is_due(decode, arrived):
                    await self._break_off(decode)

    async def _break_off(self, decode: str) -> None:
        """Hang up on a draining instance, but only once it is clear how the stream can go on."""
        try:
            raise _Drains(await self._prompts.continued())
        except (ApiError, Inexact) as error:
            self._moves.fail(decode, error)

    async def _send(self, legs: Legs, arrived: bytes) -> None:
        if arrived:
            legs.latency.note_tokens(time.monotonic())
            if self._moves.leaving:
                self._moves.succeed()
        if self._prompts.keyed:
            self._reader.take_events(arrived)
            if events.ends_stream(arrived):
                # The next turn may follow at once, so the control plane must hear first.
                self._key_answer(legs)
                legs.finish()
        # vLLM does not wait for a reader. So behind a client that has stalled, we would not see
        # the engine finish, and must give up the request's room at once.
        await self._writer.send(arrived, legs.finish)

    def _key_answer(self, legs: Legs) -> None:
        if (keyed := self._prompts.keyed) and (said := self._reader.said()):
            legs.answer_keys = keyed.answer_keys(*said)

    def _begin_answer(self, legs: Legs, decode: str, status: int) -> None:
        """An engine has given its first token or an error. Raise unless the client is to get it."""
        failover = self._failover
        if status == 200:
            legs.answered = True
            legs.blamed, failover.blamed = failover.blamed, []
        elif not self._job.trial_id and failover.engine_refused(decode, status):
            log.warning("instance %s answered %d, so another is tried", decode, status)
            self._follow(Verdict("restarted"))
            raise _TryAnother
        elif failover.streaming:
            raise ApiError(502, f"Instance {decode} refused to continue ({status}).")

    def _follow(self, verdict: Verdict) -> None:
        """Record a failover, and raise the error if it ends the request."""
        if verdict.kind:
            self._context.metrics.failovers.labels(verdict.kind).inc()
        if verdict.error:
            raise verdict.error from None
        attributes = {"instance": self._failover.failed[-1], "kind": str(verdict.kind)}
        self._job.trace.span.add_event("kvrelay.failover", attributes)
