"""One prompt's way from its client to an engine, through as many instances as it takes."""

import logging
from contextlib import aclosing

from kvrelay_core.engine_config import Ticket
from kvrelay_core.telemetry import bind_log_ids
from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.body import Body
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.directory import READY
from kvrelay_sidecar.gateway.cluster import Cluster
from kvrelay_sidecar.gateway.job import Assignment, Job, Outlet
from kvrelay_sidecar.gateway.placement import Placement, with_ticket
from kvrelay_sidecar.gateway.stream import read_events
from kvrelay_sidecar.gateway.vigil import Interrupter, Vigil
from kvrelay_sidecar.wire import Answer, InstanceLost

log = logging.getLogger(__name__)


class Exchange:
    def __init__(self, cluster: Cluster, job: Job, outlet: Outlet) -> None:
        self._cluster = cluster
        self._job = job
        self._outlet = outlet
        self._failed: list[str] = []
        self._streaming = False

    async def run(self) -> Answer | None:
        """The engine's whole answer, or None once its stream has gone to the outlet."""
        interrupter = Interrupter()
        body = self._job.body
        async with interrupter.scope():
            with Placement(self._cluster, self._job, body, interrupter.interrupt) as placement:
                while True:
                    assignment = await placement.assign(self._failed)
                    try:
                        answer = await self._decode_leg(assignment, body)
                    except InstanceLost as lost:
                        self._fail_over(assignment.decode, lost)
                    else:
                        placement.answered = answer is None or answer.status == 200
                        return answer

    async def _decode_leg(self, assignment: Assignment, body: Body) -> Answer | None:
        self._outlet.assigned(assignment)
        if assignment.transfer_id:
            bind_log_ids(transfer_id=assignment.transfer_id)
            body = with_ticket(body, Ticket("decode", assignment.transfer_id))
        call = self._job.call("decode", body, assignment.transfer_id)
        vigil = Vigil(self._cluster, assignment.decode, lambda: self._can_leave(assignment.decode))
        async with vigil.kept(), self._cluster.engines.open(assignment.decode, call) as reply:
            if not reply.is_stream:
                answer = await reply.whole()
                if events.says_engine_died(answer.status, answer.body):
                    raise InstanceLost("its engine died")
                return answer
            self._outlet.accepted(reply.headers)
            async with aclosing(read_events(reply, vigil, hold_opening=True)) as stream:
                async for arrived in stream:
                    self._streaming = True
                    await self._outlet.send(arrived)
        return None

    def _can_leave(self, instance_id: str) -> bool:
        other = self._cluster.directory.choose(self._job.model, [*self._failed, instance_id])
        return other is not None and other.state == READY and self._can_retry()

    def _can_retry(self) -> bool:
        attempts_left = len(self._failed) + 1 < self._cluster.control.settings.max_attempts
        return attempts_left and not self._streaming

    def _fail_over(self, instance_id: str, lost: InstanceLost) -> None:
        log.warning("lost decode instance %s: %s", instance_id, lost)
        self._cluster.directory.suspect(instance_id)
        if not self._can_retry():
            self._cluster.metrics.failovers.labels("failed").inc()
            raise ApiError(502, f"Instance {instance_id} failed to answer: {lost}.")
        self._cluster.metrics.failovers.labels("restarted").inc()
        self._failed.append(instance_id)
