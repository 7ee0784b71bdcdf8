"""A control plane that keeps a directory, and otherwise says what a test tells it to."""

import asyncio
import itertools

import grpc

from kvrelay.v1 import LEADER_TRAILER
from kvrelay.v1.cluster_pb2 import (
    AwaitTermResponse,
    Directory,
    Heartbeat,
    JoinResponse,
    Pairing,
    Peer,
    PrefillLeg,
    Refusal,
    RefusalReason,
    Settings,
)
from kvrelay.v1.cluster_pb2_grpc import (
    ClusterServiceServicer,
    add_ClusterServiceServicer_to_server,
)
from kvrelay.v1.types_pb2 import InstanceState, Role
from kvrelay_core.timing import Timings, duration


class FakeControl(ClusterServiceServicer):
    def __init__(self, token, tls, silence, stall):
        self.peers = {}
        self.received = []
        self.frozen = False
        self.answer = self.pair
        """Gives the answer to a PairRequest, or None for no answer."""
        self.greeting = None
        """A message for each sidecar that joins."""
        self.refers_to = None
        """The leader's address, if this one stands by."""
        self.port = 0
        self._token, self._tls = token, tls
        self._outboxes = {}
        self._numbers = itertools.count(1)
        self._settings = Settings(
            timing=Timings.for_silence(silence).to_proto(),
            queue_timeout=duration(60),
            stall_timeout=duration(stall),
            max_attempts=3,
            share_caches=True,
        )

    async def start(self):
        self._server = grpc.aio.server()
        add_ClusterServiceServicer_to_server(self, self._server)
        address = f"127.0.0.1:{self.port}"
        if self._tls:
            self.port = self._server.add_secure_port(address, self._tls.grpc_server())
        else:
            self.port = self._server.add_insecure_port(address)
        await self._server.start()

    async def stop(self):
        await self._server.stop(None)
        self.peers.clear()

    def lead(self, term):
        self._settings.term = term

    def got(self, kind, sender=None):
        return [
            getattr(message, kind)
            for name, message in self.received
            if message.HasField(kind) and sender in (None, name)
        ]

    def tell(self, name, **kind):
        self._outboxes[name].put_nowait(JoinResponse(**kind))

    def broadcast(self, **kind):
        for name in self._outboxes:
            self.tell(name, **kind)

    def change(self, name, **fields):
        for field, value in fields.items():
            setattr(self.peers[name], field, value)
        self.broadcast(directory=Directory(peers=[self.peers[name]]))

    def configure(self, **settings):
        self._settings.MergeFrom(Settings(**settings))
        self.broadcast(settings=self._settings)

    def set_silence(self, seconds, **timings):
        self._settings.timing.CopyFrom(Timings.for_silence(seconds, **timings).to_proto())
        self.broadcast(settings=self._settings)

    def leg(self, request_id, prefill, transfer_id=None):
        number = next(self._numbers)
        return PrefillLeg(
            request_id=request_id,
            transfer_id=transfer_id or f"transfer-{number}",
            prefill=prefill,
            lease_id=f"lease-{number}",
            read_token=f"secret-{number}",
        )

    def loan(self, request_id, lender):
        leg = self.leg(request_id, lender)
        leg.cached_only, leg.alignment = True, 16
        return leg

    def pair(self, request):
        """The first fit instance of each role, by name. A move borrows from its holder."""
        known = [
            peer
            for _, peer in sorted(self.peers.items())
            if request.model in ("", *(model.name for model in peer.models))
        ]
        ready = [peer for peer in known if peer.state == InstanceState.INSTANCE_STATE_READY]
        prefills = [peer.id for peer in ready if peer.role == Role.ROLE_PREFILL]
        decodes = [peer.id for peer in ready if peer.id not in (*prefills, *request.avoid)]
        if not decodes:
            reason = RefusalReason.Value(
                "REFUSAL_REASON_UNAVAILABLE" if known else "REFUSAL_REASON_UNKNOWN_MODEL"
            )
            return Refusal(request_id=request.request_id, reason=reason, detail="nobody")
        pairing = Pairing(request_id=request.request_id, decode=decodes[0])
        if request.HasField("move"):
            pairing.prefill.CopyFrom(self.loan(request.request_id, request.move.holder))
        elif request.local_reason or not prefills:
            pairing.local_reason = request.local_reason or "no_prefill"
        else:
            pairing.prefill.CopyFrom(self.leg(request.request_id, prefills[0]))
        return pairing

    async def AwaitTerm(self, request, _):
        while self._settings.term <= request.after:
            await asyncio.sleep(0.01)
        return AwaitTermResponse(term=self._settings.term)

    async def Join(self, requests, context):
        offered = dict(context.invocation_metadata()).get("authorization", "")
        if not self._token.admits_bearer(offered):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong token")
        if self.refers_to:
            await anext(aiter(requests))
            await context.abort(
                grpc.StatusCode.UNAVAILABLE, "", ((LEADER_TRAILER, self.refers_to),)
            )
        outbox = asyncio.Queue()
        reader = asyncio.create_task(self._read(requests, outbox))
        try:
            while True:
                yield await outbox.get()
        finally:
            reader.cancel()

    async def _read(self, requests, outbox):
        name = None
        async for message in requests:
            if self.frozen:
                continue
            name = name or message.register.instance_id
            self.received.append((name, message))
            match message.WhichOneof("kind"):
                case "register":
                    register = message.register
                    self.peers[name] = Peer(id=name, peer_url=register.peer_url, role=register.role)
                    self._set_status(name, register.status)
                    self._outboxes[name] = outbox
                    self.tell(name, settings=self._settings)
                    self.tell(name, directory=Directory(complete=True, peers=self.peers.values()))
                    if self.greeting:
                        self.tell(name, **self.greeting)
                case "status":
                    self._set_status(name, message.status)
                case "quarantine":
                    self.broadcast(quarantine=message.quarantine)
                case "heartbeat":
                    self.tell(name, heartbeat=Heartbeat())
                case "pair" if answer := self.answer(message.pair):
                    self.tell(name, **{type(answer).__name__.lower(): answer})

    def _set_status(self, name, status):
        del self.peers[name].models[:]
        self.peers[name].models.extend(status.models)
        self.change(name, state=status.state, incarnation=status.engine.incarnation)
