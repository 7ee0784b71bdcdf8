"""Puts an FFN worker together, and runs it until it is told to stop.

The main thread loads weights and computes. The stream to the control plane and the HTTP listener
share an event loop on a second thread, so they keep answering while a shard loads.
"""

import asyncio
import logging
import os
import secrets
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field

from aiohttp import hdrs, web
from prometheus_client.exposition import choose_encoder

from kvrelay.v1.cluster_pb2 import InstanceStatus, Register
from kvrelay.v1.experts_pb2 import FfnStatus
from kvrelay.v1.types_pb2 import INSTANCE_STATE_READY, ROLE_FFN
from kvrelay_core.address import Address, listen
from kvrelay_core.background import LoopThread
from kvrelay_core.control_link import ControlLink
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.http_server import http_listener
from kvrelay_core.telemetry import tracing
from kvrelay_experts.worker.executor import ShardExecutor
from kvrelay_experts.worker.membership import WorkerMembership
from kvrelay_experts.worker.metrics import Metrics
from kvrelay_experts.worker.server import CallServer

log = logging.getLogger(__name__)

_CALL_LISTENER = "the FFN worker"


@dataclass(frozen=True, slots=True, kw_only=True)
class WorkerConfig:
    """The options of `kvrelay ffn`, whose help explains each."""

    model: str
    vllm_args: tuple[str, ...] = field(repr=False)
    stages: int
    slices: int
    instance_id: str
    control: tuple[Address, ...]
    listen: Address
    http: Address
    advertise: str
    drain_timeout: float
    insecure: bool
    credentials: ClusterCredentials


def run(config: WorkerConfig) -> None:
    credentials, link = config.credentials, ControlLink(config.control, config.credentials)
    credentials.check_exposure(_CALL_LISTENER, config.listen, insecure=config.insecure)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        # Until there is work to drain, both signals stop us. A shell may have had SIGINT ignored.
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, signal.default_int_handler)
        calls = stack.enter_context(listen(_CALL_LISTENER, config.listen))
        http = stack.enter_context(listen("the FFN worker's --http", config.http))
        # vLLM is slow to import, so that comes after the checks that can refuse the options.
        from kvrelay_experts.worker.model import Model

        model = Model(config.model, config.vllm_args, config.stages, config.slices)
        identity = _identity(config, model.fingerprint, calls, http)
        tracer = stack.enter_context(tracing("kvrelay-ffn", identity.instance_id))
        metrics = Metrics()
        executor = ShardExecutor(model.load, metrics)
        server = CallServer(calls, executor, model.fingerprint, credentials, metrics, tracer)
        stack.enter_context(closing(server))
        membership = WorkerMembership(
            identity, link, executor, model.shard, lambda: server.connections
        )
        loop = stack.enter_context(_background(link, membership, executor, metrics, http))

        def loaded() -> None:
            loop.call_soon_threadsafe(membership.publish)

        def drain(*_: object) -> None:
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            drained = asyncio.run_coroutine_threadsafe(membership.drain(config.drain_timeout), loop)
            drained.add_done_callback(lambda _: executor.stop())

        executor.on_loaded = loaded
        signal.signal(signal.SIGTERM, drain)
        log.info("instance %s takes calls at %s", identity.instance_id, identity.status.ffn.address)
        executor.run()


def _identity(
    config: WorkerConfig, fingerprint: dict[str, str], calls: socket.socket, http: socket.socket
) -> Register:
    port = calls.getsockname()[1]
    http_host = config.advertise if config.http.is_wildcard else config.http.host
    ffn = FfnStatus(
        model=config.model,
        fingerprint=fingerprint,
        stages=config.stages,
        slices=config.slices,
        address=str(Address(config.advertise, port)),
    )
    return Register(
        instance_id=config.instance_id or f"{socket.gethostname()}:{port}",
        sidecar_incarnation=secrets.token_hex(8),
        role=ROLE_FFN,
        url=f"http://{Address(http_host, http.getsockname()[1])}",
        status=InstanceStatus(engine_pid=os.getpid(), ffn=ffn),
    )


@contextmanager
def _background(
    link: ControlLink,
    membership: WorkerMembership,
    executor: ShardExecutor,
    metrics: Metrics,
    http: socket.socket,
) -> Iterator[asyncio.AbstractEventLoop]:
    """Run the control link, the HTTP listener and the fault check on a thread of their own."""

    async def serve() -> None:
        async with http_listener(_application(membership, metrics), http):
            await asyncio.gather(link.run(membership), _exit_on_fault(executor))

    thread = LoopThread("kvrelay-link", serve())
    thread.start()
    try:
        yield thread.loop
    finally:
        thread.cancel(timeout=2)


async def _exit_on_fault(executor: ShardExecutor) -> None:
    """Exit if the executor is broken, so that the shard is assigned to another worker.

    Nothing short of exiting can stop a kernel that hangs.
    """
    while not (fault := executor.fault):
        await asyncio.sleep(1)
    log.critical("stopping: %s", fault)
    os._exit(1)


def _application(membership: WorkerMembership, metrics: Metrics) -> web.Application:
    async def health(_: web.Request) -> web.Response:
        status = membership.status
        ready = status.state == INSTANCE_STATE_READY
        return web.Response(status=200 if ready else 503, text=f"{status.detail or 'ok'}\n")

    async def scrape(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get(hdrs.ACCEPT, ""))
        return web.Response(body=encode(metrics.registry), headers={"Content-Type": content_type})

    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/metrics", scrape)])
    return app
