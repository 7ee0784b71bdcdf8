"""Puts a sidecar together, and runs it until it is told to stop."""

import asyncio
import logging
import random
import secrets
import signal
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import uvloop
from opentelemetry.trace import Tracer

from kvrelay.v1.cluster_pb2 import Peer, Register
from kvrelay.v1.types_pb2 import FEATURE_PACING, Engine, Role
from kvrelay_core.address import Address, listen
from kvrelay_core.control_link import ControlLink
from kvrelay_core.credentials import Token
from kvrelay_core.errors import SetupError
from kvrelay_core.http_server import http_listener
from kvrelay_core.names import word
from kvrelay_core.process import allow_many_sockets, collect_garbage_seldom, let_threads_finish
from kvrelay_core.races import first_of
from kvrelay_core.telemetry import tracing
from kvrelay_sidecar import listeners
from kvrelay_sidecar.background_tasks import BackgroundTasks
from kvrelay_sidecar.cluster.directory import READY, STARTING, Directory
from kvrelay_sidecar.cluster.leg_client import LegClient
from kvrelay_sidecar.cluster.membership import Membership
from kvrelay_sidecar.cluster.peer_server import LEG_ALLOWANCE_BYTES, PeerServer
from kvrelay_sidecar.config import SidecarConfig
from kvrelay_sidecar.drain import Drain
from kvrelay_sidecar.engine.adapters import Adapters
from kvrelay_sidecar.engine.calibration import calibrate
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.command import parallelism, plan_launch
from kvrelay_sidecar.engine.experts import ExpertRelay
from kvrelay_sidecar.engine.flags import ServerFlags
from kvrelay_sidecar.engine.monitor import Monitor
from kvrelay_sidecar.engine.server import Server
from kvrelay_sidecar.engine.start_locks import StartLocks
from kvrelay_sidecar.engine.supervisor import ENGINE_SOCKET, Coordinator, supervise
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.handover import Handover
from kvrelay_sidecar.gateway.membership import GatewayMembership
from kvrelay_sidecar.gateway.server import Gateway
from kvrelay_sidecar.gateway.tenants import Tenants
from kvrelay_sidecar.http.body_reader import BodyReader
from kvrelay_sidecar.http.client import Connections
from kvrelay_sidecar.http.dead_peers import set_write_timeout
from kvrelay_sidecar.keys import client_key, engine_key, peer_token
from kvrelay_sidecar.nodes.follower import Follower
from kvrelay_sidecar.nodes.head import Head
from kvrelay_sidecar.nodes.headless import HeadlessSidecar, started_headless
from kvrelay_sidecar.nodes.link import NodeGroup
from kvrelay_sidecar.telemetry.metrics import Metrics

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Sidecar:
    """A running sidecar."""

    identity: Register
    connector_address: str
    drain: Drain
    tasks: BackgroundTasks

    async def finish_work(self, timeout: float) -> None:
        await self.drain.run(timeout)


def run(config: SidecarConfig) -> None:
    allow_many_sockets()
    if not config.engine_command:  # An engine would inherit this setting, and transfer slower.
        let_threads_finish()
    uvloop.run(_run_until_signalled(config))


async def _run_until_signalled(config: SidecarConfig) -> None:
    drain_now, stop_now = asyncio.Event(), asyncio.Event()
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, stop_now.set)
    loop.add_signal_handler(
        signal.SIGTERM, lambda: (stop_now if drain_now.is_set() else drain_now).set()
    )
    async with started(config) as sidecar:
        collect_garbage_seldom()

        async def drain_when_told() -> None:
            await drain_now.wait()
            await sidecar.finish_work(config.drain_timeout)

        await first_of(sidecar.tasks.failure, drain_when_told(), stop_now.wait())


def started(config: SidecarConfig) -> AbstractAsyncContextManager[Sidecar | HeadlessSidecar]:
    """Run a sidecar. A faulty configuration is refused before the engine starts to load."""
    ServerFlags.of(config.engine_command).check()
    asked = parallelism(config.engine_command)
    if asked is None:
        return _started_instance(config)
    role = word(Role.DESCRIPTOR, config.role)
    asked.check(config.ranks, f"attention ({role})" if config.experts else role)
    if asked.on_ray and config.experts:
        raise SetupError(
            "--remote-experts does not support Ray, whose workers cannot reach a sidecar: "
            "remove --distributed-executor-backend ray, and use --nnodes to span hosts"
        )
    if asked.span and not config.has_connector:
        raise SetupError("--no-connector does not support an engine that spans hosts")
    group = NodeGroup.of(config, asked, asked.span) if asked.span else None
    if group and group.span.is_headless:
        return started_headless(config, group)
    return _started_instance(config, asked.dp if config.has_connector else 1, group)


@asynccontextmanager
async def _started_instance(
    config: SidecarConfig, dp_size: int = 1, group: NodeGroup | None = None
) -> AsyncIterator[Sidecar]:
    listeners.check_exposures(config)
    token, tls = config.credentials.token, config.credentials.tls
    flags = ServerFlags.of(config.engine_command)
    clients_tls = flags.tls()
    async with AsyncExitStack() as stack:
        client_socket = stack.enter_context(listen("the gateway", config.listen))
        peer_socket = stack.enter_context(listen("the peer listener", config.peer_listen))
        set_write_timeout(client_socket, config.write_timeout)
        identity = _identity(config, client_socket, peer_socket, has_tls=bool(clients_tls))
        tracer = stack.enter_context(tracing("kvrelay-sidecar", identity.instance_id))
        private_dir = Path(stack.enter_context(TemporaryDirectory(prefix="kvrelay-")))

        metrics = Metrics()
        experts = ExpertRelay(config.experts, token, metrics) if config.experts else None
        server = Server(token, config.ranks if config.has_connector else None, experts)
        engine = _engine_client(config, flags, private_dir, tracer, stack)
        adapters = Adapters(server.instances[0], engine, private_dir)
        server.amendments.append(adapters.amend)
        server.instances[0].review()
        peers = Connections(tls=tls.client_context() if tls else None)
        stack.push_async_callback(peers.close)
        own = Peer(id=identity.instance_id, role=config.role, state=STARTING)
        directory = Directory(own, random.random)
        leg_client = LegClient(directory, server.instances, engine, peers, peer_token(config))
        control = ControlLink(config.control, config.credentials)
        context = GatewayContext(control, directory, server.instances[0], leg_client, metrics)
        bodies = BodyReader(config.max_body_bytes, config.room_for_bodies)
        gateway = Gateway(context, tracer, Tenants.from_env(client_key(config)), bodies)
        legs = BodyReader(config.max_body_bytes + LEG_ALLOWANCE_BYTES, config.room_for_bodies)
        peer_server = PeerServer(server.instances, engine, peer_token(config), legs)
        _bind_gauges(context, engine, gateway)

        connector_address = await stack.enter_async_context(
            listeners.connector_listener(config, private_dir, server, experts)
        )
        if experts:
            experts.listening_at(connector_address)
        connector = listeners.connector_config(config, connector_address)
        coordinator = await _start_coordinator(config, group, server, stack)
        tasks = await stack.enter_async_context(BackgroundTasks())

        # Half of a drain's time is left for the last requests: see `Drain.run`.
        handover = Handover(context, server, engine, tracer, config.drain_timeout / 2)

        async def prepare(dp_rank: int, described: Engine, models: list[str]) -> None:
            # An engine with remote experts can compute nothing until its pool is complete.
            if FEATURE_PACING in described.features and not server.experts:
                await calibrate(engine, models[0], dp_rank)
            if dp_rank == 0:  # Adapters belong to the API server, which all ranks share.
                await adapters.prepare(models)

        def start_rank(dp_rank: int) -> None:
            monitor = Monitor(
                server.instances[dp_rank],
                engine,
                connector if config.engine_url else None,
                partial(prepare, dp_rank),
                has_connector=config.has_connector,
            )
            if dp_rank:
                link = ControlLink(config.control, config.credentials)
                member = Membership(identity, dp_rank, link, directory, server, engine)
            else:
                member = GatewayMembership(identity, context, server, engine, tracer)
                member.want_adapters, adapters.on_change = adapters.want, monitor.read_models_soon
            member.hand_over = handover.run
            tasks.keep_running(monitor.probe())
            tasks.keep_running(monitor.notice_silence())
            tasks.keep_running(member.control.run(member))

        # These stop in reverse: the listeners, then the memberships, and the engine last.
        if config.engine_command:
            ours = connector if config.has_connector else None
            launch = plan_launch(config.engine_command, private_dir / ENGINE_SOCKET, ours)
            launch = experts.opt_in(launch) if experts else launch
            tasks.keep_running(
                supervise(launch, private_dir, config.engine_log, server, metrics, coordinator)
            )
        tasks.keep_running(leg_client.probe_peers())
        tasks.keep_running(adapters.follow())
        server.expect(dp_size)
        server.on_new_rank = start_rank
        for dp_rank in range(len(server.relays)):
            start_rank(dp_rank)
        peer_tls = tls.server_context() if tls else None
        await stack.enter_async_context(
            http_listener(peer_server.application(), peer_socket, peer_tls, **flags.header_limits)
        )
        api, idle_timeout = gateway.application(flags.root_path or ""), config.idle_timeout
        client_site = await stack.enter_async_context(
            http_listener(api, client_socket, clients_tls, idle_timeout, **flags.header_limits)
        )
        log.info("instance %s takes requests at %s", identity.instance_id, identity.url)
        drain = Drain(context, engine, server, gateway, client_site)
        if isinstance(coordinator, Head):
            coordinator.is_drained = drain.engine_is_done
        try:
            yield Sidecar(identity, connector_address, drain, tasks)
        finally:
            for instance in server.instances.values():
                instance.stopping = True


async def _start_coordinator(
    config: SidecarConfig, group: NodeGroup | None, server: Server, stack: AsyncExitStack
) -> Coordinator:
    """Set up what decides when the engine may start: this host's start locks, or its nodes."""
    if group is None:
        return StartLocks(config.start_locks, server)
    if group.span.node_rank:  # This host has the API server of a later data-parallel rank.
        return await stack.enter_async_context(Follower(group, config.credentials))
    head = Head(group, config.credentials, server)
    await stack.enter_async_context(head.listening())
    return head


def _identity(
    config: SidecarConfig, clients: socket.socket, peers: socket.socket, *, has_tls: bool
) -> Register:
    def reached_at(asked: Address, listening: socket.socket) -> Address:
        return listeners.reached_at(config, replace(asked, port=listening.getsockname()[1]))

    address = reached_at(config.listen, clients)
    peer_scheme = "https" if config.credentials.tls else "http"
    return Register(
        instance_id=config.instance_id or f"{socket.gethostname()}:{address.port}",
        sidecar_incarnation=secrets.token_hex(8),
        role=config.role,
        url=f"{'https' if has_tls else 'http'}://{address}",
        peer_url=f"{peer_scheme}://{reached_at(config.peer_listen, peers)}",
    )


def _engine_client(
    config: SidecarConfig,
    flags: ServerFlags,
    private_dir: Path,
    tracer: Tracer,
    stack: AsyncExitStack,
) -> EngineClient:
    socket_path = "" if config.engine_url else str(private_dir / ENGINE_SOCKET)
    connections = Connections(unix_path=socket_path)
    stack.push_async_callback(connections.close)
    return EngineClient(
        connections,
        config.engine_url.rstrip("/") or "http://localhost",
        engine_key(config) or Token(client_key(config).value),  # An engine's key never rotates.
        tracer,
        parses_reasoning=bool(flags.reasoning_parser),
    )


def _bind_gauges(context: GatewayContext, engine: EngineClient, gateway: Gateway) -> None:
    metrics = context.metrics
    metrics.active_requests.set_function(lambda: gateway.active_requests)
    metrics.held_bytes.set_function(lambda: gateway.bodies.held_bytes)
    metrics.active_legs.set_function(lambda: engine.active_legs)
    metrics.engine_ready.set_function(lambda: context.instance.status.state == READY)
    metrics.control_plane_connected.set_function(lambda: context.control.joined)
    metrics.unreachable_instances.set_function(lambda: len(context.directory.unreachable))
    metrics.term.set_function(lambda: context.control.leaders.term)
