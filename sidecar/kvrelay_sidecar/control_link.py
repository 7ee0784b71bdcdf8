"""The stream to the control plane: opened again for ever, and given up when it falls silent."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from typing import NoReturn, Protocol

import grpc

from kvrelay.v1.cluster_pb2 import Heartbeat, JoinRequest, JoinResponse, Register, Settings
from kvrelay.v1.cluster_pb2_grpc import ClusterServiceStub
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.rpc import CHANNEL_OPTIONS
from kvrelay_core.timing import Pulse, duration

log = logging.getLogger(__name__)

_FIRST_DELAY = 0.05
_MAX_DELAY = 1.0
_REFUSALS = (
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.UNAUTHENTICATED,
)


class Member(Protocol):
    """The side of the stream that has something to say."""

    def registration(self) -> Register: ...
    def heartbeat(self) -> Heartbeat: ...
    def receive(self, message: JoinResponse) -> None: ...
    def control_lost(self) -> None: ...


class ControlLink:
    def __init__(self, addresses: Sequence[Address], credentials: ClusterCredentials) -> None:
        self.joined = False
        self.refused = False
        """Whether a control plane has turned this sidecar away since it was last a member."""
        self.pulse = Pulse()
        self.settings = Settings(
            queue_timeout=duration(60), stall_timeout=duration(30), max_attempts=3
        )
        """The control plane's last word, or until it has spoken, these."""
        self._addresses = addresses
        self._credentials = credentials
        self._outbox: asyncio.Queue[JoinRequest] | None = None
        self._next_beat: asyncio.TimerHandle | None = None

    def send(self, message: JoinRequest) -> None:
        """Queue a message behind the registration. With no stream, the next one stands for it."""
        if self._outbox:
            self._outbox.put_nowait(message)

    async def run(self, member: Member) -> NoReturn:
        delay = _FIRST_DELAY
        logged: dict[Address, str] = {}
        addresses = itertools.cycle(self._addresses)
        while True:
            address = next(addresses)
            problem = await self._join(address, member)
            if self.joined:
                self.joined = False
                delay = _FIRST_DELAY
                logged.clear()
                member.control_lost()
            if logged.get(address) != problem:
                logged[address] = problem
                log.warning("no control plane at %s: %s", address, problem)
            await asyncio.sleep(delay / len(self._addresses))
            delay = min(delay * 2, _MAX_DELAY)

    async def _join(self, address: Address, member: Member) -> str:
        """Be a member for as long as possible, and say what ended it."""
        async with self._channel(address) as channel:
            stream = ClusterServiceStub(channel).Join(metadata=self._credentials.token.metadata)
            self._outbox = outbox = asyncio.Queue[JoinRequest]()
            self.send(JoinRequest(register=member.registration()))
            writer = asyncio.create_task(self._write(stream, outbox))
            try:
                await self._read(stream, address, member)
            except TimeoutError:
                return f"it has said nothing for {self.pulse.silence_timeout:g} s"
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.UNAVAILABLE:
                    return "it cannot be reached"
                self.refused |= error.code() in _REFUSALS
                return f"{error.code().name}: {error.details()}"
            finally:
                self._outbox = None
                self._stop_beating()
                writer.cancel()
                await asyncio.gather(writer, return_exceptions=True)
        return "it ended the stream"

    async def _read(
        self,
        stream: grpc.aio.StreamStreamCall[JoinRequest, JoinResponse],
        address: Address,
        member: Member,
    ) -> None:
        loop = asyncio.get_running_loop()
        async with asyncio.timeout(self.pulse.silence_timeout) as silence:
            async for message in stream:
                if message.HasField("settings"):
                    self.settings = message.settings
                    self.pulse = Pulse.from_proto(message.settings.timing)
                    self._beat(member)
                elif message.directory.complete and not self.joined:
                    # Not before now: a pairing is of no use without the directory.
                    self.joined, self.refused = True, False
                    log.info("joined the control plane at %s", address)
                silence.reschedule(loop.time() + self.pulse.silence_timeout)
                member.receive(message)

    @staticmethod
    async def _write(
        stream: grpc.aio.StreamStreamCall[JoinRequest, JoinResponse],
        outbox: asyncio.Queue[JoinRequest],
    ) -> NoReturn:
        while True:
            await stream.write(await outbox.get())

    def _beat(self, member: Member) -> None:
        self._stop_beating()
        self.send(JoinRequest(heartbeat=member.heartbeat()))
        loop = asyncio.get_running_loop()
        self._next_beat = loop.call_later(self.pulse.heartbeat_interval, self._beat, member)

    def _stop_beating(self) -> None:
        if self._next_beat:
            self._next_beat.cancel()

    def _channel(self, address: Address) -> grpc.aio.Channel:
        if tls := self._credentials.tls:
            return grpc.aio.secure_channel(str(address), tls.grpc_client(), CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(str(address), CHANNEL_OPTIONS)
