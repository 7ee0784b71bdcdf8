"""Legs between sidecars: the listener that takes them, and the client that sends them."""

import asyncio
import logging
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

from aiohttp import web
from aiohttp.typedefs import Handler
from google.protobuf.message import DecodeError
from msgspec.structs import replace

from kvrelay.v1.cluster_pb2 import InstanceStatus, Peer
from kvrelay_core.credentials import Token
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.api.routes import ENGINE_ROUTES
from kvrelay_sidecar.connections import Connections, Reply
from kvrelay_sidecar.directory import Directory
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.instance import Instance
from kvrelay_sidecar.intake import read_body
from kvrelay_sidecar.lookout import GivesUp, Lookout
from kvrelay_sidecar.wire import DP_RANK, Call, InstanceLost, Leg, Unreachable, end_to_end

log = logging.getLogger(__name__)

STATUS_PATH = "/kvrelay/status"
LEG = "x-kvrelay-leg"
TRANSFER_ID = "x-kvrelay-transfer-id"
PARSES_REASONING = "x-kvrelay-parses-reasoning"
FAILURE = "x-kvrelay-failure"
"""Marks a response as the sidecar's, so that it is never taken for the engine's."""

_LEGS: dict[str, Leg] = {"prefill": "prefill", "decode": "decode"}
# A leg is its client's body plus a ticket and, when a stream resumes, its tokens.
_LEG_ALLOWANCE_BYTES = 16 << 20
# Longer than a gateway with no other choice waits for us, under the default policy.
_DEAD_GATEWAY_SECONDS = 60.0


class PeerServer:
    def __init__(
        self,
        ranks: Mapping[int, Instance],
        engine: EngineClient,
        token: Token,
        max_body_bytes: int,
    ) -> None:
        self._ranks = ranks
        self._engine = engine
        self._token = token
        self._max_body_bytes = max_body_bytes + _LEG_ALLOWANCE_BYTES

    def application(self) -> web.Application:
        @web.middleware
        async def members_only(request: web.Request, handler: Handler) -> web.StreamResponse:
            if not self._token.admits_bearer(request.headers.get("authorization", "")):
                return _failure(401, "it refused our cluster token or API key")
            return await handler(request)

        app = web.Application(middlewares=[members_only])
        app.router.add_get(STATUS_PATH, self._status)
        for route in ENGINE_ROUTES:
            app.router.add_route(route.method, route.path, self._take_leg)
        return app

    async def _status(self, request: web.Request) -> web.Response:
        if instance := self._ranks.get(_dp_rank(request) or 0):
            return web.Response(body=instance.status.SerializeToString())
        return _failure(503, "its engine has no such data-parallel rank")

    async def _take_leg(self, request: web.Request) -> web.StreamResponse:
        """A gateway that is cut off cannot hang up, and the engine would go on for nobody."""
        if (transport := request.transport) is None:
            return _failure(503, "the gateway has left")
        lookout = Lookout(
            transport, lambda silence: silence > _DEAD_GATEWAY_SECONDS, lambda _: transport.abort()
        )
        try:
            return await self._relay(request)
        finally:
            lookout.stop()

    async def _relay(self, request: web.Request) -> web.StreamResponse:
        dp_rank = _dp_rank(request)
        if not _is_up(self._ranks, dp_rank):
            return _failure(503, "its engine is down")
        response = web.StreamResponse()
        try:
            call = Call(
                request.method,
                request.rel_url.raw_path_qs,
                end_to_end(request.headers),
                await read_body(request, self._max_body_bytes),
                _LEGS.get(request.headers.get(LEG, "")),
                request.headers.get(TRANSFER_ID, ""),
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
                    response.headers[PARSES_REASONING] = "1"
                await response.prepare(request)
                while chunk := await reply.read():
                    await response.write(chunk)
        except ApiError as error:
            return _failure(error.status, error.message)
        except InstanceLost:
            if not response.prepared:
                return _failure(503, "its engine is down")
            # A stream that ended in good order would pass for a whole one.
            if request.transport:
                request.transport.close()
        except ConnectionError:
            log.debug("a gateway left in the middle of a leg")
        return response


def _dp_rank(request: web.Request) -> int | None:
    try:
        return int(request.headers[DP_RANK])
    except (KeyError, ValueError):
        return None


def _is_up(ranks: Mapping[int, Instance], dp_rank: int | None) -> bool:
    instance = ranks.get(dp_rank or 0)
    return instance is not None and instance.is_up


def _for(peer: Peer, call: Call) -> Call:
    return replace(call, dp_rank=peer.dp_rank) if peer.HasField("dp_rank") else call


def _failure(status: int, cause: str) -> web.Response:
    return web.Response(status=status, headers={FAILURE: cause}, text=cause)


class Engines:
    """Reaches any instance's engine: our own directly, and the others through their sidecars."""

    def __init__(
        self,
        directory: Directory,
        ranks: Mapping[int, Instance],
        own: EngineClient,
        connections: Connections,
        token: Token,
    ) -> None:
        self._directory = directory
        self._ranks = ranks
        self._instance = ranks[0]
        self._own = own
        self._connections = connections
        self._authorization = dict(token.metadata)

    def send(
        self, instance_id: str, call: Call, gives_up: GivesUp | None = None
    ) -> Awaitable[Reply]:
        """A host that is cut off is given up after `silence_timeout`, or when `gives_up` says."""
        peer = self._directory.get(instance_id)
        if peer is None:
            raise InstanceLost("it has left the cluster")
        if not self._directory.is_own(instance_id):
            return self._send_remote(peer, call, gives_up or self._is_too_long)
        if not _is_up(self._ranks, peer.dp_rank):
            raise InstanceLost("its engine is down")
        return self._own.send(_for(peer, call))

    async def probe_unvouched(self) -> NoReturn:
        """Keep a frozen peer from hanging a request when no control plane would tell us, and
        find out when a path that was cut works again."""
        probes: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                await self._instance.sleep(self._instance.pulse.heartbeat_interval)
                probes = {name: probe for name, probe in probes.items() if not probe.done()}
                for peer in self._directory.unvouched():
                    if peer.id not in probes:
                        probes[peer.id] = asyncio.create_task(self._probe(peer))
        finally:
            for probe in probes.values():
                probe.cancel()

    async def _probe(self, peer: Peer) -> None:
        with suppress(InstanceLost, TimeoutError, DecodeError):
            async with asyncio.timeout(self._instance.pulse.silence_timeout):
                with await self._send_remote(peer, Call("GET", STATUS_PATH)) as reply:
                    status = InstanceStatus.FromString((await reply.whole()).body)
            self._directory.observe(peer.id, status)
            return
        self._directory.suspect(peer.id)

    def _call_ended(self, instance_id: str, error: BaseException | None) -> None:
        if isinstance(error, Unreachable):
            self._directory.note_path(instance_id, works=False)

    def _is_too_long(self, silence: float) -> bool:
        return silence >= self._instance.pulse.silence_timeout

    async def _send_remote(self, peer: Peer, call: Call, gives_up: GivesUp | None = None) -> Reply:
        headers = self._authorization | {LEG: call.leg or "", TRANSFER_ID: call.transfer_id}
        try:
            reply = await self._connections.send(peer.peer_url, _for(peer, call), headers, gives_up)
        except InstanceLost as lost:
            self._call_ended(peer.id, lost)
            raise
        self._directory.note_path(peer.id, works=True)
        reply.on_exit = partial(self._call_ended, peer.id)
        if cause := reply.raw_headers.get(FAILURE):
            with reply:
                raise InstanceLost(cause)
        reply.parses_reasoning = PARSES_REASONING in reply.raw_headers
        return reply
