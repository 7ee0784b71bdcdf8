"""Sends calls to this sidecar's own engine, on behalf of any gateway."""

from collections import Counter
from functools import partial

from opentelemetry.trace import SpanKind, Tracer

from kvrelay_core.credentials import Token
from kvrelay_sidecar.api.calls import Answer, Call, InstanceLost
from kvrelay_sidecar.http.client import Connections, Reply
from kvrelay_sidecar.telemetry.spans import Trace, is_off, start_trace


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
        self._authorization = dict(api_key.metadata)
        self._tracer = tracer
        self._parses_reasoning = parses_reasoning

    @property
    def active_legs(self) -> int:
        return self.legs.total()

    async def get(self, path: str) -> Answer:
        with await self.send(Call("GET", path)) as reply:
            return await reply.whole()

    async def send(self, call: Call) -> Reply:
        if not call.leg:
            return await self._connections.send(self._url, call, self._authorization)
        trace = self._begin_leg(call)
        headers = self._authorization
        if trace:
            headers = headers | {"traceparent": trace.traceparent}
        try:
            reply = await self._connections.send(self._url, call, headers)
        except BaseException as error:
            self._end_leg(call, trace, 0, error)
            raise
        reply.parses_reasoning = self._parses_reasoning
        reply.on_exit = partial(self._end_leg, call, trace, reply.status)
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
