"""Carries one prompt from its client to an engine and back, through any failovers."""

import logging
from collections.abc import Sequence
from contextlib import aclosing

import msgspec

from kvrelay_core.telemetry import bind_log_ids
from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.calls import Answer, Call, InstanceLost
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.resumption import Resumption
from kvrelay_sidecar.api.routes import CHAT, DETOKENIZE
from kvrelay_sidecar.api.transcript import Inexact, Transcript
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.failover import Failover, Verdict
from kvrelay_sidecar.gateway.job import Job, ResponseWriter
from kvrelay_sidecar.gateway.legs import Legs
from kvrelay_sidecar.gateway.placement import Assignment
from kvrelay_sidecar.gateway.stream import read_events
from kvrelay_sidecar.gateway.unpaired import ask_any
from kvrelay_sidecar.gateway.watchdog import InstanceWatchdog, Interrupter
from kvrelay_sidecar.http.client import Reply

log = logging.getLogger(__name__)


class _StreamBroke(Exception):
    """The instance was lost after the client had tokens from it."""


class _Detokenized(msgspec.Struct):
    prompt: str


class Exchange:
    """Serves one prompt. If its instance is lost, it starts again or continues on another."""

    def __init__(self, context: GatewayContext, job: Job, writer: ResponseWriter) -> None:
        self._context = context
        self._job = job
        self._writer = writer
        self._interrupter = Interrupter()
        self._transcript = Transcript(job.route, job.body)
        self._failover = Failover(context, job.model, self._transcript)
        self._resumption: Resumption | None = None

    async def run(self) -> Answer | None:
        """Return the engine's whole answer, or None once its stream has gone to the writer."""
        transcript = self._transcript
        body = transcript.request()
        try:
            async with self._interrupter:
                while True:
                    try:
                        return await self._serve(body)
                    except _StreamBroke:
                        if transcript.finished:
                            await self._writer.send(transcript.ending())
                            return None
                    self._resumption = await Resumption.of(transcript, self._detokenize)
                    body = self._resumption.request()
        except Inexact as inexact:
            self._follow(self._failover.cannot_continue(str(inexact)))
            raise

    async def _serve(self, body: Body) -> Answer | None:
        """Serve one prompt. A resumed stream has a longer prompt, and so a new transfer."""
        with Legs(self._context, self._job, body, self._interrupter.interrupt) as legs:
            while True:
                assignment = await legs.assign(self._failover.to_avoid())
                try:
                    return await self._answer(legs, assignment)
                except InstanceLost as lost:
                    log.warning("lost decode instance %s: %s", assignment.decode, lost)
                    self._follow(self._failover.instance_lost(assignment.decode, str(lost)))
                    if legs.answered:
                        raise _StreamBroke from None

    async def _answer(self, legs: Legs, assignment: Assignment) -> Answer | None:
        decode = assignment.decode
        self._writer.assigned(assignment)
        bind_log_ids(transfer_id=assignment.transfer_id)
        watchdog = InstanceWatchdog(self._context, decode, lambda: self._failover.can_leave(decode))
        async with watchdog:
            with await legs.send_answering_leg(assignment, watchdog.gives_up) as reply:
                if reply.is_stream:
                    await self._pass_stream(legs, reply, watchdog)
                    return None
                answer = await reply.whole()
        aborted = answer.status == 200 and events.says_aborted(self._job.route, answer.body)
        if aborted or events.says_engine_died(answer.status, answer.body):
            raise InstanceLost("its engine died")
        if self._failover.streaming:
            raise ApiError(502, f"Instance {decode} refused to continue ({answer.status}).")
        legs.answered = answer.status == 200
        return answer

    async def _pass_stream(self, legs: Legs, reply: Reply, watchdog: InstanceWatchdog) -> None:
        self._writer.accepted(reply.headers)
        if reply.parses_reasoning and self._job.route is CHAT:
            self._transcript.obstacle = self._transcript.obstacle or "a reasoning parser"
        stream = read_events(self._job.route, reply, watchdog, hold_opening=True)
        async with aclosing(stream):
            async for arrived in stream:
                self._failover.streaming = legs.answered = True
                if self._resumption is None:
                    await self._writer.send(self._transcript.record(arrived))
                    continue
                for event in events.split_events(arrived):
                    await self._writer.send(await self._resumption.rewrite(event))
                    if self._resumption.over:
                        return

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
