"""One prompt's way from its client to an engine, through as many instances as it takes."""

import logging
from collections.abc import Sequence
from contextlib import aclosing

import msgspec

from kvrelay_core.engine_config import Ticket
from kvrelay_core.telemetry import bind_log_ids
from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.calls import Answer, Call, InstanceLost
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.resumption import Resumption
from kvrelay_sidecar.api.routes import CHAT, DETOKENIZE, RESPONSES
from kvrelay_sidecar.api.transcript import Inexact, Transcript
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.job import Assignment, Job, ResponseWriter
from kvrelay_sidecar.gateway.placement import Placement
from kvrelay_sidecar.gateway.stored import tag_response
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
    def __init__(self, cluster: GatewayContext, job: Job, outlet: ResponseWriter) -> None:
        self._cluster = cluster
        self._job = job
        self._outlet = outlet
        self._interrupter = Interrupter()
        self._failed: list[str] = []
        self._streaming = False
        self._transcript = Transcript(job.route, job.body)
        self._resumption: Resumption | None = None

    async def run(self) -> Answer | None:
        """The engine's whole answer, or None once its stream has gone to the outlet."""
        transcript = self._transcript
        body = transcript.request()
        try:
            with self._interrupter:
                while True:
                    try:
                        return await self._serve(body)
                    except _StreamBroke:
                        if transcript.finished:
                            await self._outlet.send(transcript.ending())
                            return None
                    self._resumption = await Resumption.of(transcript, self._detokenize)
                    body = self._resumption.request()
        except Inexact as inexact:
            self._cluster.metrics.failovers.labels("inexact").inc()
            raise ApiError(
                502,
                f"Instance {self._failed[-1]} failed in mid-stream, and the stream cannot be "
                f"continued exactly because of: {inexact}.",
            ) from None

    async def _serve(self, body: Body) -> Answer | None:
        """Serve one prompt. A resumed stream has another, and so another transfer."""
        with Placement(self._cluster, self._job, body, self._interrupter.interrupt) as placement:
            while True:
                avoid = self._cluster.directory.to_avoid(self._job.model, self._failed)
                assignment = await placement.assign(avoid)
                try:
                    return await self._decode_leg(placement, assignment, body)
                except InstanceLost as lost:
                    self._give_up(assignment.decode, lost)
                    if placement.answered:
                        raise _StreamBroke from None

    async def _decode_leg(
        self, placement: Placement, assignment: Assignment, body: Body
    ) -> Answer | None:
        decode = assignment.decode
        self._outlet.assigned(assignment)
        bind_log_ids(transfer_id=assignment.transfer_id)
        ticket = Ticket("decode", assignment.transfer_id) if assignment.transfer_id else None
        body = placement.as_leg(body, ticket)
        if self._job.route is RESPONSES:
            body = tag_response(body, decode)
        call = self._job.call("decode", body, assignment.transfer_id)
        vigil = InstanceWatchdog(self._cluster, decode, lambda: self._can_leave(decode))
        with vigil, await self._cluster.engines.send(decode, call, vigil.gives_up) as reply:
            if reply.is_stream:
                await self._pass_stream(placement, reply, vigil)
                return None
            answer = await reply.whole()
        aborted = answer.status == 200 and events.says_aborted(self._job.route, answer.body)
        if aborted or events.says_engine_died(answer.status, answer.body):
            raise InstanceLost("its engine died")
        if self._streaming:
            raise ApiError(502, f"Instance {decode} refused to continue ({answer.status}).")
        placement.answered = answer.status == 200
        return answer

    async def _pass_stream(
        self, placement: Placement, reply: Reply, vigil: InstanceWatchdog
    ) -> None:
        self._outlet.accepted(reply.headers)
        if reply.parses_reasoning and self._job.route is CHAT:
            self._transcript.obstacle = self._transcript.obstacle or "a reasoning parser"
        stream = read_events(self._job.route, reply, vigil, hold_opening=True)
        async with aclosing(stream):
            async for arrived in stream:
                # A token means that the load is over, whatever becomes of the rest.
                self._streaming = placement.answered = True
                if self._resumption is None:
                    await self._outlet.send(self._transcript.record(arrived))
                    continue
                for event in events.split_events(arrived):
                    await self._outlet.send(await self._resumption.rewrite(event))
                    if self._resumption.over:
                        return

    def _can_leave(self, instance_id: str) -> bool:
        self._transcript.catch_up()
        if self._streaming and self._transcript.obstacle:
            return False
        spare = self._cluster.directory.has_spare(self._job.model, [*self._failed, instance_id])
        attempts_left = len(self._failed) + 1 < self._cluster.control.settings.max_attempts
        return self._transcript.finished or (attempts_left and spare)

    def _give_up(self, instance_id: str, lost: InstanceLost) -> None:
        """Leave a lost instance, and raise if nothing can make up for it."""
        log.warning("lost decode instance %s: %s", instance_id, lost)
        peer = self._cluster.directory.get(instance_id)
        if peer and peer.expert_outage and not self._can_leave(instance_id):
            raise ApiError(503, f"Instance {instance_id}: {peer.expert_outage}.", retry_after=1)
        self._cluster.directory.suspect(instance_id)
        self._failed.append(instance_id)
        self._transcript.catch_up()
        failovers = self._cluster.metrics.failovers
        if self._streaming and self._transcript.obstacle:
            raise Inexact(self._transcript.obstacle)
        exhausted = len(self._failed) >= self._cluster.control.settings.max_attempts
        if exhausted and not self._transcript.finished:
            failovers.labels("exhausted").inc()
            raise ApiError(502, f"Instance {instance_id} failed to answer: {lost}.")
        kind = "continued" if self._streaming else "restarted"
        failovers.labels(kind).inc()
        self._job.trace.span.add_event("kvrelay.failover", {"instance": instance_id, "kind": kind})

    async def _detokenize(self, tokens: Sequence[int]) -> str:
        model = self._job.model
        request = msgspec.json.encode({"model": model or None, "tokens": list(tokens)})
        call = Call("POST", DETOKENIZE.path, self._job.headers, request)
        answer = await ask_any(self._cluster, call, model, self._failed)
        if answer.status != 200:
            raise Inexact(f"a {answer.status} from /detokenize")
        return msgspec.json.decode(answer.body, type=_Detokenized).prompt
