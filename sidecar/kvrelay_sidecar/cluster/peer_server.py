"""Takes legs from other sidecars, and passes them to this one's engine."""

import logging
from collections.abc import Mapping

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay_core.credentials import Token
from kvrelay_sidecar.api import calls
from kvrelay_sidecar.api.calls import Call, InstanceLost, Leg, Unavailable, end_to_end
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.routes import ENGINE_ROUTES, Route
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.status import Instance, is_up
from kvrelay_sidecar.http.body_reader import BodyReader
from kvrelay_sidecar.http.dead_peers import DeadPeerDetector

log = logging.getLogger(__name__)

_LEGS: dict[str, Leg] = {"prefill": "prefill", "decode": "decode"}
LEG_ALLOWANCE_BYTES = 16 << 20
"""Room for what a leg adds to its client's body: a ticket and, when a stream resumes, tokens."""
_DEAD_GATEWAY_SECONDS = 60.0
"""This is longer than a gateway with no other choice waits for us, under the default policy."""


class PeerServer:
    """The HTTP application on the peer listener, which only the cluster's members may call."""

    def __init__(
        self, ranks: Mapping[int, Instance], engine: EngineClient, token: Token, bodies: BodyReader
    ) -> None:
        self._ranks = ranks
        self._engine = engine
        self._token = token
        self._bodies = bodies

    def application(self) -> web.Application:
        @web.middleware
        async def members_only(request: web.Request, handler: Handler) -> web.StreamResponse:
            if not self._token.admits_bearer(request.headers.get("authorization", "")):
                return _failure(401, "it refused our cluster token or API key")
            return await handler(request)

        app = web.Application(middlewares=[members_only])
        app.router.add_get(calls.STATUS_PATH, self._status)
        for route in ENGINE_ROUTES:
            app.router.add_route(route.method, route.path, self._take_leg)
        return app

    async def _status(self, request: web.Request) -> web.Response:
        if instance := self._ranks.get(_dp_rank(request) or 0):
            return web.Response(body=instance.status.SerializeToString())
        return _failure(503, "its engine has no such data-parallel rank")

    async def _take_leg(self, request: web.Request) -> web.StreamResponse:
        """Relay a leg, and abort it if its gateway goes silent, since that cannot hang up."""
        if (transport := request.transport) is None:
            return _failure(503, "the gateway has left")
        detector = DeadPeerDetector(
            transport, lambda silence: silence > _DEAD_GATEWAY_SECONDS, lambda _: transport.abort()
        )
        try:
            return await self._relay(request)
        finally:
            self._bodies.release(request)
            detector.stop()

    async def _relay(self, request: web.Request) -> web.StreamResponse:
        dp_rank = _dp_rank(request)
        if not is_up(self._ranks, dp_rank):
            return _failure(503, "its engine is down")
        response = web.StreamResponse()
        try:
            call = Call(
                request.method,
                request.rel_url.raw_path_qs,
                end_to_end(request.headers),
                await self._bodies.read(request),
                _LEGS.get(request.headers.get(calls.LEG, "")),
                request.headers.get(calls.TRANSFER_ID, ""),
                dp_rank,
            )
            with await self._engine.send(call) as reply:
                if not reply.is_stream:
                    answer = await reply.whole()
                    return web.Response(
                        status=answer.status, headers=answer.headers, body=answer.body
                    )
                response.headers.update(reply.headers)
                if reply.parses_reasoning:
                    response.headers[calls.PARSES_REASONING] = "1"
                await response.prepare(request)
                while chunk := await reply.read():
                    await response.write(chunk)
        except ApiError as error:
            if error.retry_after:  # We have no room for the body now, which its client must hear.
                full = error.answer(Route(request.method, request.path))
                return web.Response(status=full.status, headers=full.headers, body=full.body)
            return _failure(error.status, error.message)
        except Unavailable:
            return _failure(503, "its engine is down")
        except InstanceLost:
            if not response.prepared:
                return _failure(503, "its engine died", delivered=True)
            # Break the connection, or the gateway would take the stream for complete.
            if request.transport:
                request.transport.close()
        except ConnectionError:
            log.debug("a gateway left in the middle of a leg")
        return response


def _dp_rank(request: web.Request) -> int | None:
    try:
        return int(request.headers[calls.DP_RANK])
    except (KeyError, ValueError):
        return None


def _failure(status: int, cause: str, *, delivered: bool = False) -> web.Response:
    headers = {calls.FAILURE: cause} | ({} if delivered else {calls.UNDELIVERED: "1"})
    return web.Response(status=status, headers=headers, text=cause)
