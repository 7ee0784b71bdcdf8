"""An FFN worker's registration with the control plane."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Heartbeat, InstanceStatus, JoinRequest, JoinResponse, Register
from kvrelay.v1.experts_pb2 import ExpertShard, FfnAssignment
from kvrelay_core.control_link import ControlLink
from kvrelay_experts.worker.executor import ShardExecutor

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


@dataclass(slots=True)
class WorkerMembership:
    """Reports the worker's status, and loads the shard that the control plane assigns.

    This is the handler of the worker's `ControlLink`. The worker goes on serving while it has no
    control plane.
    """

    _identity: Register
    """Its `status` holds the part of the status that never changes."""
    _link: ControlLink
    _executor: ShardExecutor
    _shard_at: Callable[[int], ExpertShard]
    _connections: Callable[[], int]
    _shard: ExpertShard | None = field(default=None, init=False)
    _refusal: str = field(default="", init=False)
    """Why the control plane assigns this worker no shard, if it has given a reason."""
    _draining: bool = field(default=False, init=False)

    @property
    def status(self) -> InstanceStatus:
        status = InstanceStatus(state=types.INSTANCE_STATE_STARTING)
        status.MergeFrom(self._identity.status)
        if self._shard:
            status.ffn.shard.CopyFrom(self._shard)
            status.ffn.loaded = self._executor.served is not None
        if self._draining:
            status.state = types.INSTANCE_STATE_DRAINING
            status.detail = "the worker is shutting down"
        elif self._refusal or not self._shard:
            status.detail = self._refusal or "waiting for a shard"
        elif not status.ffn.loaded:
            status.detail = f"loading shard {self._shard.index}"
        else:
            status.state = types.INSTANCE_STATE_READY
        return status

    def registration(self) -> Register:
        register = Register()
        register.CopyFrom(self._identity)
        register.status.CopyFrom(self.status)
        return register

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(active_legs=self._connections())

    def receive(self, message: JoinResponse) -> None:
        if message.HasField("ffn_assignment"):
            self._apply_assignment(message.ffn_assignment)

    def control_lost(self) -> None:
        """Nothing changes: engines keep their last maps, so calls keep coming."""

    def publish(self) -> None:
        status = self.status
        log.info("%s", status.detail or f"ready, with shard {status.ffn.shard.index}")
        self._link.send(JoinRequest(status=status))

    async def drain(self, timeout: float) -> None:
        """Report that the worker is draining, and wait until the engines have disconnected.

        They do so when they get a map that leaves this worker out.
        """
        self._draining = True
        self.publish()
        deadline = time.monotonic() + timeout
        while self._connections() and not self._is_idle_without_control():
            if time.monotonic() > deadline:
                log.warning("stopping after --drain-timeout, while engines still call")
                return
            await asyncio.sleep(_POLL_SECONDS)
        log.info("drained")

    def _is_idle_without_control(self) -> bool:
        """Without a control plane no map changes, so a drain ends when calls stop arriving."""
        idle = time.monotonic() - self._executor.last_call
        return not self._link.joined and idle > self._link.timings.silence_timeout

    def _apply_assignment(self, assignment: FfnAssignment) -> None:
        self._refusal = assignment.refusal
        held = self._shard.index if self._shard else None
        if assignment.HasField("shard") and assignment.shard != held:
            self._shard = self._shard_at(assignment.shard)
            self._executor.assign(self._shard)
        self.publish()
