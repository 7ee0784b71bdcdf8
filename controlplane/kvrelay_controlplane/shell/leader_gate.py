"""What a control plane has only while it leads, and the calls that depend on that."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote

import grpc
from grpc_health.v1 import health, health_pb2  # type: ignore[import-untyped]
from opentelemetry.trace import NoOpTracer, Tracer

from kvrelay.v1 import LEADER_TRAILER, admin_pb2, cluster_pb2
from kvrelay.v1.cluster_pb2 import AwaitTermRequest, AwaitTermResponse
from kvrelay_controlplane.base.policy import Policy, PolicyChanges, PolicyError
from kvrelay_controlplane.cluster import Cluster
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.shell.runtime import Runtime, now, wall_time
from kvrelay_controlplane.shell.services.admin import AdminService, Context
from kvrelay_controlplane.shell.services.join import ClusterService
from kvrelay_controlplane.shell.store.base import Saved, StoreSession
from kvrelay_controlplane.shell.telemetry.logs import Logs
from kvrelay_controlplane.shell.telemetry.metrics import Metrics
from kvrelay_controlplane.shell.telemetry.spans import Spans
from kvrelay_core.errors import SetupError

_NO_NEWS_SECONDS = 20.0
SERVICES = (
    admin_pb2.DESCRIPTOR.services_by_name["AdminService"].full_name,
    cluster_pb2.DESCRIPTOR.services_by_name["ClusterService"].full_name,
)


@dataclass(frozen=True, slots=True)
class LeaderServices:
    """One term's state. Nothing of it is carried into the next."""

    runtime: Runtime
    metrics: Metrics
    admin: AdminService
    members: ClusterService
    calls: set[asyncio.Timeout] = field(default_factory=set)


class LeaderGate:
    def __init__(self, standing: LeaderStatus, flags: PolicyChanges, tracer: Tracer) -> None:
        self.standing = standing
        self.office: LeaderServices | None = None
        self.health = health.aio.HealthServicer()
        self._flags = flags
        self._tracer = tracer
        self._taken = asyncio.Event()

    @property
    def refusal(self) -> str:
        leader, problem = self.standing.leader, self.standing.store_problem
        news = f"{leader} leads" if leader else problem or "a leader is being elected"
        return f"this control plane stands by: {news}"

    @asynccontextmanager
    async def lead(self, tenure: StoreSession, saved: Saved) -> AsyncIterator[None]:
        cluster = Cluster(
            self.policy_from(saved),
            lambda: secrets.token_hex(16),
            decisions=saved.decisions,
            wall_time=wall_time,
            term=tenure.term,
        )
        runtime, metrics = Runtime(cluster), Metrics(cluster.view, self.standing)
        # A flag holds again in each term, and terms change without an operator's doing.
        fixed = self._flags if tenure.term else {}
        admin = AdminService(runtime, tenure, metrics, self.standing, fixed)
        office = LeaderServices(runtime, metrics, admin, ClusterService(runtime, self.standing))
        with ExitStack() as stack:
            stack.enter_context(runtime.observed_by(metrics.observe))
            stack.enter_context(runtime.observed_by(Logs().observe))
            if not isinstance(self._tracer, NoOpTracer):
                spans = Spans(self._tracer, with_layers=lambda: cluster.policy.trace_layers)
                stack.enter_context(runtime.observed_by(spans.observe))
            if tenure.term:
                runtime.perform(cluster.take_over(now()))
            try:
                await self.announce(office)
                yield
            finally:
                runtime.stop()
                for call in office.calls:
                    call.reschedule(0)
                await self.announce(None)

    async def announce(self, office: LeaderServices | None) -> None:
        self.office = office
        self._taken.set()
        self._taken = asyncio.Event()
        status = health_pb2.HealthCheckResponse
        for service in SERVICES:
            await self.health.set(service, status.SERVING if office else status.NOT_SERVING)

    async def await_term(self, request: AwaitTermRequest, _: Context) -> AwaitTermResponse:
        self.standing.hear_of(request.after)
        try:
            async with asyncio.timeout(_NO_NEWS_SECONDS):
                while not (self.office and self.standing.term > request.after):
                    await self._taken.wait()
        except TimeoutError:
            return AwaitTermResponse()
        return AwaitTermResponse(term=self.standing.term)

    def leader_only(self, service: str, method: str) -> Callable[[Any, Context], Awaitable[Any]]:
        """A handler that passes a call to the office's `service`, and ends it with the term."""

        async def handle(request: object, context: Context) -> Any:
            if (office := self.office) is None:
                trailers = ((LEADER_TRAILER, quote(self.standing.leader, safe=":[]")),)
                await context.abort(grpc.StatusCode.UNAVAILABLE, self.refusal, trailers)
            try:
                async with asyncio.timeout(None) as call:
                    office.calls.add(call)
                    try:
                        return await getattr(getattr(office, service), method)(request, context)
                    finally:
                        office.calls.remove(call)
            except TimeoutError:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "it no longer leads")

        return handle

    def policy_from(self, saved: Saved) -> Policy:
        try:
            return Policy().changed(saved.policy | self._flags)
        except PolicyError as error:
            stored = ", ".join(sorted(saved.policy.keys() - self._flags.keys()))
            hint = f" (the store sets {stored}, and a flag overrides it)" if stored else ""
            raise SetupError(f"{error}{hint}") from error
