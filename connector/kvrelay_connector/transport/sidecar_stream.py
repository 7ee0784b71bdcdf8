"""The connector's stream to its sidecar, kept on a thread of its own.

That thread runs gRPC's asyncio API, which sleeps until there is something to do. The blocking
API polls, on three threads, for as long as a stream is open.
"""

import asyncio
import logging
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
from kvrelay_core.background import LoopThread
from kvrelay_core.credentials import Token
from kvrelay_core.frames import Outbox, unpack
from kvrelay_core.rpc import CHANNEL_OPTIONS
from kvrelay_core.timing import Timings

logger = logging.getLogger("vllm.kvrelay")

_RETRY_SECONDS = 1.0


@dataclass(frozen=True, slots=True)
class Received:
    time: float
    command: Command


class SidecarLink:
    """Never blocks the engine's thread, and keeps the heartbeat going through its longest step."""

    def __init__(
        self,
        target: str,
        token: Token,
        engine: Engine,
        holdings: Callable[[], Holdings],
        residency: CachedKeys | None = None,
        tell_workers: Callable[[Command], None] = lambda _: None,
    ) -> None:
        """An engine that caches no prefixes has no `residency`. `tell_workers` takes the
        commands that should not wait for a step. It runs on the link's thread, and must not block.
        """
        self.timings = Timings()
        self.attached = False
        self._target = target
        self._token = token
        self._engine = engine
        self._holdings = holdings
        self._residency = residency
        self._tell_workers = tell_workers
        self._inbox: deque[Received] = deque()
        self._outbox: Outbox[AttachRequest]
        self._next_beat: asyncio.TimerHandle | None = None
        self._thread = LoopThread("kvrelay-link", self._keep_attached())
        self._loop = self._thread.loop
        self._thread.start()

    # For the engine's thread.

    def send(self, reports: Sequence[Report]) -> None:
        if self.attached and (reports or (self._residency and self._residency.has_news)):
            self._loop.call_soon_threadsafe(self._enqueue, reports)

    def receive(self) -> Iterator[Received]:
        while self._inbox:
            yield self._inbox.popleft()

    def close(self) -> None:
        self._thread.cancel(_RETRY_SECONDS)

    # On the link's thread.

    async def _keep_attached(self) -> None:
        async with grpc.aio.insecure_channel(self._target, CHANNEL_OPTIONS) as channel:
            stub = ConnectorServiceStub(channel)
            while True:
                stream = stub.Attach(metadata=self._token.metadata, wait_for_ready=True)
                # On a task of its own: a stream that gRPC cancels would cancel its reader too.
                await asyncio.gather(self._converse(stream), return_exceptions=True)
                stream.cancel()
                logger.warning("No sidecar at %s: %s", self._target, await stream.details())
                await asyncio.sleep(_RETRY_SECONDS)

    async def _converse(
        self, stream: grpc.aio.StreamStreamCall[AttachRequest, AttachResponse]
    ) -> None:
        self._outbox = Outbox(AttachRequest)
        self._outbox.post(AttachRequest(engine=self._engine, reads_batches=True))
        writer = asyncio.create_task(self._outbox.write_to(stream.write))
        try:
            async for frame in stream:
                self.attached = True
                for response in unpack(frame):
                    self._hear(response)
        finally:
            self.attached = False
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    def _hear(self, response: AttachResponse) -> None:
        if response.HasField("timing"):
            self.timings = Timings.from_proto(response.timing)
            self._outbox.batching = response.reads_batches
            self._beat()
        elif response.HasField("command"):
            self._dispatch(response.command)

    def _dispatch(self, command: Command) -> None:
        """An idle engine takes no step, so what must reach one cannot wait in its inbox."""
        match command.WhichOneof("kind"):
            case "resync" if self._residency:
                self._enqueue([Report(cache=self._residency.take_update(complete=True))])
            case "resync":
                pass
            case "warm" | "disconnect":
                self._tell_workers(command)
            case "pull_order" if _continues_an_attempt(command.pull_order):
                # The copy in the inbox is the one that counts. The other only saves time.
                self._inbox.append(Received(time.monotonic(), command))
                self._tell_workers(command)
            case _:
                self._inbox.append(Received(time.monotonic(), command))

    def _beat(self) -> None:
        if self._next_beat:
            self._next_beat.cancel()
        if self.attached:
            self._next_beat = self._loop.call_later(self.timings.heartbeat_interval, self._beat)
            holdings = self._holdings()
            if self._residency:
                self._residency.spot_check()
                holdings.cache_sequence = self._residency.sequence
            self._enqueue([Report(holdings=holdings)])

    def _enqueue(self, reports: Sequence[Report]) -> None:
        if self._residency and self._residency.has_news:
            reports = [*reports, Report(cache=self._residency.take_update())]
        for report in reports:
            self._outbox.post(AttachRequest(report=report))


def _continues_an_attempt(order: PullOrder) -> bool:
    """An attempt's first order starts at token 0, and only a step can take it to the workers."""
    return bool(order.chunks and order.chunks[0].start_token)
