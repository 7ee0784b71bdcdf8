"""Sends legs to engines, and probes the peers that are unlisted or unreachable."""

import asyncio
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from functools import partial
from typing import NoReturn

from google.protobuf.message import DecodeError
from msgspec.structs import replace

from kvrelay.v1.cluster_pb2 import InstanceStatus, Peer
from kvrelay_core.credentials import Token
from kvrelay_sidecar.api import calls
from kvrelay_sidecar.api.calls import Call, InstanceLost, Unavailable, Unreachable
from kvrelay_sidecar.cluster.directory import Directory
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.status import Instance, is_up
from kvrelay_sidecar.http.client import Connections, Reply
from kvrelay_sidecar.http.dead_peers import GivesUp


class LegClient:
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
        self._token = token

    def send(
        self, instance_id: str, call: Call, gives_up: GivesUp | None = None
    ) -> Awaitable[Reply]:
        """A host that stops acknowledging is given up when `gives_up` says, by default after
        `silence_timeout`."""
        peer = self._directory.get(instance_id)
        if peer is None:
            raise Unavailable("it has left the cluster")
        if peer.HasField("dp_rank"):
            call = replace(call, dp_rank=peer.dp_rank)
        if not self._directory.is_own(instance_id):
            return self._send_remote(peer, call, gives_up or self._is_too_long)
        if not is_up(self._ranks, peer.dp_rank):
            raise Unavailable("its engine is down")
        return self._own.send(call)

    async def probe_peers(self) -> NoReturn:
        """Ask peers for their status at every heartbeat.

        This keeps a frozen peer from hanging a request when no control plane would report it, and
        finds out when a broken network path works again.
        """
        probes: dict[str, asyncio.Task[None]] = {}
        try:
            while True:
                await self._instance.sleep(self._instance.timings.heartbeat_interval)
                probes = {name: probe for name, probe in probes.items() if not probe.done()}
                for peer in self._directory.to_probe():
                    if peer.id not in probes:
                        probes[peer.id] = asyncio.create_task(self._probe(peer))
        finally:
            for probe in probes.values():
                probe.cancel()

    async def _probe(self, peer: Peer) -> None:
        dp_rank = peer.dp_rank if peer.HasField("dp_rank") else None
        call = Call("GET", calls.STATUS_PATH, dp_rank=dp_rank)
        with suppress(InstanceLost, TimeoutError, DecodeError):
            async with asyncio.timeout(self._instance.timings.silence_timeout):
                with await self._send_remote(peer, call) as reply:
                    status = InstanceStatus.FromString((await reply.whole()).body)
            self._directory.observe(peer.id, status)
            return
        self._directory.suspect(peer.id)

    def _call_ended(self, instance_id: str, error: BaseException | None) -> None:
        if isinstance(error, Unreachable):
            self._directory.note_path(instance_id, works=False)

    def _is_too_long(self, silence: float) -> bool:
        return silence >= self._instance.timings.silence_timeout

    async def _send_remote(self, peer: Peer, call: Call, gives_up: GivesUp | None = None) -> Reply:
        headers = {calls.LEG: call.leg or "", calls.TRANSFER_ID: call.transfer_id}
        headers.update(self._token.metadata)
        try:
            reply = await self._connections.send(peer.peer_url, call, headers, gives_up)
        except InstanceLost as lost:
            self._call_ended(peer.id, lost)
            raise
        self._directory.note_path(peer.id, works=True)
        reply.on_exit = partial(self._call_ended, peer.id)
        if cause := reply.raw_headers.get(calls.FAILURE):
            with reply:
                undelivered = calls.UNDELIVERED in reply.raw_headers
                raise Unavailable(cause) if undelivered else InstanceLost(cause)
        reply.parses_reasoning = calls.PARSES_REASONING in reply.raw_headers
        return reply
