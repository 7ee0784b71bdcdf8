"""Calls to the instance's own engine, for any gateway."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from opentelemetry.trace import SpanKind, Tracer

from kvrelay_core.credentials import Token
from kvrelay_sidecar.spans import traced
from kvrelay_sidecar.wire import Answer, Call, Connections, InstanceLost, Reply


class EngineClient:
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
        self._authorization = dict(api_key.metadata)
        self._tracer = tracer
        self._parses_reasoning = parses_reasoning

    @property
    def active_legs(self) -> int:
        return self.legs.total()

    async def get(self, path: str) -> Answer:
        async with self.open(Call("GET", path)) as reply:
            return await reply.whole()

    @asynccontextmanager
    async def open(self, call: Call) -> AsyncIterator[Reply]:
        if not call.leg:
            async with self._connections.open(self._url, call, self._authorization) as reply:
                yield reply
            return
        with traced(self._tracer, f"kvrelay.leg.{call.leg}", SpanKind.CLIENT, call.headers) as leg:
            if call.transfer_id:
                leg.span.set_attribute("kvrelay.transfer_id", call.transfer_id)
            headers = {**self._authorization, "traceparent": leg.traceparent}
            self.legs[call.dp_rank or 0] += 1
            try:
                async with self._connections.open(self._url, call, headers) as reply:
                    leg.span.set_attribute("http.response.status_code", reply.status)
                    if reply.status >= 400:
                        leg.fail(str(reply.status))
                    reply.parses_reasoning = self._parses_reasoning
                    yield reply
            except InstanceLost:
                leg.fail("engine_lost")
                raise
            finally:
                self.legs[call.dp_rank or 0] -= 1
