"""Puts a control plane together, and runs it."""

import asyncio
import logging
import signal
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, NoReturn

import grpc
import uvloop
from grpc_health.v1 import health, health_pb2_grpc  # type: ignore[import-untyped]
from grpc_reflection.v1alpha import reflection  # type: ignore[import-untyped]
from opentelemetry.trace import Tracer

from kvrelay.v1 import admin_pb2
from kvrelay.v1.admin_pb2_grpc import add_AdminServiceServicer_to_server
from kvrelay.v1.cluster_pb2_grpc import add_ClusterServiceServicer_to_server
from kvrelay_controlplane.base.policy import PolicyChanges
from kvrelay_controlplane.shell.election import Election, LeaderStatus
from kvrelay_controlplane.shell.leader_gate import SERVICES, LeaderGate
from kvrelay_controlplane.shell.services.auth import AuthInterceptor
from kvrelay_controlplane.shell.store.base import Store
from kvrelay_controlplane.shell.web import web_app
from kvrelay_core import process
from kvrelay_core.address import Address, advertised, check_exposure, listen
from kvrelay_core.credentials import ADMIN_TOKEN, CLUSTER_TOKEN, ClusterCredentials, Token
from kvrelay_core.errors import SetupError
from kvrelay_core.http_server import http_listener
from kvrelay_core.races import first_of
from kvrelay_core.rpc import SERVER_OPTIONS, bind
from kvrelay_core.telemetry import tracing

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Config:
    """A control plane's settings. One that exposes an unguarded listener cannot be built."""

    listen: Address
    http: Address
    store: Store
    policy: PolicyChanges = field(default_factory=dict)
    """The policy's flags, which override the stored fields for this run only."""
    credentials: ClusterCredentials = field(default_factory=ClusterCredentials)
    admin_token: Token = field(default_factory=Token)
    insecure: bool = False
    advertise: str = ""

    def __post_init__(self) -> None:
        if self.admin_token.overlaps(self.credentials.token):
            raise SetupError(
                f"{ADMIN_TOKEN} must differ from {CLUSTER_TOKEN}, or every sidecar is an operator"
            )
        for what, address, credential, fix in (
            ("the control plane", self.listen, self.credentials, self.credentials.HOW_TO_SET),
            ("the admin API", self.listen, self.admin_token, f"set {ADMIN_TOKEN}"),
            ("the status page", self.http, self.admin_token, f"set {ADMIN_TOKEN}"),
        ):
            check_exposure(what, address, guarded=bool(credential), insecure=self.insecure, fix=fix)


@dataclass(frozen=True, slots=True)
class Listening:
    """A running control plane's bound addresses, and the task whose failure should stop it."""

    grpc: Address
    http: Address
    election: asyncio.Task[NoReturn]


def run(config: Config) -> None:
    """Serve until SIGINT or SIGTERM."""

    async def serve(tracer: Tracer) -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        async with serving(config, tracer) as listening:
            # Requests in flight hold fewer objects than this, so only a leak starts a collection.
            process.collect_garbage_seldom(young_objects=250_000)
            await first_of(asyncio.shield(listening.election), stop.wait())

    process.allow_many_sockets()
    process.let_threads_finish()
    with tracing("kvrelay-control", f"{socket.gethostname()}:{config.listen.port}") as tracer:
        uvloop.run(serve(tracer))


@asynccontextmanager
async def serving(config: Config, tracer: Tracer) -> AsyncIterator[Listening]:
    async with AsyncExitStack() as stack:
        auth = AuthInterceptor(config.credentials.token, config.admin_token)
        server = grpc.aio.server(interceptors=[auth], options=SERVER_OPTIONS)
        stack.push_async_callback(server.stop, grace=0.2)
        address = _bind(server, config)
        leadership = LeaderStatus(str(advertised(address, config.advertise)))
        gate = LeaderGate(leadership, config.policy, tracer)
        await _add_services(server, gate)
        page_socket = stack.enter_context(listen("the status page", config.http))
        page = replace(config.http, port=page_socket.getsockname()[1])
        election = await _elect(config.store, gate, stack)
        await server.start()
        app = web_app(gate, config.admin_token)
        await stack.enter_async_context(http_listener(app, page_socket, _page_tls(config)))

        scheme = "https" if config.credentials.tls else "http"
        log.info("listening on %s, with the status page at %s://%s/", address, scheme, page)
        yield Listening(address, page, election)


async def _elect(store: Store, gate: LeaderGate, stack: AsyncExitStack) -> asyncio.Task[NoReturn]:
    """Returns after the first campaign, so that a store which cannot be used stops the start."""
    election = Election(store, gate.leadership, gate.lead, gate.policy_from)
    running = asyncio.create_task(election.run())
    stack.push_async_callback(asyncio.wait, [running])
    stack.callback(running.cancel)
    await first_of(asyncio.shield(running), election.decided.wait())
    return running


def _bind(server: grpc.aio.Server, config: Config) -> Address:
    # gRPC does not say why it could not bind, so let a plain socket find out first.
    listen("the control plane", config.listen).close()
    port = bind(server, "the control plane", str(config.listen), config.credentials.tls)
    return replace(config.listen, port=port)


async def _add_services(server: grpc.aio.Server, gate: LeaderGate) -> None:
    calls = admin_pb2.DESCRIPTOR.services_by_name["AdminService"].methods_by_name
    admin: Any = SimpleNamespace(**{call: gate.leader_only("admin", call) for call in calls})
    members: Any = SimpleNamespace(
        Join=gate.leader_only("members", "Join"), AwaitTerm=gate.await_term
    )
    add_AdminServiceServicer_to_server(admin, server)
    add_ClusterServiceServicer_to_server(members, server)
    health_pb2_grpc.add_HealthServicer_to_server(gate.health, server)
    await gate.set_services(None)
    reflection.enable_server_reflection(
        (*SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server
    )


def _page_tls(config: Config) -> ssl.SSLContext | None:
    """TLS to protect the admin token, with no client certificate, since a browser has none."""
    tls = config.credentials.tls
    return tls.server_context(ssl.CERT_NONE) if tls else None
