"""Lets a sidecar's work end before the sidecar does."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from aiohttp import web

from kvrelay_sidecar.cluster.directory import DRAINED, EVICTED
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.server import Server
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.server import Gateway

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


@dataclass(frozen=True, slots=True)
class Drain:
    """Waits for the gateway's requests and for the engine's legs and pins to end."""

    context: GatewayContext
    engine: EngineClient
    server: Server
    gateway: Gateway
    client_site: web.SockSite

    async def run(self, timeout: float) -> None:
        log.info("draining, for at most %g s", timeout)
        deadline = time.monotonic() + timeout
        for instance in self.server.instances.values():
            instance.drain()
        # Stop listening at half time, so that the last requests to come have time to finish.
        await _until(self._is_done, deadline - timeout / 2)
        await self.client_site.stop()
        # A request that was accepted just now is not in `active_requests` yet.
        await asyncio.sleep(_POLL_SECONDS)
        if await _until(self._is_done, deadline):
            log.info("drained")
        else:
            log.warning(
                "stopping after --drain-timeout, with %d requests and %d legs unfinished",
                self.gateway.active_requests,
                self.engine.active_legs,
            )

    def engine_is_done(self) -> bool:
        pinned = any(relay.usage and relay.usage.pinned_blocks for relay in self.server.relays)
        if self.engine.active_legs or pinned:
            return False
        # Only the control plane knows of a pairing whose legs are still on their way here.
        ranks = self.context.directory.own_ranks
        awaited = self.context.control.joined and self.context.instance.is_up
        return not awaited or all(peer.state in (DRAINED, EVICTED) for peer in ranks)

    def _is_done(self) -> bool:
        return not self.gateway.active_requests and self.engine_is_done()


async def _until(condition: Callable[[], bool], deadline: float) -> bool:
    while not condition():
        if time.monotonic() >= deadline:
            return False
        await asyncio.sleep(_POLL_SECONDS)
    return True
