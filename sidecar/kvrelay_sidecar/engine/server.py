"""The vLLM server behind a sidecar.

Each of its data-parallel ranks has its own scheduler, block pool and connector, and so is an
instance of its own to the cluster. Most servers have one.
"""

from collections.abc import AsyncIterator, Callable

import grpc

from kvrelay.v1.cluster_pb2 import InstanceStatus
from kvrelay.v1.connector_pb2 import AttachRequest, AttachResponse
from kvrelay.v1.connector_pb2_grpc import ConnectorServiceServicer
from kvrelay.v1.types_pb2 import INSTANCE_STATE_STARTING
from kvrelay_core.credentials import Token
from kvrelay_sidecar.engine.auth import require
from kvrelay_sidecar.engine.experts import ExpertRelay
from kvrelay_sidecar.engine.relay import ConnectorRelay
from kvrelay_sidecar.engine.status import Instance

MAX_DP_RANKS = 256


class Server(ConnectorServiceServicer):
    """Holds an instance and a relay for each rank, and hands each connector to its relay."""

    def __init__(
        self, token: Token, declared_ranks: int | None = None, experts: ExpertRelay | None = None
    ) -> None:
        self.experts = experts
        self.relays: list[ConnectorRelay] = []
        self.instances: dict[int, Instance] = {}
        """Like `relays`, this has an entry for each data-parallel rank from 0 up."""
        self.on_new_rank: Callable[[int], None] = lambda _: None
        self.amendments: list[Callable[[InstanceStatus], None]] = []
        """Each adds to every instance's status what it knows of the server as a whole."""
        self._token = token
        self._declared_ranks = declared_ranks
        self._pid = 0
        self.expect(1)
        if experts:
            experts.on_change = self._review

    @property
    def has_been_ready(self) -> bool:
        return any(instance.has_been_ready for instance in self.instances.values())

    def expect(self, dp_size: int) -> None:
        """Add ranks up to `dp_size`, which the engine's command or an attaching connector shows."""
        for dp_rank in range(len(self.relays), dp_size):
            instance = Instance(self._amend)
            if self.relays:
                instance.draining = self.instances[0].draining
            if self._pid:
                instance.engine_started(self._pid)
            self.instances[dp_rank] = instance
            self.relays.append(ConnectorRelay(instance, self._review))
            self.on_new_rank(dp_rank)

    def waiting(self, why: str) -> None:
        for instance in self.instances.values():
            instance.not_serving(why)

    def started(self, pid: int) -> None:
        self._pid = pid
        for instance in self.instances.values():
            instance.engine_started(pid)

    def exited(self, ending: str) -> None:
        self._pid = 0
        for instance in self.instances.values():
            instance.engine_exited(ending)

    async def wait_until_stuck(self, patience: float) -> str:
        """Wait until a rank has not worked for `patience` times the policy's `restart_timeout`."""
        first = self.instances[0]
        while True:
            await first.sleep(first.timings.heartbeat_interval)
            limit = patience * first.timings.restart_timeout
            for instance in self.instances.values():
                if instance.seconds_stuck() >= limit:
                    return f"was stuck for {limit:g} s ({instance.status.detail})"

    async def Attach(  # type: ignore[override]
        self,
        request_iterator: AsyncIterator[AttachRequest],
        context: grpc.aio.ServicerContext[AttachRequest, AttachResponse],
    ) -> None:
        await require(self._token, context)
        requests = aiter(request_iterator)
        first = await anext(requests, None)
        if first is None or not first.HasField("engine"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Engine must come first")
        dp_rank = max((rank.dp for rank in first.engine.ranks), default=0)
        if dp_rank >= MAX_DP_RANKS:
            detail = f"a sidecar serves at most {MAX_DP_RANKS} data-parallel ranks"
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, detail)
        self.expect(dp_rank + 1)
        await self.relays[dp_rank].serve(first, requests, context)

    def _review(self) -> None:
        for instance in self.instances.values():
            instance.review()

    def _amend(self, status: InstanceStatus) -> None:
        engines = filter(None, (instance.engine for instance in self.instances.values()))
        found = sum(len(engine.ranks) for engine in engines)
        if status.HasField("engine") and self._declared_ranks not in (None, found):
            status.ClearField("engine")
            status.state = INSTANCE_STATE_STARTING
            status.detail = f"the engine has {found} ranks, and --ranks says {self._declared_ranks}"
        if status.HasField("engine") and len(self.instances) > 1:
            status.engine.dp_size = len(self.instances)
        if self.experts:
            self.experts.amend(status)
        for amend in self.amendments:
            amend(status)
