"""Refuses a client's retry of a request that is suspected of stopping engines."""

import asyncio
import hashlib
import logging
import math
import time

from kvrelay.v1.cluster_pb2 import JoinRequest, Quarantine
from kvrelay_core.timing import duration, seconds
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.large_bodies import work_on

log = logging.getLogger(__name__)

_DEFAULT_TIME = duration(300)
_SPREAD_SECONDS = 0.25


async def refuse_if_quarantined(context: GatewayContext, data: bytes) -> None:
    if context.quarantined.is_empty(time.monotonic()):
        return
    if entry := context.quarantined.find(time.monotonic(), await _digest(data)):
        wait = math.ceil(seconds(entry.remaining))
        message = f"This request is refused for another {wait} s, because {entry.cause}."
        raise ApiError(422, message, retry_after=wait)  # Clients would retry a 5xx by themselves.


async def quarantine(context: GatewayContext, data: bytes, cause: str) -> None:
    """Have this gateway refuse the body at once, and give the others time to hear of it.

    A load balancer may retry on another gateway the moment that it gets the error.
    """
    log.error("a request is quarantined, because %s", cause)
    context.metrics.quarantines.inc()
    settings = context.control.settings
    remaining = settings.quarantine_time if settings.HasField("quarantine_time") else _DEFAULT_TIME
    entry = Quarantine(digest=await _digest(data), remaining=remaining, cause=cause)
    context.quarantined.add(time.monotonic(), entry)
    context.control.send(JoinRequest(quarantine=entry))
    await asyncio.sleep(_SPREAD_SECONDS)


async def _digest(data: bytes) -> bytes:
    return await work_on(len(data), lambda: hashlib.sha256(data).digest())
