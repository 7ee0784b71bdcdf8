"""The sidecar of a node that runs only workers, and no API server.

It takes no requests and joins no control plane. To the cluster, the whole engine is one instance,
on the node that has its API server.
"""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvrelay_core.address import listen
from kvrelay_core.http_server import http_listener
from kvrelay_sidecar import listeners
from kvrelay_sidecar.background_tasks import BackgroundTasks
from kvrelay_sidecar.config import SidecarConfig
from kvrelay_sidecar.engine.command import plan_launch
from kvrelay_sidecar.engine.experts import with_remote_experts
from kvrelay_sidecar.engine.supervisor import ENGINE_SOCKET, supervise
from kvrelay_sidecar.nodes.follower import Follower
from kvrelay_sidecar.nodes.link import NodeGroup
from kvrelay_sidecar.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

_RESTARTS = "kvrelay_sidecar_engine_restarts_total"


@dataclass(frozen=True, slots=True)
class HeadlessSidecar:
    """A running headless sidecar."""

    follower: Follower
    tasks: BackgroundTasks

    async def finish_work(self, timeout: float) -> None:
        log.info("waiting for the head to drain the instance, for at most %g s", timeout)
        try:
            await asyncio.wait_for(self.follower.leave(), timeout)
        except TimeoutError:
            log.warning("stopping after --drain-timeout")


@asynccontextmanager
async def started_headless(
    config: SidecarConfig, group: NodeGroup
) -> AsyncIterator[HeadlessSidecar]:
    listeners.check_kv_exposure(config)
    async with AsyncExitStack() as stack:
        probes = stack.enter_context(listen("the health listener", config.listen))
        private_dir = Path(stack.enter_context(TemporaryDirectory(prefix="kvrelay-")))
        follower = await stack.enter_async_context(Follower(group, config.credentials))
        address = await stack.enter_async_context(
            listeners.connector_listener(config, private_dir, experts=follower)
        )
        connector = listeners.connector_config(config, address)
        launch = plan_launch(config.engine_command, private_dir / ENGINE_SOCKET, connector)
        if config.experts:
            launch = with_remote_experts(launch, config.experts.for_sidecar(address))

        metrics = Metrics()
        tasks = await stack.enter_async_context(BackgroundTasks())
        tasks.keep_running(
            supervise(launch, private_dir, config.engine_log, follower, metrics, follower)
        )
        app = _application(follower, metrics)
        await stack.enter_async_context(http_listener(app, probes))
        log.info("this is node %d of the engine whose head is %s", group.span.node_rank, group.head)
        yield HeadlessSidecar(follower, tasks)


def _application(follower: Follower, metrics: Metrics) -> web.Application:
    """Serve /ready and /metrics.

    Every other route fails, /health included, so that a load balancer sends no requests here.
    """

    async def ready(_: web.Request) -> web.Response:
        return web.Response(status=200 if follower.is_up else 503)

    async def expose(_: web.Request) -> web.Response:
        # The other metrics describe an instance, and their zeros would set off its alerts.
        exposition = generate_latest(metrics.registry.restricted_registry([_RESTARTS]))
        return web.Response(body=exposition, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def refuse(_: web.Request) -> web.Response:
        return web.Response(status=503, text="This node is headless: send requests to node 0.\n")

    app = web.Application()
    app.router.add_get("/ready", ready)
    app.router.add_get("/metrics", expose)
    app.router.add_route("*", "/{path:.*}", refuse)
    return app
