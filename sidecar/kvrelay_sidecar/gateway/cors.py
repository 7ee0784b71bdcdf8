"""Gives the gateway's own answers the CORS headers that an engine would give.

An engine is asked, since vLLM's defaults differ by release and an attached one's flags are unknown.
"""

import asyncio
import time
from collections import OrderedDict
from contextlib import suppress
from typing import NamedTuple

from multidict import CIMultiDict

from kvrelay_sidecar.api.calls import Call
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.routes import VERSION
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.unpaired import ask_any

_FRESH_SECONDS, _WAIT_SECONDS = 60.0, 1.0
_MAX_ORIGINS = 256
_HEADERS = ("access-control-allow-origin", "access-control-allow-credentials", "vary")


class _Learnt(NamedTuple):
    at: float
    headers: dict[str, str]


class Cors:
    """Remembers, for each recent origin, the CORS headers of an engine's latest answer to it."""

    def __init__(self, context: GatewayContext) -> None:
        self._context = context
        self._by_origin: OrderedDict[str, _Learnt] = OrderedDict()

    def learn(self, origin: str, answered: CIMultiDict[str]) -> None:
        """`answered` are the headers of an engine's answer to a request from this origin."""
        headers = {name: answered[name] for name in _HEADERS if name in answered}
        self._by_origin[origin] = _Learnt(time.monotonic(), headers)
        if len(self._by_origin) > _MAX_ORIGINS:
            self._by_origin.popitem(last=False)

    async def headers(self, origin: str) -> dict[str, str]:
        """Ask an engine unless the known headers are fresh. If none answers, stale ones do."""
        learnt = self._by_origin.get(origin)
        if learnt is None or time.monotonic() - learnt.at > _FRESH_SECONDS:
            call = Call("GET", VERSION.path, CIMultiDict(origin=origin))
            with suppress(ApiError, TimeoutError):
                async with asyncio.timeout(_WAIT_SECONDS):
                    self.learn(origin, (await ask_any(self._context, call, None)).headers)
            learnt = self._by_origin.get(origin)
        return learnt.headers if learnt else {}
