"""The stream to the leader: opened again for ever, and given up when it is silent or deposed."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import NoReturn, Protocol

import grpc

from kvrelay.v1 import LEADER_TRAILER, OLDEST_PROTOCOL_VERSION, PROTOCOL_VERSION
from kvrelay.v1.cluster_pb2 import Heartbeat, JoinRequest, JoinResponse, Register, Settings
from kvrelay.v1.cluster_pb2_grpc import ClusterServiceStub
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.frames import Outbox, unpack
from kvrelay_core.leaders import Leaders
from kvrelay_core.timing import Timings, duration, seconds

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

    def control_lost(self) -> None:
        """The stream has ended. If the link `expects_successor` and none comes, this is called
        once more."""


class _Deposed(Exception):
    """The stream's term is over."""


class ControlLink:
    def __init__(self, addresses: Sequence[Address], credentials: ClusterCredentials) -> None:
        self.joined = False
        self.refused = False
        """Whether a control plane has turned this sidecar away since it was last a member."""
        self.expects_successor = False
        """Whether a leader was lost a moment ago, so that transfers stay open for the next."""
        self.leaders = Leaders(addresses, credentials)
        self.timings = Timings()
        self.settings = Settings(
            queue_timeout=duration(60), stall_timeout=duration(30), max_attempts=3
        )
        """The control plane's last word, or until it has spoken, these."""
        self.awaiting: set[str] = set()
        """The gateway's requests that wait for a pairing, or for their transfer to end."""
        self._credentials = credentials
        self._outbox: Outbox[JoinRequest] | None = None
        self._next_beat: asyncio.TimerHandle | None = None
        self._new_leader = asyncio.Event()
        self._hang_up: Callable[[Address], None] = lambda _: None

    def send(self, message: JoinRequest) -> None:
        """Queue a message behind the registration. With no stream, the next one stands for it."""
        if self._outbox is not None:
            self._outbox.post(message, urgent=is_urgent(message))

    async def run(self, member: Member) -> NoReturn:
        watches = [self.leaders.watch(address, self._follow) for address in self.leaders.rivals]
        tasks = list(map(asyncio.create_task, watches))
        try:
            await self._keep_joining(member)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_joining(self, member: Member) -> NoReturn:
        delay, lost_at = _FIRST_DELAY, 0.0
        logged: dict[Address, str] = {}
        while True:
            self._new_leader.clear()
            address = self.leaders.next_address()
            problem, silent = await self._join(address, member)
            if (task := asyncio.current_task()) and task.cancelling():
                # gRPC reports a call that has just failed in place of a cancellation that meets it.
                raise asyncio.CancelledError
            if self.joined:
                self.joined, delay, lost_at = False, _FIRST_DELAY, time.monotonic()
                logged.clear()
                # After a whole silence, a successor would have spoken up by now.
                self.expects_successor = bool(self.settings.term) and not silent
                member.control_lost()
            elif (
                self.expects_successor and time.monotonic() - lost_at > self.timings.silence_timeout
            ):
                # Only between attempts, since a Register that is on its way says otherwise.
                self.expects_successor = False
                member.control_lost()
            if logged.get(address) != problem:
                logged[address] = problem
                log.warning("no control plane at %s: %s", address, problem)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._new_leader.wait(), delay / len(self.leaders.addresses))
            delay = min(delay * 2, _MAX_DELAY)

    def _follow(self, leader: Address) -> None:
        self._new_leader.set()
        self._hang_up(leader)

    async def _join(self, address: Address, member: Member) -> tuple[str, bool]:
        """Be a member for as long as possible. Say what ended it, and whether that was silence."""
        async with self.leaders.channel(address) as channel:
            stream = ClusterServiceStub(channel).Join(metadata=self._credentials.token.metadata)
            self._outbox = outbox = Outbox(JoinRequest)
            first = JoinRequest(register=member.registration())
            first.register.reads_batches, first.register.term = True, self.leaders.term
            first.register.protocol_version = OLDEST_PROTOCOL_VERSION
            first.register.newest_protocol_version = PROTOCOL_VERSION
            self.send(first)
            writer = asyncio.create_task(outbox.write_to(partial(self._write, stream, outbox)))
            try:
                await self._read(stream, outbox, address, member)
            except (_Deposed, TimeoutError) as error:
                if isinstance(error, _Deposed) or self._new_leader.is_set():
                    return f"another leads in term {self.leaders.term}", False
                return f"it has said nothing for {self.timings.silence_timeout:g} s", True
            except grpc.aio.AioRpcError as error:
                return self._take_refusal(error), False
            finally:
                self._hang_up = lambda _: None
                self._outbox = None
                self._stop_beating()
                writer.cancel()
                await asyncio.gather(writer, return_exceptions=True)
        return "it ended the stream", False

    def _take_refusal(self, error: grpc.aio.AioRpcError) -> str:
        self.refused |= error.code() in _REFUSALS
        if error.code() is not grpc.StatusCode.UNAVAILABLE:
            return f"{error.code().name}: {error.details()}"
        leader = dict(tuple(error.trailing_metadata() or ())).get(LEADER_TRAILER)
        if leader is None:
            return "it cannot be reached"
        self.leaders.refer_to(str(leader))
        return "it stands by"

    async def _read(
        self,
        stream: grpc.aio.StreamStreamCall[JoinRequest, JoinResponse],
        outbox: Outbox[JoinRequest],
        address: Address,
        member: Member,
    ) -> None:
        loop = asyncio.get_running_loop()
        deadline, term = loop.time() + self.timings.silence_timeout, 0

        def hang_up(leader: Address) -> None:
            if leader == address and not term:
                self._new_leader.clear()
            elif not silence.expired():
                silence.reschedule(loop.time())

        async with asyncio.timeout_at(deadline) as silence:
            self._hang_up = hang_up
            async for frame in stream:
                if self._new_leader.is_set():
                    raise _Deposed
                for message in unpack(frame):
                    match message.WhichOneof("kind"):
                        case "batching":
                            outbox.batching, outbox.linger = True, seconds(message.batching.linger)
                            continue
                        case "settings":
                            if 0 < (term := message.settings.term) < self.leaders.term:
                                raise _Deposed
                            self.leaders.hear_of(term)
                            self.settings = message.settings
                            self.timings = Timings.from_proto(message.settings.timing)
                            self._beat(member)
                        case "directory" if message.directory.complete and not self.joined:
                            # Not before now: a pairing is of no use without the directory.
                            self.joined, self.refused, self.expects_successor = True, False, False
                            log.info("joined the control plane at %s", address)
                    member.receive(message)
                # Moving a timer costs more than most messages do, so it moves in steps, and
                # errs on the side of patience.
                due, step = (
                    loop.time() + self.timings.silence_timeout,
                    self.timings.silence_timeout / 16,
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
        self._next_beat = loop.call_later(self.timings.heartbeat_interval, self._beat, member)

    def _stop_beating(self) -> None:
        if self._next_beat:
            self._next_beat.cancel()
