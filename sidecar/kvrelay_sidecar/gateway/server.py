"""The clients' listener: it checks API keys, and hands each request to its route's handler."""

import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler
from opentelemetry.trace import SpanKind, Tracer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvrelay_core.credentials import Token
from kvrelay_core.telemetry import bind_log_ids
from kvrelay_sidecar.api import routes
from kvrelay_sidecar.api.calls import Answer
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.routes import Route
from kvrelay_sidecar.cluster.directory import DRAINING, READY
from kvrelay_sidecar.gateway import handlers
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.responder import CLIENT_LEFT, Responder
from kvrelay_sidecar.http.body_reader import BodyReader
from kvrelay_sidecar.telemetry.spans import start_trace

log = logging.getLogger(__name__)

RouteHandler = Callable[[GatewayContext, Responder, bytes], Awaitable[Answer | None]]

_HANDLERS: dict[Route, RouteHandler] = {
    **dict.fromkeys(routes.GENERATING, handlers.generate),
    **dict.fromkeys(routes.TOKENIZING, handlers.tokenize),
    **dict.fromkeys(routes.STORED, handlers.stored_response),
    routes.MODELS: handlers.list_models,
    **dict.fromkeys((routes.VERSION, *routes.PREFLIGHTS), handlers.describe),
}


@dataclass(slots=True)
class Gateway:
    """The HTTP application that clients use as they would use a vLLM server."""

    _context: GatewayContext
    _tracer: Tracer
    _api_keys: Sequence[Token]
    bodies: BodyReader
    active_requests: int = field(default=0, init=False)

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._vllm_errors])
        for route in _HANDLERS:
            serve = partial(self._serve, route)
            app.router.add_route(route.method, route.path, serve, expect_handler=self._on_expect)
        app.router.add_get("/health", self._health)
        app.router.add_get("/ping", self._health)
        app.router.add_post("/ping", self._health)
        app.router.add_get("/ready", self._ready)
        app.router.add_get("/metrics", self._metrics)
        app.on_response_prepare.append(self._shed_connections)
        return app

    async def _serve(self, route: Route, request: web.Request) -> web.StreamResponse:
        metrics = self._context.metrics
        if not self._admits(request):
            metrics.requests.labels(route.path, "none", 401).inc()
            return web.json_response(text='{"error":"Unauthorized"}', status=401)
        trace = start_trace(self._tracer, "kvrelay.request", SpanKind.SERVER, request.headers)
        bind_log_ids(trace_id=trace.trace_id)
        responder = Responder(request, route, trace, metrics)
        self.active_requests += 1
        try:
            return await self._respond(responder)
        except ConnectionError:
            return web.Response(status=CLIENT_LEFT)
        finally:
            self.active_requests -= 1
            self.bodies.release(request)
            responder.account()
            trace.span.end()

    async def _respond(self, responder: Responder) -> web.StreamResponse:
        try:
            data = b""
            if responder.route.method == "POST":
                data = await self.bodies.read(responder.request)
            answer = await _HANDLERS[responder.route](self._context, responder, data)
        except ApiError as error:
            return await responder.fail(error)
        except ConnectionError:
            raise
        except Exception:
            log.exception("cannot serve a request to %s", responder.route.path)
            return await responder.fail(ApiError(500, "kvrelay failed: see the sidecar's log."))
        return await responder.finish(answer)

    def _admits(self, request: web.Request) -> bool:
        authorization = request.headers.get("authorization", "")
        # A browser's preflight never has credentials, and vLLM requires none for it.
        if not self._api_keys or request.method == "OPTIONS":
            return True
        return any(key.admits_bearer(authorization) for key in self._api_keys)

    async def _on_expect(self, request: web.Request) -> None:
        """Answer `Expect: 100-continue`, unless the request is about to be refused unread."""
        fits = not self.bodies.refusal(request.content_length or 0)
        wanted = request.method == "POST" and fits and self._admits(request)
        if wanted and request.version == HttpVersion11 and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    @web.middleware
    async def _vllm_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (web.HTTPNotFound, web.HTTPMethodNotAllowed) as error:
            headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
            return web.json_response({"detail": error.reason}, status=error.status, headers=headers)

    async def _shed_connections(self, request: web.Request, response: web.StreamResponse) -> None:
        """Close a connection whose body was refused, or that should move to another sidecar."""
        if self._context.instance.draining or not request.content.is_eof():
            response.force_close()
            response.headers["Connection"] = "close"

    async def _health(self, _: web.Request) -> web.Response:
        directory = self._context.directory
        can_serve = any(peer.state in (READY, DRAINING) for peer in directory.peers())
        healthy = can_serve and directory.has_started(time.monotonic())
        return web.Response(status=200 if healthy and not self._context.instance.draining else 503)

    async def _ready(self, _: web.Request) -> web.Response:
        ready = self._context.instance.status.state == self._context.directory.own.state == READY
        return web.Response(status=200 if ready and not self._context.control.refused else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        exposition = generate_latest(self._context.metrics.registry)
        return web.Response(body=exposition, headers={"Content-Type": CONTENT_TYPE_LATEST})
