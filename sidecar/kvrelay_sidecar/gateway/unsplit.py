"""Carries a request that is never split, such as one for embeddings, to an engine and back."""

import logging
from functools import partial

from kvrelay_core.reasons import LocalReason
from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.calls import Answer, InstanceLost
from kvrelay_sidecar.api.eligibility import Demand
from kvrelay_sidecar.api.prompt import BYTES_PER_TOKEN
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.failover import Failover
from kvrelay_sidecar.gateway.job import Job, Prompt
from kvrelay_sidecar.gateway.legs import Legs
from kvrelay_sidecar.gateway.placement import Assignment
from kvrelay_sidecar.gateway.responder import Responder
from kvrelay_sidecar.gateway.watchdog import InstanceWatchdog, Interrupter

log = logging.getLogger(__name__)


class _Unrecorded:
    """The `Progress` of an answer that the gateway does not read."""

    finished = False
    obstacle = "its route"

    def catch_up(self) -> None:
        pass


class UnsplitExchange:
    """If its instance fails before the client has had anything, it starts again on another."""

    def __init__(self, context: GatewayContext, job: Job, responder: Responder) -> None:
        self._context = context
        self._job = job
        self._responder = responder
        self._failover = Failover(context, job.model, _Unrecorded(), job.budget)
        self._failover.is_heavy = job.body.is_heavy

    async def run(self) -> Answer | None:
        """Return the engine's whole answer, or None once its stream has been sent."""
        context, job, failover = self._context, self._job, self._failover
        tokens = 1 + (len(job.form) or job.body.size) // BYTES_PER_TOKEN
        tokens = min(tokens, context.directory.longest_context(job.model) or tokens)
        prompt = Prompt(job.body, Demand(tokens, LocalReason.UNSPLIT_ROUTE), None)
        # A sidecar of protocol version 1 passes none of these routes to its engine.
        too_old = [peer.id for peer in context.directory.peers() if peer.protocol_version == 1]
        async with (interrupter := Interrupter()):
            with Legs(context, job, prompt, interrupter.interrupt) as legs:
                while True:
                    assignment = await legs.assign([*failover.to_avoid(), *too_old])
                    try:
                        answer = await self._send(legs, assignment)
                    except InstanceLost as lost:
                        self._lose(assignment.decode, lost)
                        continue
                    if answer is None or answer.status == 200:
                        legs.answered, legs.blamed = True, failover.blamed
                    elif failover.engine_refused(assignment.decode, answer.status):
                        context.metrics.failovers.labels("restarted").inc()
                        continue
                    return answer

    async def _send(self, legs: Legs, assignment: Assignment) -> Answer | None:
        instance_id, failover, responder = assignment.decode, self._failover, self._responder
        responder.assigned(assignment)
        can_leave = partial(failover.can_leave, instance_id)
        async with (watchdog := InstanceWatchdog(self._context, instance_id, can_leave)):
            with await legs.send_answering_leg(assignment, "", watchdog.gives_up) as reply:
                if reply.is_stream:
                    responder.accepted(reply.headers)
                    while arrived := await reply.read():
                        watchdog.progress()
                        failover.streaming = legs.answered = True
                        await responder.send(arrived, legs.finish)
                    return None
                answer = await reply.whole()
        events.raise_if_engine_died(answer)
        return answer

    def _lose(self, instance_id: str, lost: InstanceLost) -> None:
        log.warning("lost instance %s: %s", instance_id, lost)
        verdict = self._failover.instance_lost(instance_id, lost)
        if verdict.kind:
            self._context.metrics.failovers.labels(verdict.kind).inc()
        if verdict.error:
            raise verdict.error from None
