"""The HTTP listener: the status page and its data, /metrics, and the probes."""

import asyncio
import base64
from collections.abc import Iterable, Iterator
from importlib.resources import files
from typing import Any

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from kvrelay.v1.admin_pb2 import Instance, RequestFilter, TransferFilter
from kvrelay.v1.types_pb2 import INSTANCE_STATE_READY
from kvrelay_controlplane.base.context import MAX_NAME
from kvrelay_controlplane.shell.leader_gate import LeaderGate, LeaderServices
from kvrelay_controlplane.shell.runtime import now
from kvrelay_controlplane.shell.telemetry.metrics import scrape_standby
from kvrelay_controlplane.transfers.records import without_timelines
from kvrelay_controlplane.view import View
from kvrelay_core.credentials import Token

TRANSFERS_SHOWN = 50
"""The page shows up to this many live transfers, and as many recent ones."""
REQUESTS_SHOWN = 20

_ASSETS = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/dom.js": ("dom.js", "text/javascript"),
    "/fleet.js": ("fleet.js", "text/javascript"),
    "/requests.js": ("requests.js", "text/javascript"),
    "/waterfall.js": ("waterfall.js", "text/javascript"),
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def web_app(gate: LeaderGate, token: Token) -> web.Application:
    def services() -> LeaderServices:
        if gate.services is None:
            raise web.HTTPServiceUnavailable(text=f"{gate.refusal}\n", headers=_HEADERS)
        return gate.services

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path not in probes and not _admits(token, request):
            raise web.HTTPUnauthorized(
                text="Give the admin token, as a Bearer token or as any user's password.\n",
                headers={hdrs.WWW_AUTHENTICATE: 'Basic realm="kvrelay"'},
            )
        response = await handler(request)
        response.headers.update(_HEADERS)
        return response

    async def health(_: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def leader(_: web.Request) -> web.Response:
        status, text = (200, "leader\n") if gate.services else (503, "standby\n")
        return web.Response(status=status, text=text)

    async def ready(_: web.Request) -> web.Response:
        able = gate.services or not gate.leadership.store_problem
        return web.Response(status=200 if able else 503, text="ok\n" if able else "no store\n")

    async def scrape(request: web.Request) -> web.Response:
        accept = request.headers.get(hdrs.ACCEPT, "")
        if gate.services:
            body, content_type = gate.services.metrics.scrape(accept)
        else:
            body, content_type = scrape_standby(gate.leadership, accept)
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def asset(request: web.Request) -> web.Response:
        name, content_type = _ASSETS[request.path]
        text = (files("kvrelay_controlplane.shell") / "page" / name).read_text("utf-8")
        return web.Response(text=text, content_type=content_type)

    async def overview(request: web.Request) -> web.Response:
        most = request.query.get("instances", "")
        if most and not (most.isdecimal() and len(most) < 10):
            raise web.HTTPBadRequest(text="instances must be the most to list, as a number.\n")
        admin, view = services().admin, services().runtime.cluster.view
        instances = await _to_json_yielding(_instances(view, int(most) if most else None))
        live = view.transfers(now(), TransferFilter(live=True), TRANSFERS_SHOWN)
        recent = view.recent(TRANSFERS_SHOWN)
        selected = view.transfer(now(), request.query.get("transfer", ""))
        transfers = await _to_json_yielding(
            without_timelines(entry.record()) for entry in live + recent
        )
        wanted = RequestFilter(id=request.query.get("request", "")[:MAX_NAME])
        requests = await _to_json_yielding(view.requests(now(), wanted, REQUESTS_SHOWN).values())
        return web.json_response(
            {
                "status": _json(admin.status()),
                "instances": instances,
                "transfers": transfers,
                "requests": requests,
                "selected": _json(selected) if selected else None,
            }
        )

    probes = {"/health": health, "/ready": ready, "/leader": leader}
    app = web.Application(middlewares=[guard])
    app.add_routes([web.get("/metrics", scrape), *(web.get(*probe) for probe in probes.items())])
    app.add_routes([web.get("/overview", overview), *(web.get(path, asset) for path in _ASSETS)])
    return app


def _admits(token: Token, request: web.Request) -> bool:
    authorization = request.headers.get(hdrs.AUTHORIZATION, "")
    scheme, _, encoded = authorization.partition(" ")
    if not token or scheme.lower() != "basic":
        return token.admits_bearer(authorization)
    try:
        return token.admits(base64.b64decode(encoded).decode().partition(":")[2])
    except ValueError:
        return False


def _instances(view: View, most: int | None) -> Iterator[Instance]:
    """The instances by id. If some must be left out, those that are not ready come first."""
    listed = sorted(view.gauges())
    if most is not None and most < len(listed):
        listed = sorted(listed, key=lambda gauges: gauges.state == INSTANCE_STATE_READY)[:most]
    return filter(None, (view.instance(gauges.id) for gauges in listed))


async def _to_json_yielding(messages: Iterable[Message]) -> list[dict[str, Any]]:
    """Yield to the loop after each message: JSON is slow to make, and must not delay pairing."""
    made = []
    for message in messages:
        made.append(_json(message))
        await asyncio.sleep(0)
    return made


def _json(message: Message) -> dict[str, Any]:
    return MessageToDict(message, always_print_fields_with_no_presence=True)
