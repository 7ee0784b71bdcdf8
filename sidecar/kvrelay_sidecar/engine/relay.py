"""Relays between the connector and the control plane, and stands in when there is none."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable

import grpc

from kvrelay.v1.connector_pb2 import (
    Abandon,
    AttachRequest,
    AttachResponse,
    Command,
    PoolUsage,
    Release,
    Renewal,
    Report,
)
from kvrelay_core.frames import Outbox, unpack
from kvrelay_sidecar.engine.journal import Journal
from kvrelay_sidecar.engine.status import Instance

# A frozen connector reads nothing. Holdings make up for a dropped command once it thaws.
_MAX_QUEUED_COMMANDS = 100_000
# One for a leader's loss to be noticed, and one for the next leader to be found.
_SILENCES_JOURNALLED = 2


class ConnectorRelay:
    def __init__(self, instance: Instance, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a connector comes or goes."""
        self.instance = instance
        self.usage: PoolUsage | None = None
        self._on_change = on_change
        self._upstream: Callable[[Report], None] | None = None
        self._outbox: Outbox[AttachResponse] | None = None
        self._reader: asyncio.Task[None] | None = None
        self._leases: set[str] = set()
        self._loads: set[str] = set()
        self._cache_sequence = 0
        self._journal = Journal()
        self._standing_in = False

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
        if command.HasField("release"):
            self._leases.discard(command.release.lease_id)
            self._journal.forget(command.release.lease_id)
        self._send(AttachResponse(command=command))

    def relay_to(self, upstream: Callable[[Report], None] | None) -> None:
        """Say where reports go. With nowhere, nobody will order a pull or a release, so we do."""
        self._upstream, self._standing_in = upstream, False
        if upstream is None:
            self._dismiss(list(self._leases), list(self._loads))

    def stand_in(self) -> None:
        """Renew all that the connector holds until `relay_to`, since a new leader is expected."""
        self._standing_in = True
        self._renew()

    def replay(self) -> Iterable[Report]:
        """What a new leader needs in order to carry on the transfers that were kept open."""
        return self._journal.replay(time.monotonic())

    async def _read(self, requests: AsyncIterator[AttachRequest]) -> None:
        async for frame in requests:
            for request in unpack(frame):
                self._handle(request.report)

    def _handle(self, report: Report) -> None:
        leases: Iterable[str] = ()
        loads: Iterable[str] = ()
        self._journal.record(now := time.monotonic(), report)
        match report.WhichOneof("kind"):
            case "holdings":
                leases, loads = report.holdings.lease_ids, report.holdings.load_progress
                self._leases, self._loads = set(), set()
                self.instance.connector_heard()
                kept = _SILENCES_JOURNALLED * self.instance.timings.silence_timeout
                self._journal.forget_before(now - kept)
                news = (report.holdings.usage, report.holdings.cache_sequence)
                if not (leases or loads) and news == (self.usage, self._cache_sequence):
                    return  # Nothing to renew and no news. The sidecar has its own heartbeat.
                self.usage, self._cache_sequence = news
            case "usage":
                self.usage = report.usage
            case "chunk_announced":
                leases = [report.chunk_announced.lease_id]
            case "lease_ended":
                self._leases.discard(report.lease_ended.lease_id)
            case "load_waiting":
                loads = [report.load_waiting.transfer_id]
            case "load_finished":
                self._loads.discard(report.load_finished.transfer_id)
        self._leases.update(leases)
        self._loads.update(loads)
        if self._upstream and self.instance.is_up:
            self._upstream(report)
            if self._standing_in and report.HasField("holdings"):
                self._renew()
        else:
            self._dismiss(leases, loads)

    def _renew(self) -> None:
        if self._leases or self._loads:
            self.command(Command(renewal=Renewal(lease_ids=self._leases, transfer_ids=self._loads)))

    def _dismiss(self, leases: Iterable[str], loads: Iterable[str]) -> None:
        for lease_id in leases:
            self.command(Command(release=Release(lease_id=lease_id)))
        for transfer_id in loads:
            self.command(Command(abandon=Abandon(transfer_id=transfer_id)))

    def _send(self, response: AttachResponse) -> None:
        if self._outbox is not None and len(self._outbox) < _MAX_QUEUED_COMMANDS:
            self._outbox.post(response)

    def _forget(self) -> None:
        self._outbox = self._reader = self.usage = None
        self._leases, self._loads, self._journal = set(), set(), Journal()
