"""The services that a control plane has only while it leads, and the gate in front of them."""

import asyncio
import logging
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
from kvrelay_controlplane.shell.services import Context
from kvrelay_controlplane.shell.services.admin import AdminService
from kvrelay_controlplane.shell.services.changes import OperatorChanges
from kvrelay_controlplane.shell.services.join import ClusterService
from kvrelay_controlplane.shell.store.base import Saved, StoreSession, encode
from kvrelay_controlplane.shell.telemetry.logs import Logs
from kvrelay_controlplane.shell.telemetry.metrics import Metrics
from kvrelay_controlplane.shell.telemetry.spans import Spans
from kvrelay_core.errors import SetupError

log = logging.getLogger(__name__)

_LONG_POLL_SECONDS = 20.0
_UNKNOWN_POLICY = (
    "the stored policy has %s=%s, which this release does not know: kept, but not used"
)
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
    """One timeout for each call in progress. Making them expire ends the calls with the term."""


class LeaderGate:
    """Passes calls to the current term's services, and refuses them while on standby."""

    def __init__(self, leadership: LeaderStatus, flags: PolicyChanges, tracer: Tracer) -> None:
        self.leadership = leadership
        self.services: LeaderServices | None = None
        """None unless this control plane leads."""
        self.health = health.aio.HealthServicer()
        self._flags = flags
        self._tracer = tracer
        self._changed = asyncio.Event()
        self._logged_unknown: set[str] = set()

    @property
    def refusal(self) -> str:
        leader, problem = self.leadership.leader, self.leadership.store_problem
        detail = f"{leader} leads" if leader else problem or "a leader is being elected"
        return f"this control plane stands by: {detail}"

    @asynccontextmanager
    async def lead(self, session: StoreSession, saved: Saved) -> AsyncIterator[None]:
        """Serve one term, starting from an empty cluster and what operators have stored."""
        cluster = Cluster(
            self.policy_from(saved),
            lambda: secrets.token_hex(16),
            decisions=saved.decisions,
            adapters=saved.adapters,
            wall_time=wall_time,
            term=session.term,
        )
        runtime, metrics = Runtime(cluster), Metrics(cluster.view, self.leadership)
        # Flags apply afresh in each term, and on etcd a term can begin at any time.
        fixed = self._flags if session.term else {}
        changes = OperatorChanges(runtime, session, self.leadership, fixed)
        admin = AdminService(runtime, metrics, self.leadership, changes)
        services = LeaderServices(runtime, metrics, admin, ClusterService(runtime, self.leadership))
        with ExitStack() as stack:
            stack.enter_context(runtime.observed_by(metrics.observe))
            stack.enter_context(runtime.observed_by(Logs().observe))
            if not isinstance(self._tracer, NoOpTracer):
                spans = Spans(self._tracer, with_layers=lambda: cluster.policy.trace_layers)
                stack.enter_context(runtime.observed_by(spans.observe))
            if session.term:
                runtime.perform(cluster.take_over(now()))
            try:
                await self.set_services(services)
                yield
            finally:
                runtime.stop()
                for call in services.calls:
                    call.reschedule(0)
                await self.set_services(None)

    async def set_services(self, services: LeaderServices | None) -> None:
        self.services = services
        self._changed.set()
        self._changed = asyncio.Event()
        status = health_pb2.HealthCheckResponse
        for service in SERVICES:
            await self.health.set(service, status.SERVING if services else status.NOT_SERVING)

    async def await_term(self, request: AwaitTermRequest, _: Context) -> AwaitTermResponse:
        """A long poll, answered once this control plane leads in a term after `request.after`."""
        self.leadership.note_term(request.after)
        try:
            async with asyncio.timeout(_LONG_POLL_SECONDS):
                while not (self.services and self.leadership.term > request.after):
                    await self._changed.wait()
        except TimeoutError:
            return AwaitTermResponse()
        return AwaitTermResponse(term=self.leadership.term)

    def leader_only(self, service: str, method: str) -> Callable[[Any, Context], Awaitable[Any]]:
        """A handler that calls `method` on the named field of `LeaderServices`, within one term."""

        async def handle(request: object, context: Context) -> Any:
            if (services := self.services) is None:
                trailers = ((LEADER_TRAILER, quote(self.leadership.leader, safe=":[]")),)
                await context.abort(grpc.StatusCode.UNAVAILABLE, self.refusal, trailers)
            try:
                async with asyncio.timeout(None) as call:
                    services.calls.add(call)
                    try:
                        return await getattr(getattr(services, service), method)(request, context)
                    finally:
                        services.calls.remove(call)
            except TimeoutError:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "it no longer leads")

        return handle

    def policy_from(self, saved: Saved) -> Policy:
        """The defaults, overridden by the stored fields, overridden by this process's flags."""
        for name in sorted(saved.unknown_policy.keys() - self._logged_unknown):
            self._logged_unknown.add(name)
            log.warning(_UNKNOWN_POLICY, name, encode(saved.unknown_policy[name]))
        try:
            return Policy().changed(saved.policy | self._flags)
        except PolicyError as error:
            stored = ", ".join(sorted(saved.policy.keys() - self._flags.keys()))
            hint = f" (the store sets {stored}, and a flag overrides it)" if stored else ""
            raise SetupError(f"{error}{hint}") from error
