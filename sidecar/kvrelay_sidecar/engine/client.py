"""Sends calls to this sidecar's own engine, on behalf of any gateway."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import msgspec
from multidict import CIMultiDict
from opentelemetry.trace import SpanKind, Tracer

from kvrelay_core.credentials import Token
from kvrelay_core.replay import ALREADY_DEAD
from kvrelay_sidecar.api.calls import Answer, Call, InstanceLost, Unavailable
from kvrelay_sidecar.http.client import Connections, Reply
from kvrelay_sidecar.telemetry.spans import Trace, is_off, start_trace

_ARRIVAL_SECONDS = 0.1
"""The time for the legs that have been sent already to find their adapter."""


class _HeldBack(NamedTuple):
    """The legs whose body contains `marker` wait until `released` is set."""

    marker: bytes
    released: asyncio.Event


class EngineClient:
    """Adds the engine's API key to each call, and counts and traces those that are legs."""

    def __init__(
        self,
        connections: Connections,
        url: str,
        api_key: Token,
        tracer: Tracer,
        *,
        parses_reasoning: bool,
    ) -> None:
        self.legs = Counter[int]()
        """The legs in progress, by data-parallel rank."""
        self._connections = connections
        self._url = url
        self._api_key = api_key
        self._tracer = tracer
        self._parses_reasoning = parses_reasoning
        self._held_back: _HeldBack | None = None

    @property
    def active_legs(self) -> int:
        return self.legs.total()

    async def get(self, path: str) -> Answer:
        with await self.send(Call("GET", path)) as reply:
            return await reply.whole()

    async def post(self, path: str, body: object, dp_rank: int | None = None) -> Answer:
        """Send `body` as JSON. The call is the sidecar's own, and counts as no leg."""
        headers = CIMultiDict({"content-type": "application/json"})
        call = Call("POST", path, headers, msgspec.json.encode(body), dp_rank=dp_rank)
        with await self.send(call) as reply:
            return await reply.whole()

    @asynccontextmanager
    async def holding_back(self, adapter: str) -> AsyncIterator[None]:
        """Delay the legs for an adapter, which the engine lacks while it is replaced."""
        self._held_back = held_back = _HeldBack(f'"model":"{adapter}"'.encode(), asyncio.Event())
        try:
            await asyncio.sleep(_ARRIVAL_SECONDS)
            yield
        finally:
            self._held_back = None
            held_back.released.set()

    async def send(self, call: Call) -> Reply:
        if call.leg and self._held_back and self._held_back.marker in call.body:
            await self._held_back.released.wait()
        headers = dict(self._api_key.metadata)
        if not call.leg:
            return await self._connections.send(self._url, call, headers)
        if trace := self._begin_leg(call):
            trace.pass_on(headers)
        try:
            reply = await self._connections.send(self._url, call, headers)
        except BaseException as error:
            self._end_leg(call, trace, 0, error)
            raise
        reply.parses_reasoning = self._parses_reasoning
        reply.on_exit = partial(self._end_leg, call, trace, reply.status)
        if ALREADY_DEAD in reply.raw_headers:
            with reply:
                raise Unavailable("its engine is down")
        return reply

    def _begin_leg(self, call: Call) -> Trace | None:
        self.legs[call.dp_rank or 0] += 1
        if is_off(self._tracer):
            return None  # The gateway's own traceparent goes on to the engine.
        return start_trace(self._tracer, f"kvrelay.leg.{call.leg}", SpanKind.CLIENT, call.headers)

    def _end_leg(
        self, call: Call, trace: Trace | None, status: int, error: BaseException | None
    ) -> None:
        self.legs[call.dp_rank or 0] -= 1
        if trace is None:
            return
        if call.transfer_id:
            trace.span.set_attribute("kvrelay.transfer_id", call.transfer_id)
        if status:
            trace.span.set_attribute("http.response.status_code", status)
        if isinstance(error, InstanceLost):
            trace.fail("engine_lost")
        elif status >= 400:
            trace.fail(str(status))
        trace.span.end()
