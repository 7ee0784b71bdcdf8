"""Serves a connector's stream, and carries out what `RelayState` decides about its messages."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable

import grpc
from google.protobuf.duration_pb2 import Duration

from kvrelay.v1.connector_pb2 import (
    AttachRequest,
    AttachResponse,
    Command,
    Conversation,
    NextConversation,
    PoolUsage,
    Report,
)
from kvrelay_core.frames import Outbox, unpack
from kvrelay_core.timing import seconds
from kvrelay_sidecar.engine.relay_state import Effect, RelayState
from kvrelay_sidecar.engine.status import Instance

_MAX_QUEUED_COMMANDS = 100_000
"""A frozen connector reads nothing, so later commands are dropped. Once it runs again, its next
Holdings report lets the control plane make up for them."""


class ConnectorRelay:
    """The sidecar's end of the stream to the connector of one data-parallel rank."""

    def __init__(self, instance: Instance, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a connector comes or goes."""
        self.instance = instance
        self._on_change = on_change
        self._upstream: Callable[[Report], None] = lambda _: None
        self._outbox: Outbox[AttachResponse] | None = None
        self._reader: asyncio.Task[None] | None = None
        self._state = RelayState()
        self._conversation: asyncio.Future[Conversation] | None = None

    @property
    def usage(self) -> PoolUsage | None:
        return self._state.usage

    def latest(self) -> list[Report]:
        return self._state.latest()

    async def serve(
        self,
        first: AttachRequest,
        requests: AsyncIterator[AttachRequest],
        context: grpc.aio.ServicerContext[AttachRequest, AttachResponse],
    ) -> None:
        # The newest stream wins: a restarted engine can attach before we see the old one end.
        if self._reader:
            self._reader.cancel()
        self._forget()
        self._outbox = outbox = Outbox(AttachResponse)
        outbox.batching = first.reads_batches
        self._reader = reader = asyncio.create_task(self._read(requests))
        writer = asyncio.create_task(outbox.write_to(context.write))
        self.instance.connector_attached(first.engine)
        self._on_change()
        self.send_timing()
        try:
            await asyncio.wait([reader, writer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if self._reader is reader:
                self._forget()
                self.instance.connector_detached()
                self._on_change()
            reader.cancel()
            writer.cancel()
            await asyncio.gather(reader, writer, return_exceptions=True)

    def send_timing(self) -> None:
        self._send(AttachResponse(timing=self.instance.timings.to_proto(), reads_batches=True))

    def command(self, command: Command) -> None:
        self._send(AttachResponse(command=self._state.command(command)))

    async def next_conversation(self, max_age: Duration) -> Conversation:
        """Ask the connector for one. It is empty if there is none, or if the connector is gone."""
        if self._outbox is None:
            return Conversation()
        self._conversation = asyncio.get_running_loop().create_future()
        self.command(Command(next_conversation=NextConversation(max_age=max_age)))
        return await self._conversation

    def relay_to(self, upstream: Callable[[Report], None]) -> None:
        """A control plane has been joined, and `upstream` sends a report to it."""
        self._upstream = upstream
        self._state.control_joined()

    def control_lost(self, *, expects_successor: bool) -> None:
        self._perform(self._state.control_lost(expects_successor=expects_successor))

    def replay(self) -> Iterable[Report]:
        """The reports that a new leader needs to carry on the transfers that were kept open."""
        return self._state.journal.replay(time.monotonic())

    async def _read(self, requests: AsyncIterator[AttachRequest]) -> None:
        instance, state = self.instance, self._state
        async for frame in requests:
            now = time.monotonic()
            for request in unpack(frame):
                if (report := request.report).HasField("holdings"):
                    instance.connector_heard(seconds(report.holdings.step_age))
                elif report.HasField("conversation"):
                    self._give(report.conversation)
                    continue
                self._perform(state.report(now, report, instance.timings, is_up=instance.is_up))

    def _perform(self, effects: list[Effect]) -> None:
        for effect in effects:
            if isinstance(effect, Report):
                self._upstream(effect)
            else:
                self._send(AttachResponse(command=effect))

    def _send(self, response: AttachResponse) -> None:
        if self._outbox is not None and len(self._outbox) < _MAX_QUEUED_COMMANDS:
            self._outbox.post(response)

    def _give(self, conversation: Conversation) -> None:
        if self._conversation and not self._conversation.done():
            self._conversation.set_result(conversation)

    def _forget(self) -> None:
        self._give(Conversation())
        self._outbox = self._reader = None
        self._state.connector_gone()
