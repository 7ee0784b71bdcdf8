"""Gives the gateway's own answers the CORS headers that an engine would give.

An engine is asked, since vLLM's defaults differ by release and an attached one's flags are unknown.
"""

import asyncio
import math
import time
from collections import OrderedDict
from contextlib import suppress

from multidict import CIMultiDict

from kvrelay_sidecar.api.calls import Call
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.routes import VERSION
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.unpaired import ask_any

_FRESH_SECONDS, _WAIT_SECONDS = 60.0, 1.0
_MAX_ORIGINS = 256
_HEADERS = ("access-control-allow-origin", "access-control-allow-credentials", "vary")


class Cors:
    def __init__(self, context: GatewayContext) -> None:
        self._context = context
        self._known: OrderedDict[str, tuple[float, dict[str, str]]] = OrderedDict()

    def learn(self, origin: str, engines: CIMultiDict[str]) -> None:
        """Take them from an engine's answer to a request from this origin."""
        headers = {name: engines[name] for name in _HEADERS if name in engines}
        self._known[origin] = time.monotonic(), headers
        if len(self._known) > _MAX_ORIGINS:
            self._known.popitem(last=False)

    async def headers(self, origin: str) -> dict[str, str]:
        """While no engine answers, they are those of the last answer."""
        if time.monotonic() - self._known.get(origin, (-math.inf, {}))[0] > _FRESH_SECONDS:
            call = Call("GET", VERSION.path, CIMultiDict(origin=origin))
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    self.learn(origin, (await ask_any(self._context, call, None)).headers)
        return self._known.get(origin, (0, {}))[1]
