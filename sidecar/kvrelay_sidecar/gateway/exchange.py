"""Carries one prompt from its client to an engine and back, through any failovers."""

import logging
from collections.abc import Sequence
from contextlib import aclosing, suppress

import msgspec
from msgspec.structs import replace

from kvrelay.v1.cluster_pb2 import Move
from kvrelay_core.reasons import LocalReason
from kvrelay_core.telemetry import bind_log_ids
from kvrelay_sidecar.api import eligibility, events
from kvrelay_sidecar.api.answer_reader import AnswerReader
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.calls import Answer, Call, InstanceLost
from kvrelay_sidecar.api.continuation import Continuation
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.prefixes import answer_keys, prefix_keys
from kvrelay_sidecar.api.routes import DETOKENIZE, RESPONSES
from kvrelay_sidecar.api.transcript import Inexact
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.failover import Failover, Verdict
from kvrelay_sidecar.gateway.job import Job, Prompt, ResponseWriter
from kvrelay_sidecar.gateway.large_bodies import work_on
from kvrelay_sidecar.gateway.legs import Legs
from kvrelay_sidecar.gateway.placement import Assignment
from kvrelay_sidecar.gateway.stored import new_response_id
from kvrelay_sidecar.gateway.stream import read_events
from kvrelay_sidecar.gateway.unpaired import ask_any
from kvrelay_sidecar.gateway.watchdog import InstanceWatchdog, Interrupter
from kvrelay_sidecar.http.client import Reply

log = logging.getLogger(__name__)


class _StreamBroke(Exception):
    """The instance was lost after the client had tokens from it."""


class _TryAnother(Exception):
    """The instance failed before its first token, and another may do better."""


class _Drains(Exception):
    """The instance is draining, and the stream has been broken off to go on elsewhere."""


class _Detokenized(msgspec.Struct):
    prompt: str


class Exchange:
    """Serves one prompt. If its instance fails, it starts again or continues on another.

    A stream also continues on another instance if its own drains. That *move* is optional, so the
    stream goes back if it fails before the client has had anything from the new instance.
    """

    _continuation: Continuation
    _failover: Failover
    _first: Prompt
    """The client's own prompt. A continued stream keeps its keys, for the next turn to find."""

    def __init__(self, context: GatewayContext, job: Job, writer: ResponseWriter) -> None:
        self._context = context
        self._job = job
        self._writer = writer
        self._reader = AnswerReader()
        self._moving_from: Legs | None = None
        """During a move, the legs that keep the old instance from finishing its drain."""
        self._stays_on = ""
        """A draining instance from which the stream cannot move."""
        self._size = job.body.size
        self._response_id = ""

    async def run(self, prompt: Prompt | None = None) -> Answer | None:
        """Return the engine's whole answer, or None once its stream has gone to the writer.

        Only a handover gives the `prompt`, since its keys do not follow from its body.
        """
        job = self._job
        continuation = await work_on(self._size, lambda: Continuation(job.route, job.body))
        self._continuation = continuation
        self._failover = Failover(self._context, job.model, continuation, job.budget)
        self._failover.is_heavy = job.body.is_heavy
        prompt = self._first = prompt or await self._study(continuation.first_request(), first=True)
        try:
            while True:
                try:
                    return await self._serve(prompt)
                except _StreamBroke:
                    if continuation.finished:
                        await self._writer.send(continuation.transcript.ending(), lambda: None)
                        return None
                prompt = await self._continued()
        except Inexact as inexact:
            self._follow(self._failover.cannot_continue(str(inexact)))
            raise

    async def _continued(self) -> Prompt:
        return await self._study(await self._continuation.next_request(self._detokenize))

    async def _study(self, body: Body, *, first: bool = False) -> Prompt:
        route, model, directory = self._job.route, self._job.model, self._context.directory
        longest, name = directory.longest_context(model), directory.cache_name(model)
        recording = self._continuation.recording

        def study() -> Prompt:
            demand = eligibility.demand(route, body, longest, len(recording.steps))
            prefix = prefix_keys(route, body, name, demand) if first else self._first.prefix
            return Prompt(body, demand, prefix)

        prompt = await work_on(self._size, study)
        if recording.is_complete:
            reason = LocalReason.REPLAY_ONLY
        elif route is RESPONSES and directory.is_data_parallel(model):
            # On this route vLLM 0.32 picks a rank by itself, whatever the header says.
            reason = prompt.demand.local_reason or LocalReason.DATA_PARALLEL_RESPONSE
        else:
            return prompt
        return replace(prompt, demand=replace(prompt.demand, local_reason=reason))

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
            raise (_StreamBroke if legs.answered else _TryAnother) from None
        except _Drains:
            return await self._move(legs, assignment.decode)

    async def _move(self, legs: Legs, decode: str) -> Answer | None:
        self._moving_from = legs
        self._job.trace.span.add_event("kvrelay.move", {"instance": decode})
        try:
            prompt = await self._continued()
            return await self._serve(replace(prompt, move=Move(holder=decode, has_client=True)))
        except (ApiError, Inexact) as error:
            if self._moving_from is not legs:
                raise
            log.warning("a stream stays on draining instance %s: %s", decode, error)
        self._moving_from, self._stays_on = None, decode
        self._context.metrics.moves.labels("stream", "stayed").inc()
        legs.prompt = await self._continued()
        return await self._try(legs, Assignment(decode))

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
        aborted = answer.status == 200 and events.says_aborted(self._job.route, answer.body)
        if aborted or events.says_engine_died(answer.status, answer.body):
            raise InstanceLost("its engine died")
        self._begin_answer(legs, decode, answer.status)
        if answer.status != 200:
            return answer
        if self._first.prefix:
            await work_on(len(answer.body), lambda: self._reader.take_whole(answer.body))
            await self._key_answer(legs)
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
                if watchdog.is_draining and self._should_move(decode, arrived):
                    raise _Drains

    async def _send(self, legs: Legs, arrived: bytes) -> None:
        if self._moving_from and arrived:
            self._moving_from.finish()
            self._moving_from = None
            self._context.metrics.moves.labels("stream", "moved").inc()
        if self._first.prefix:
            self._reader.take_events(arrived)
            if events.ends_stream(arrived):
                # The next turn may follow at once, so the control plane must hear first.
                await self._key_answer(legs)
                legs.finish()
        # vLLM does not wait for a reader. So behind a client that has stalled, we would not see
        # the engine finish, and must give up the request's room at once.
        await self._writer.send(arrived, legs.finish)

    def _should_move(self, decode: str, arrived: bytes) -> bool:
        is_last = events.ends_stream(arrived) or events.has_error(arrived)
        if is_last or self._moving_from or decode == self._stays_on:
            return False
        if not self._failover.can_move(decode):
            self._stays_on = decode
            return False
        return self._continuation.is_at_clean_break

    async def _key_answer(self, legs: Legs) -> None:
        job, prefix, transcript = self._job, self._first.prefix, self._continuation.transcript
        if prefix and (text := self._reader.text()) is not None:
            name = self._context.directory.cache_name(job.model)

            def work_out() -> list[int]:
                ids = self._reader.token_ids or transcript.output_ids()
                return answer_keys(job.route, job.body, name, prefix, text, ids)

            legs.answer_keys = await work_on(self._size, work_out)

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

    async def _detokenize(self, tokens: Sequence[int]) -> str:
        model = self._job.model
        request = msgspec.json.encode({"model": model or None, "tokens": list(tokens)})
        call = Call("POST", DETOKENIZE.path, self._job.headers, request)
        answer = await ask_any(self._context, call, model, self._failover.failed)
        if answer.status != 200:
            raise Inexact(f"a {answer.status} from /detokenize")
        return msgspec.json.decode(answer.body, type=_Detokenized).prompt
