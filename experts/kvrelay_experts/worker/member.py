"""A worker's side of its stream to the control plane. It serves on without one."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import NoReturn, Protocol

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Heartbeat, InstanceStatus, JoinRequest, JoinResponse, Register
from kvrelay.v1.experts_pb2 import ExpertShard, FfnAssignment
from kvrelay_core.timing import Timings
from kvrelay_experts.worker.kernel import Kernel

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class Link(Protocol):
    """The stream itself, which is the same as a sidecar's."""

    joined: bool
    timings: Timings

    def send(self, message: JoinRequest) -> None: ...
    async def run(self, member: "Member") -> NoReturn: ...


class Member:
    def __init__(
        self,
        identity: Register,
        link: Link,
        kernel: Kernel,
        shard_at: Callable[[int], ExpertShard],
        connections: Callable[[], int],
    ) -> None:
        """`identity.status` holds all of the status that never changes."""
        self._identity = identity
        self._link = link
        self._kernel = kernel
        self._shard_at = shard_at
        self._connections = connections
        self._shard: ExpertShard | None = None
        self._refusal = ""
        self._draining = False

    @property
    def status(self) -> InstanceStatus:
        status = InstanceStatus(state=types.INSTANCE_STATE_STARTING)
        status.MergeFrom(self._identity.status)
        if self._shard:
            status.ffn.shard.CopyFrom(self._shard)
            status.ffn.loaded = self._kernel.holding is not None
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
            self._follow(message.ffn_assignment)

    def control_lost(self) -> None:
        """Engines keep their maps, so calls keep coming."""

    def publish(self) -> None:
        status = self.status
        log.info("%s", status.detail or f"ready, with shard {status.ffn.shard.index}")
        self._link.send(JoinRequest(status=status))

    async def drain(self, timeout: float) -> None:
        """Return once the engines have hung up, as they do when their maps leave this one out."""
        self._draining = True
        self.publish()
        deadline = time.monotonic() + timeout
        while self._connections() and not self._is_forgotten():
            if time.monotonic() > deadline:
                log.warning("stopping after --drain-timeout, while engines still call")
                return
            await asyncio.sleep(_POLL_SECONDS)
        log.info("drained")

    def _is_forgotten(self) -> bool:
        """With no control plane no map will change, and a lull is the only sign of an end."""
        lull = time.monotonic() - self._kernel.last_call
        return not self._link.joined and lull > self._link.timings.silence_timeout

    def _follow(self, assignment: FfnAssignment) -> None:
        self._refusal = assignment.refusal
        held = self._shard.index if self._shard else None
        if assignment.HasField("shard") and assignment.shard != held:
            self._shard = self._shard_at(assignment.shard)
            self._kernel.assign(self._shard)
        self.publish()
