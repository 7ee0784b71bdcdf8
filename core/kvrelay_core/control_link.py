"""The stream from a sidecar or an FFN worker to the leading control plane."""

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
from kvrelay_core.rpc import open_channel, real_error, why_unreachable
from kvrelay_core.timing import Timings, duration, seconds

log = logging.getLogger(__name__)

_FIRST_DELAY = 0.05
_MAX_DELAY = 1.0
_PAUSE_PER_REQUEST = 0.0001
_MIN_PAUSE, _MAX_PAUSE = 0.001, 0.004
_BOOKKEEPING = frozenset(
    {"holdings", "usage", "cache", "load_reserved", "step_times", "progress", "leg_timed"}
)
_REFUSALS = (
    grpc.StatusCode.ALREADY_EXISTS,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.UNAUTHENTICATED,
)
_Stream = grpc.aio.StreamStreamCall[JoinRequest, JoinResponse]


def is_urgent(message: JoinRequest) -> bool:
    """Whether some request waits for this message. Others may be delayed to share a frame."""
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


class LinkHandler(Protocol):
    """The sidecar or FFN worker that a `ControlLink` connects to the control plane."""

    def registration(self) -> Register: ...
    def heartbeat(self) -> Heartbeat: ...
    def receive(self, message: JoinResponse) -> None: ...

    def control_lost(self) -> None:
        """Called when a stream that had joined ends.

        If the link `expects_successor` and no new leader comes, this is called once more.
        """


class _Deposed(Exception):
    """The control plane on this stream has been replaced by a leader of a higher term."""


class ControlLink:
    """Registers with the leader, sends heartbeats, and reconnects for as long as it runs.

    A stream is given up when its control plane falls silent, or another leads in a higher term.
    """

    def __init__(self, addresses: Sequence[Address], credentials: ClusterCredentials) -> None:
        self.joined = False
        """Whether the current stream is registered and has delivered the complete directory."""
        self.refused = False
        """Whether a control plane has rejected the registration since the link was last joined."""
        self.expects_successor = False
        """Whether a leader was lost a moment ago, so that transfers stay open for the next."""
        self.leaders = Leaders(addresses, credentials)
        self.timings = Timings()
        self.settings = Settings(
            queue_timeout=duration(60), stall_timeout=duration(30), max_attempts=3
        )
        """The latest settings from a control plane, or these defaults until one has sent any."""
        self.awaiting: set[str] = set()
        """The gateway's requests that wait for a pairing, or for their transfer to end."""
        self._credentials = credentials
        self._outbox: Outbox[JoinRequest] | None = None
        self._next_heartbeat: asyncio.TimerHandle | None = None
        self._new_leader = asyncio.Event()
        self._leave_old_leader: Callable[[Address], None] = lambda _: None

    def send(self, message: JoinRequest) -> None:
        """Queue a message on the current stream, behind the registration.

        With no stream the message is dropped: the next registration carries the current state.
        """
        if self._outbox is not None:
            self._outbox.post(message, urgent=is_urgent(message))

    async def run(self, handler: LinkHandler) -> NoReturn:
        leaders = self.leaders
        watches = [leaders.watch(address, self._on_new_leader) for address in leaders.to_watch]
        tasks = list(map(asyncio.create_task, watches))
        try:
            await self._keep_joining(handler)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _keep_joining(self, handler: LinkHandler) -> NoReturn:
        delay, lost_at = _FIRST_DELAY, 0.0
        logged: dict[Address, str] = {}
        while True:
            self._new_leader.clear()
            address = self.leaders.next_address()
            problem, silent = await self._join(address, handler)
            if (task := asyncio.current_task()) and task.cancelling():
                # gRPC reports a call that has just failed in place of a cancellation that meets it.
                raise asyncio.CancelledError
            if self.joined:
                self.joined, delay, lost_at = False, _FIRST_DELAY, time.monotonic()
                logged.clear()
                # After a whole silence timeout, any successor would already have announced itself.
                self.expects_successor = bool(self.settings.term) and not silent
                handler.control_lost()
            elif (
                self.expects_successor and time.monotonic() - lost_at > self.timings.silence_timeout
            ):
                # Give up only between attempts: a Register in flight says that transfers are open.
                self.expects_successor = False
                handler.control_lost()
            if logged.get(address) != problem:
                logged[address] = problem
                log.warning("no control plane at %s: %s", address, problem)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._new_leader.wait(), delay / len(self.leaders.addresses))
            delay = min(delay * 2, _MAX_DELAY)

    def _on_new_leader(self, leader: Address) -> None:
        self._new_leader.set()
        self._leave_old_leader(leader)

    async def _join(self, address: Address, handler: LinkHandler) -> tuple[str, bool]:
        """Register at `address`, and serve that stream until it ends.

        Returns why it ended, and whether the cause was the control plane's silence.
        """
        async with open_channel(str(address), self._credentials.tls) as channel:
            metadata = self._credentials.token.metadata
            stream = (join := partial(ClusterServiceStub(channel).Join, metadata=metadata))()
            self._outbox = outbox = Outbox(JoinRequest)
            first = JoinRequest(register=handler.registration())
            first.register.reads_batches, first.register.term = True, self.leaders.term
            first.register.protocol_version = OLDEST_PROTOCOL_VERSION
            first.register.newest_protocol_version = PROTOCOL_VERSION
            self.send(first)
            writer = asyncio.create_task(outbox.write_to(partial(self._write, stream, outbox)))
            try:
                await self._read(stream, outbox, address, handler)
            except (_Deposed, TimeoutError) as error:
                if isinstance(error, _Deposed) or self._new_leader.is_set():
                    return f"another leads in term {self.leaders.term}", False
                return f"it has said nothing for {self.timings.silence_timeout:g} s", True
            except grpc.aio.AioRpcError as error:
                return self._handle_error(await real_error(error, join)), False
            finally:
                self._leave_old_leader = lambda _: None
                self._outbox = None
                self._stop_heartbeats()
                writer.cancel()
                await asyncio.gather(writer, return_exceptions=True)
        return "it ended the stream", False

    def _handle_error(self, error: grpc.aio.AioRpcError) -> str:
        """Note a rejection or a standby's referral, and describe the error for the log."""
        self.refused |= error.code() in _REFUSALS
        if error.code() is not grpc.StatusCode.UNAVAILABLE:
            return f"{error.code().name}: {error.details()}"
        leader = dict(tuple(error.trailing_metadata() or ())).get(LEADER_TRAILER)
        if leader is None:
            return why_unreachable(error, self._credentials.tls) or "it cannot be reached"
        self.leaders.refer_to(str(leader))
        return "it stands by"

    async def _read(
        self, stream: _Stream, outbox: Outbox[JoinRequest], address: Address, handler: LinkHandler
    ) -> None:
        """Pass messages to the handler. Raises TimeoutError if the control plane falls silent."""
        loop = asyncio.get_running_loop()
        deadline, term = loop.time() + self.timings.silence_timeout, 0

        def leave_old_leader(leader: Address) -> None:
            """End this stream, unless it is still connecting to the very leader just announced."""
            if leader == address and not term:
                self._new_leader.clear()
            elif not silence.expired():
                silence.reschedule(loop.time())

        async with asyncio.timeout_at(deadline) as silence:
            self._leave_old_leader = leave_old_leader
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
                            self.leaders.observe_term(term)
                            self.settings = message.settings
                            self.timings = Timings.from_proto(message.settings.timing)
                            self._send_heartbeat(handler)
                        case "directory" if message.directory.complete and not self.joined:
                            # The link joins only here, as a pairing is useless without a directory.
                            self.joined, self.refused, self.expects_successor = True, False, False
                            log.info("joined the control plane at %s", address)
                    handler.receive(message)
                # Moving a timer costs more than handling most messages, so the deadline moves in
                # steps. It may fire one step late, but never early.
                timeout = self.timings.silence_timeout
                due, step = loop.time() + timeout, timeout / 16
                if not due <= deadline <= due + step:
                    silence.reschedule(deadline := due + step)

    async def _write(
        self, stream: _Stream, outbox: Outbox[JoinRequest], frame: JoinRequest
    ) -> None:
        """Write a frame and, under load, pause so that more messages share the next one.

        gRPC accepts frames faster than a busy control plane reads them, so batches never fill by
        themselves. With many requests waiting, the pause is a small part of any one's wait.
        """
        await stream.write(frame)
        pause = min(len(self.awaiting) * _PAUSE_PER_REQUEST, _MAX_PAUSE)
        if outbox.batching and pause >= _MIN_PAUSE:
            await asyncio.sleep(pause)

    def _send_heartbeat(self, handler: LinkHandler) -> None:
        self._stop_heartbeats()
        self.send(JoinRequest(heartbeat=handler.heartbeat()))
        loop, interval = asyncio.get_running_loop(), self.timings.heartbeat_interval
        self._next_heartbeat = loop.call_later(interval, self._send_heartbeat, handler)

    def _stop_heartbeats(self) -> None:
        if self._next_heartbeat:
            self._next_heartbeat.cancel()
