"""The connector's stream to its sidecar: reports go up, and commands come down."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import grpc

from kvrelay.v1.connector_pb2 import (
    AttachRequest,
    AttachResponse,
    Command,
    Holdings,
    PullOrder,
    Report,
)
from kvrelay.v1.connector_pb2_grpc import ConnectorServiceStub
from kvrelay.v1.types_pb2 import Engine
from kvrelay_connector.state.cached_keys import CachedKeys
from kvrelay_core.credentials import Token
from kvrelay_core.frames import Outbox, unpack
from kvrelay_core.sidecar_stream import SidecarStream
from kvrelay_core.timing import Timings

_Stream = grpc.aio.StreamStreamCall[AttachRequest, AttachResponse]


@dataclass(frozen=True, slots=True)
class Received:
    """A command, with the monotonic time at which it arrived."""

    time: float
    command: Command


class SidecarLink(SidecarStream[_Stream]):
    """Carries the scheduler's reports and commands without ever blocking the engine's thread.

    Heartbeats are sent from the link's own thread, so they continue through the longest step.
    """

    def __init__(
        self,
        target: str,
        token: Token,
        engine: Engine,
        holdings: Callable[[], Holdings],
        cached_keys: CachedKeys | None = None,
        obey_at_once: Callable[[Command], Report | None] = lambda _: None,
    ) -> None:
        """`cached_keys` is None for an engine without prefix caching.

        `obey_at_once` takes the commands that should not wait for the engine's next step, and
        returns any answer. It is called on the link's thread, and must not block.
        """
        self.timings = Timings()
        self.attached = False
        """Whether the sidecar has answered on this stream. Until it has, reports are dropped."""
        self._token = token
        self._engine = engine
        self._holdings = holdings
        self._cached_keys = cached_keys
        self._obey_at_once = obey_at_once
        self._inbox: deque[Received] = deque()
        self._outbox: Outbox[AttachRequest]
        self._next_heartbeat: asyncio.TimerHandle | None = None
        super().__init__(target, "kvrelay-link", "No sidecar at")

    # For the engine's thread.

    def send(self, reports: Sequence[Report]) -> None:
        if self.attached and (reports or (self._cached_keys and self._cached_keys.has_news)):
            self._thread.loop.call_soon_threadsafe(self._enqueue, reports)

    def receive(self) -> Iterator[Received]:
        while self._inbox:
            yield self._inbox.popleft()

    # On the link's thread.

    def _open(self, channel: grpc.aio.Channel) -> _Stream:
        stub = ConnectorServiceStub(channel)
        return stub.Attach(metadata=self._token.metadata, wait_for_ready=True)

    async def _write(self, stream: _Stream) -> None:
        self._outbox = Outbox(AttachRequest)
        self._outbox.post(AttachRequest(engine=self._engine, reads_batches=True))
        await self._outbox.write_to(stream.write)

    async def _read(self, stream: _Stream) -> None:
        try:
            async for frame in stream:
                self.attached = True
                for response in unpack(frame):
                    self._handle(response)
        finally:
            self.attached = False

    def _handle(self, response: AttachResponse) -> None:
        if response.HasField("timing"):
            self.timings = Timings.from_proto(response.timing)
            self._outbox.batching = response.reads_batches
            self._send_heartbeat()
        elif response.HasField("command"):
            self._dispatch(response.command)

    def _dispatch(self, command: Command) -> None:
        """Queue a command for the engine's next step.

        An idle engine takes no steps, so commands that it too must obey are handled at once.
        """
        match command.WhichOneof("kind"):
            case "resync" if self._cached_keys:
                self._enqueue([Report(cache=self._cached_keys.take_update(complete=True))])
            case "resync":
                pass
            case "warm" | "disconnect" | "answer_keys" | "next_conversation":
                answer = self._obey_at_once(command)
                self._enqueue([answer] if answer else [])
            case "pull_order" if _continues_an_attempt(command.pull_order):
                # The scheduler's copy is authoritative. The workers' copy only starts them early.
                self._inbox.append(Received(time.monotonic(), command))
                self._obey_at_once(command)
            case _:
                self._inbox.append(Received(time.monotonic(), command))

    def _send_heartbeat(self) -> None:
        if self._next_heartbeat:
            self._next_heartbeat.cancel()
        if self.attached:
            interval = self.timings.heartbeat_interval
            self._next_heartbeat = self._thread.loop.call_later(interval, self._send_heartbeat)
            holdings = self._holdings()
            if self._cached_keys:
                self._cached_keys.spot_check()
                holdings.cache_sequence = self._cached_keys.sequence
            self._enqueue([Report(holdings=holdings)])

    def _enqueue(self, reports: Sequence[Report]) -> None:
        if self._cached_keys and self._cached_keys.has_news:
            reports = [*reports, Report(cache=self._cached_keys.take_update())]
        for report in reports:
            self._outbox.post(AttachRequest(report=report))


def _continues_an_attempt(order: PullOrder) -> bool:
    """Whether the order is for a later chunk, which workers may take ahead of the scheduler.

    An attempt's first order starts at token 0, and only a step can take that to the workers.
    """
    return bool(order.chunks and order.chunks[0].start_token)
