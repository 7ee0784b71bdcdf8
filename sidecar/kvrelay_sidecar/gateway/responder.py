"""Writes one client's response, and records it in the metrics and the span."""

import asyncio
import time
from collections.abc import Callable
from typing import cast

from aiohttp import web
from aiohttp.http import StreamWriter
from multidict import CIMultiDict
from prometheus_client import Histogram

from kvrelay_sidecar.api.calls import Answer
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.events import DONE, ends_stream
from kvrelay_sidecar.api.routes import Route
from kvrelay_sidecar.gateway.placement import Assignment
from kvrelay_sidecar.gateway.tenants import Tenant
from kvrelay_sidecar.telemetry.metrics import Metrics
from kvrelay_sidecar.telemetry.spans import Trace

CLIENT_LEFT = 499
"""The status in metrics and spans for a request whose client hung up, as in nginx."""
STALL_SECONDS = 1.0
_NO_TOKENS = (DONE, b":")


class Responder:
    """The `ResponseWriter` for an HTTP client. Headers can change until the first byte is sent."""

    def __init__(
        self, request: web.Request, route: Route, tenant: Tenant, trace: Trace, metrics: Metrics
    ) -> None:
        self.request = request
        self.route = route
        self.tenant = tenant
        self.trace = trace
        self.target = request.rel_url.raw_path_qs
        """The path and the query for an engine."""
        self.request_id = ""
        self.assignment: Assignment | None = None
        self._metrics = metrics
        self._arrived = time.monotonic()
        self._last_sent = self._arrived
        self._gaps: Histogram | None = None
        """None until the first token has been sent."""
        self._status = CLIENT_LEFT
        self._stream = web.StreamResponse()
        self._flush: asyncio.Task[None] | None = None

    def assigned(self, assignment: Assignment) -> None:
        if assignment.local_reason:
            self._metrics.local_requests.labels(assignment.local_reason).inc()
        if not self._stream.prepared:
            self.assignment = assignment

    def accepted(self, headers: CIMultiDict[str]) -> None:
        if not self._stream.prepared:
            self._stream.headers.update(headers)

    async def send(self, events: bytes, on_stall: Callable[[], None] = lambda: None) -> None:
        if not self._stream.prepared:
            self._begin(self._stream)
            await self._stream.prepare(self.request)
        if ends_stream(events):
            # Some clients hang up on the last event, without waiting for the body's end.
            self._status = 200
        if events and not events.startswith(_NO_TOKENS):
            self._time_tokens()
        await self._write(events, on_stall)

    async def finish(self, answer: Answer | None) -> web.StreamResponse:
        """End the response with a whole answer, or with None if its stream has been sent."""
        if answer is None:
            await self.send(b"")
            self._status = 200
            return self._stream
        response = web.Response(status=answer.status, headers=answer.headers, body=answer.body)
        self._begin(response)
        self._status = answer.status
        # Writing before the handler returns makes a drain wait for a slow reader.
        await response.prepare(self.request)
        await response.write_eof()
        return response

    async def fail(self, error: ApiError) -> web.StreamResponse:
        if not self._stream.prepared:
            return await self.finish(error.answer(self.route))
        self._status = error.status
        await self._write(error.events(self.route), lambda: None)
        return self._stream

    def account(self) -> None:
        """Record how the request ended. One that was never finished has lost its client."""
        self._metrics.requests.labels(self.route.path, self._mode, self._status).inc()
        if not self.trace.span.is_recording():
            return
        if self._status >= 500:
            self.trace.fail(str(self._status))
        assignment = self.assignment or Assignment("")
        attributes: dict[str, str | int] = {
            "http.request.method": self.route.method,
            "http.route": self.route.path,
            "http.response.status_code": self._status,
            "gen_ai.operation.name": self.route.operation,
            "kvrelay.request_id": self.request_id,
            "kvrelay.tenant": self.tenant.name,
            "kvrelay.mode": self._mode,
            "kvrelay.decode": assignment.decode,
            "kvrelay.transfer_id": assignment.transfer_id,
            "kvrelay.local_reason": assignment.local_reason,
        }
        self.trace.span.set_attributes({name: value for name, value in attributes.items() if value})

    @property
    def _mode(self) -> str:
        if self.assignment is None:
            return "none"
        return "disaggregated" if self.assignment.transfer_id else "local"

    async def _write(self, events: bytes, on_stall: Callable[[], None]) -> None:
        """Queue the events, then wait for a slow reader in a way that is safe to cancel.

        The listener's write timeout ends the wait for a client that reads nothing.
        """
        writer = cast(StreamWriter, self.request.writer)
        await writer.write(events, drain=False)
        if not self.request.protocol.writing_paused:
            return
        # A connection's writes all wait on one future, so cancelling one would cancel the next.
        if self._flush is None or self._flush.done():
            self._flush = asyncio.create_task(writer.drain())
            # Retrieve the error of a client that leaves while nobody awaits this task.
            self._flush.add_done_callback(lambda flush: flush.cancelled() or flush.exception())
        timer = asyncio.get_running_loop().call_later(STALL_SECONDS, on_stall)
        try:
            await asyncio.shield(self._flush)
        finally:
            timer.cancel()

    def _time_tokens(self) -> None:
        now, metrics = time.monotonic(), self._metrics
        (self._gaps or metrics.first_token.labels(self.tenant.name)).observe(now - self._last_sent)
        self._gaps, self._last_sent = self._gaps or metrics.token_gap.labels(self.tenant.name), now

    def _begin(self, response: web.StreamResponse) -> None:
        waited = time.monotonic() - self._arrived
        self._metrics.first_byte.labels(self.route.path, self._mode).observe(waited)
        ours = {"x-request-id": self.request_id}
        if self.assignment:
            ours["x-kvrelay-mode"] = self._mode
            ours["x-kvrelay-transfer-id"] = self.assignment.transfer_id
            ours["x-kvrelay-reason"] = self.assignment.local_reason
        response.headers.update({name: value for name, value in ours.items() if value})
