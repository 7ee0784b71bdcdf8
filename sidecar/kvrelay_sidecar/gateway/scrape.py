"""The sidecar's /metrics: its own series, and then its engine's."""

import asyncio
import re
from contextlib import suppress

from prometheus_client import generate_latest

from kvrelay_sidecar.api.calls import Call, InstanceLost
from kvrelay_sidecar.gateway.context import GatewayContext

ENGINE_SECONDS = 2.0
_PROCESS_LINE = re.compile(rb"^(?:# \w+ )?process_.*\n", re.MULTILINE)
"""The sidecar has series of these names itself, and Prometheus refuses a name that comes twice."""


async def scrape(context: GatewayContext) -> bytes:
    engines = b""
    with suppress(InstanceLost, TimeoutError):
        async with asyncio.timeout(ENGINE_SECONDS):
            call = Call("GET", "/metrics")
            with await context.leg_client.send(context.directory.own_id, call) as reply:
                answer = await reply.whole()
        is_text = answer.headers.get("content-type", "").startswith("text/plain")
        engines = answer.body if answer.status == 200 and is_text else b""
    context.metrics.engine_metrics_up.set(bool(engines))
    return generate_latest(context.metrics.registry) + _PROCESS_LINE.sub(b"", engines)
