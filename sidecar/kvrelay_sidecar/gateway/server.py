"""The clients' listener: it checks API keys, and hands each request to its route's handler."""

import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import HttpVersion11, web
from aiohttp.typedefs import Handler
from opentelemetry.trace import SpanKind, Tracer
from prometheus_client import CONTENT_TYPE_LATEST
from yarl import URL

from kvrelay_core.telemetry import bind_log_ids, clients_propagator
from kvrelay_sidecar.api import routes
from kvrelay_sidecar.api.calls import Answer
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.routes import Route
from kvrelay_sidecar.cluster.directory import DRAINING, READY
from kvrelay_sidecar.gateway import handlers
from kvrelay_sidecar.gateway.context import GatewayContext
from kvrelay_sidecar.gateway.cors import Cors
from kvrelay_sidecar.gateway.responder import CLIENT_LEFT, Responder
from kvrelay_sidecar.gateway.scrape import scrape
from kvrelay_sidecar.gateway.tenants import Tenant, Tenants
from kvrelay_sidecar.http.body_reader import BodyReader
from kvrelay_sidecar.telemetry.spans import start_trace

log = logging.getLogger(__name__)

RouteHandler = Callable[[GatewayContext, Responder, bytes], Awaitable[Answer | None]]

_HANDLERS: dict[Route, RouteHandler] = {
    **dict.fromkeys(routes.GENERATING, handlers.generate),
    **dict.fromkeys(routes.UNSPLIT, handlers.unsplit),
    **dict.fromkeys(routes.TOKENIZING, handlers.tokenize),
    **dict.fromkeys(routes.STORED, handlers.stored_response),
    **dict.fromkeys(routes.OWN_ENGINE, handlers.own_engine),
    routes.MODELS: handlers.list_models,
    **dict.fromkeys((routes.VERSION, *routes.DOCS, *routes.PREFLIGHTS), handlers.describe),
}
_WITHOUT_KEY = frozenset((*routes.DOCS, *routes.PREFLIGHTS))
"""A browser sends no key for these, and vLLM requires none."""


class Gateway:
    """The HTTP application that clients use as they would use a vLLM server."""

    def __init__(
        self, context: GatewayContext, tracer: Tracer, tenants: Tenants, bodies: BodyReader
    ) -> None:
        self.bodies = bodies
        self.active_requests = 0
        self._context = context
        self._tracer = tracer
        self._tenants = tenants
        self._propagator = clients_propagator()
        self._cors = Cors(context)

    def application(self, root_path: str = "") -> web.Application:
        """As in vLLM, every route is served both with and without the `root_path`."""
        app = web.Application(middlewares=[self._vllm_errors])
        for root in {"", URL(f"/{root_path.strip('/')}").raw_path.rstrip("/")}:
            add = partial(_add_route, app.router, root)
            for route in _HANDLERS:
                add(route.method, route.path, partial(self._serve, root, route), self._on_expect)
            for why, paths in routes.REFUSED.items():
                for path in paths:
                    add("*", path, partial(_refuse, why))
            for method in ("GET", "HEAD"):
                add(method, "/health", self._health)
                add(method, "/ping", self._health)
                add(method, "/ready", self._ready)
                add(method, "/live", _live)
                add(method, "/metrics", self._metrics)
            add("POST", "/ping", self._health)
        app.on_response_prepare.extend((self._shed_connections, self._add_cors))
        return app

    async def _serve(self, root: str, route: Route, request: web.Request) -> web.StreamResponse:
        metrics = self._context.metrics
        if (tenant := Tenant() if route in _WITHOUT_KEY else self._tenant_of(request)) is None:
            metrics.requests.labels(route.path, "none", 401).inc()
            return web.json_response(text='{"error":"Unauthorized"}', status=401)
        trace = start_trace(
            self._tracer, "kvrelay.request", SpanKind.SERVER, request.headers, self._propagator
        )
        bind_log_ids(trace_id=trace.trace_id)
        responder = Responder(request, route, tenant, trace, metrics)
        responder.target = responder.target.removeprefix(root)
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

    def _tenant_of(self, request: web.Request) -> Tenant | None:
        return self._tenants.identify(request.headers.get("authorization", ""))

    async def _on_expect(self, request: web.Request) -> None:
        """Answer `Expect: 100-continue`, unless the request is about to be refused unread."""
        fits = not self.bodies.refusal(request.content_length or 0)
        wanted = request.method == "POST" and fits and self._tenant_of(request)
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
        """Close a connection whose body was refused, or that should move to another sidecar.

        In HTTP/1.0, closing it is also the only way to end a stream.
        """
        is_old_stream = request.version < HttpVersion11 and response.content_length is None
        if self._context.instance.draining or not request.content.is_eof() or is_old_stream:
            response.force_close()
            response.headers["Connection"] = "close"

    async def _add_cors(self, request: web.Request, response: web.StreamResponse) -> None:
        origin = request.headers.get("origin", "")
        if not origin or not origin.isascii() or request.method == "OPTIONS":
            return
        if "access-control-allow-origin" in response.headers:
            self._cors.learn(origin, response.headers)
        else:
            response.headers.update(await self._cors.headers(origin))

    async def _health(self, _: web.Request) -> web.Response:
        directory = self._context.directory
        can_serve = any(peer.state in (READY, DRAINING) for peer in directory.peers())
        healthy = can_serve and directory.has_started(time.monotonic())
        return web.Response(status=200 if healthy and not self._context.instance.draining else 503)

    async def _ready(self, _: web.Request) -> web.Response:
        ready = self._context.instance.status.state == self._context.directory.own.state == READY
        return web.Response(status=200 if ready and not self._context.control.refused else 503)

    async def _metrics(self, _: web.Request) -> web.Response:
        exposition = await scrape(self._context)
        return web.Response(body=exposition, headers={"Content-Type": CONTENT_TYPE_LATEST})


def _add_route(
    router: web.UrlDispatcher,
    root: str,
    method: str,
    path: str,
    handler: Handler,
    on_expect: Callable[[web.Request], Awaitable[None]] | None = None,
) -> None:
    router.add_route(method, root + path, handler, expect_handler=on_expect)


async def _live(_: web.Request) -> web.Response:
    """This waits for nothing, so only a sidecar that is stuck itself fails it."""
    return web.Response()


async def _refuse(why: str, request: web.Request) -> web.Response:
    detail = f"kvrelay does not serve {request.path}: {why}."
    return web.json_response({"detail": detail}, status=404)
