"""The stream to the control plane: opened again for ever, and given up when it falls silent."""

import asyncio
import itertools
import logging
from collections.abc import Sequence
from functools import partial
from http import HTTPStatus
from typing import NoReturn, Protocol

import grpc

from kvrelay.v1.cluster_pb2 import Heartbeat, JoinRequest, JoinResponse, Register, Settings
from kvrelay.v1.cluster_pb2_grpc import ClusterServiceStub
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.frames import Outbox, unpack
from kvrelay_core.rpc import CHANNEL_OPTIONS
from kvrelay_core.timing import Pulse, duration, seconds

log = logging.getLogger(__name__)

_FIRST_DELAY = 0.05
_MAX_DELAY = 1.0
_REST_PER_REQUEST = 0.0001
_MIN_REST, _MAX_REST = 0.001, 0.004
_BOOKKEEPING = frozenset({"holdings", "usage", "cache", "load_reserved"})
_REFUSALS = (
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.UNAUTHENTICATED,
)


def is_urgent(message: JoinRequest) -> bool:
    """Whether some request waits for this message. The others may linger, to share a frame."""
    match message.WhichOneof("kind"):
        case "heartbeat":
            return False
        case "report":
            return message.report.WhichOneof("kind") not in _BOOKKEEPING
        case "prefill_finished":
            return message.prefill_finished.status != HTTPStatus.OK
        case "request_finished":
            return not message.request_finished.answered
    return True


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
        self.awaiting: set[str] = set()
        """The gateway's requests that wait for a pairing, or for their transfer to end."""
        self._addresses = addresses
        self._credentials = credentials
        self._outbox: Outbox[JoinRequest] | None = None
        self._next_beat: asyncio.TimerHandle | None = None

    def send(self, message: JoinRequest) -> None:
        """Queue a message behind the registration. With no stream, the next one stands for it."""
        if self._outbox is not None:
            self._outbox.post(message, urgent=is_urgent(message))

    async def run(self, member: Member) -> NoReturn:
        delay = _FIRST_DELAY
        logged: dict[Address, str] = {}
        addresses = itertools.cycle(self._addresses)
        while True:
            address = next(addresses)
            problem = await self._join(address, member)
            if (task := asyncio.current_task()) and task.cancelling():
                # gRPC reports a call that has just failed in place of a cancellation that meets it.
                raise asyncio.CancelledError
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
            self._outbox = outbox = Outbox(JoinRequest)
            first = JoinRequest(register=member.registration())
            first.register.reads_batches = True
            self.send(first)
            writer = asyncio.create_task(outbox.write_to(partial(self._write, stream, outbox)))
            try:
                await self._read(stream, outbox, address, member)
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
        outbox: Outbox[JoinRequest],
        address: Address,
        member: Member,
    ) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + self.pulse.silence_timeout
        async with asyncio.timeout_at(deadline) as silence:
            async for frame in stream:
                for message in unpack(frame):
                    match message.WhichOneof("kind"):
                        case "batching":
                            outbox.batching, outbox.linger = True, seconds(message.batching.linger)
                            continue
                        case "settings":
                            self.settings = message.settings
                            self.pulse = Pulse.from_proto(message.settings.timing)
                            self._beat(member)
                        case "directory" if message.directory.complete and not self.joined:
                            # Not before now: a pairing is of no use without the directory.
                            self.joined, self.refused = True, False
                            log.info("joined the control plane at %s", address)
                    member.receive(message)
                # Moving a timer costs more than most messages do, so it moves in steps, and
                # errs on the side of patience.
                due, step = (
                    loop.time() + self.pulse.silence_timeout,
                    self.pulse.silence_timeout / 16,
                )
                if not due <= deadline <= due + step:
                    silence.reschedule(deadline := due + step)

    async def _write(
        self,
        stream: grpc.aio.StreamStreamCall[JoinRequest, JoinResponse],
        outbox: Outbox[JoinRequest],
        frame: JoinRequest,
    ) -> None:
        await stream.write(frame)
        # gRPC takes frames faster than a busy reader does, so by themselves they never fill up.
        # A rest fills them, and with many requests ahead it is a small part of anyone's wait.
        rest = min(len(self.awaiting) * _REST_PER_REQUEST, _MAX_REST)
        if outbox.batching and rest >= _MIN_REST:
            await asyncio.sleep(rest)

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
