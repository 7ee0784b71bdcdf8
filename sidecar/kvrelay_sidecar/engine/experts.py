"""The sidecar's part in running an engine whose experts are on FFN workers.

The sidecar passes the control plane's map of workers to each of the engine's ranks, and keeps the
last map while there is no control plane.

It also ends the engine's requests during an outage, by reporting the engine as gone. The engine
cannot end them itself: a step with no worker to call can only wait, since any value that it made up
would reach clients and the KV cache.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass, field

import grpc

from kvrelay.v1.cluster_pb2 import InstanceStatus
from kvrelay.v1.experts_pb2 import ExpertMap, ExpertUsage, FollowRequest, FollowResponse
from kvrelay.v1.experts_pb2_grpc import ExpertServiceServicer
from kvrelay.v1.types_pb2 import INSTANCE_STATE_READY, INSTANCE_STATE_STARTING
from kvrelay_core.credentials import Token
from kvrelay_core.errors import SetupError
from kvrelay_core.experts_config import LOAD_FORMAT, VARIABLE, ExpertsConfig
from kvrelay_core.metrics import MetricSet
from kvrelay_sidecar.engine.auth import require
from kvrelay_sidecar.engine.command import Launch
from kvrelay_sidecar.engine.flags import ServerFlags

_RETRY_CAUSES = ("timeout", "link", "refused")
_Context = grpc.aio.ServicerContext[FollowRequest, FollowResponse]


def with_remote_experts(launch: Launch, config: ExpertsConfig) -> Launch:
    if ServerFlags.of(launch.argv).load_format:
        raise SetupError("--remote-experts sets the engine's --load-format itself: remove it")
    argv = [*launch.argv, "--load-format", LOAD_FORMAT]
    return Launch(argv, {**launch.env, VARIABLE: config.to_json()})


@dataclass(eq=False, slots=True)
class _Rank:
    """One rank's open stream."""

    last_report: FollowRequest
    map_changed: asyncio.Event = field(default_factory=asyncio.Event)


class ExpertRelay(ExpertServiceServicer):
    """Serves the ranks' `Follow` streams, and reflects their state in the instance's status."""

    def __init__(self, config: ExpertsConfig, token: Token, metrics: MetricSet) -> None:
        self.on_change: Callable[[], None] = lambda: None
        """Called whenever the result of `amend` may have changed."""
        self.metrics = _Metrics(metrics)
        self._config = config
        self._token = token
        self._ranks: list[_Rank] = []
        self._map: ExpertMap | None = None

    def listening_at(self, address: str) -> None:
        self._config = self._config.for_sidecar(address)

    def opt_in(self, launch: Launch) -> Launch:
        return with_remote_experts(launch, self._config)

    def receive(self, latest: ExpertMap) -> None:
        self._map = latest
        for rank in self._ranks:
            rank.map_changed.set()
        self.on_change()

    def amend(self, status: InstanceStatus) -> None:
        """Add the engine's expert layers to `status`, which is not ready until all are served."""
        gap = self._gap()
        if self._ranks:
            need = status.expert_need
            need.fingerprint.update(self._ranks[0].last_report.need.fingerprint)
            need.layers.extend(_layers(self._ranks))
            need.covered = not gap
        outage = next(
            (rank.last_report.outage for rank in self._ranks if rank.last_report.outage), ""
        )
        if outage and status.HasField("engine"):
            # Gateways take the engine to be gone, so they move or fail the requests on it.
            status.ClearField("engine")
            status.state = INSTANCE_STATE_STARTING
            status.detail = status.expert_need.outage = outage
        elif gap and status.state == INSTANCE_STATE_READY:
            status.state, status.detail = INSTANCE_STATE_STARTING, gap

    async def Follow(  # type: ignore[override]
        self, request_iterator: AsyncIterator[FollowRequest], context: _Context
    ) -> None:
        await require(self._token, context)
        rank = _Rank(FollowRequest())
        writer = asyncio.create_task(self._write(rank, context))
        try:
            async for request in request_iterator:
                self._handle_report(rank, request)
        finally:
            if rank in self._ranks:
                self._ranks.remove(rank)
                self.on_change()
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    def _handle_report(self, rank: _Rank, request: FollowRequest) -> None:
        self.metrics.count(request.usage)
        if request.outage and not rank.last_report.outage:
            self.metrics.outages.inc()
        rank.last_report = request
        if rank not in self._ranks:
            self._ranks.append(rank)
            rank.map_changed.set()
        self.on_change()

    async def _write(self, rank: _Rank, context: _Context) -> None:
        while await rank.map_changed.wait():
            rank.map_changed.clear()
            if self._map is not None:
                await context.write(FollowResponse(map=self._map))

    def _gap(self) -> str:
        """Why the engine cannot reach all of its experts, or "" if the map covers them."""
        if not self._ranks:
            return (
                f"the engine has not asked for remote experts. Start it with --load-format "
                f"{LOAD_FORMAT}, and with {VARIABLE}='{self._config.to_json()}' in its environment"
            )
        return self._map.gap if self._map else "waiting for a map of the FFN workers"


def _layers(ranks: Sequence[_Rank]) -> list[str]:
    """The expert layers of all ranks together, since each pipeline stage has different ones."""
    return list(dict.fromkeys(layer for rank in ranks for layer in rank.last_report.need.layers))


class _Metrics:
    def __init__(self, metrics: MetricSet) -> None:
        counter = metrics.counter
        self.calls = counter("expert_calls", "Calls that FFN workers answered.")
        self.tokens = counter("expert_tokens", "Tokens in those calls.")
        self.waited = counter("expert_wait_seconds", "Time that layers waited for FFN workers.")
        self.outages = counter("expert_outages", "Times that no worker answered by the deadline.")
        self.retries = counter("expert_retries", "Calls that failed and were made again.", "cause")
        for cause in _RETRY_CAUSES:
            self.retries.labels(cause)

    def count(self, usage: ExpertUsage) -> None:
        self.calls.inc(usage.calls)
        self.tokens.inc(usage.tokens)
        self.waited.inc(max(usage.wait_seconds, 0))
        for cause in _RETRY_CAUSES:
            self.retries.labels(cause).inc(usage.retries.get(cause, 0))
