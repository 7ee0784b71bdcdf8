"""Relays between the connector and the control plane, and stands in when there is none."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable

import grpc

from kvrelay.v1.connector_pb2 import (
    Abandon,
    AttachRequest,
    AttachResponse,
    Command,
    PoolUsage,
    Release,
    Report,
)
from kvrelay.v1.connector_pb2_grpc import ConnectorServiceServicer
from kvrelay_core.credentials import Token
from kvrelay_sidecar.engine.instance import Instance

log = logging.getLogger(__name__)

# A frozen connector reads nothing. Holdings make up for a dropped command once it thaws.
_MAX_QUEUED_COMMANDS = 100_000


class ConnectorRelay(ConnectorServiceServicer):
    def __init__(self, instance: Instance, token: Token) -> None:
        self.usage: PoolUsage | None = None
        self._instance = instance
        self._token = token
        self._upstream: Callable[[Report], None] | None = None
        self._outbox: asyncio.Queue[AttachResponse] | None = None
        self._reader: asyncio.Task[None] | None = None
        self._leases: set[str] = set()
        self._loads: set[str] = set()

    async def Attach(  # type: ignore[override]
        self,
        request_iterator: AsyncIterator[AttachRequest],
        context: grpc.aio.ServicerContext[AttachRequest, AttachResponse],
    ) -> None:
        authorization = dict(context.invocation_metadata() or ()).get("authorization", "")
        if not self._token.admits_bearer(str(authorization)):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "wrong or missing cluster token")
        requests = aiter(request_iterator)
        first = await anext(requests, None)
        if first is None or not first.HasField("engine"):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Engine must come first")

        # The newest stream wins: a restarted engine can attach before we see the old one end.
        if self._reader:
            self._reader.cancel()
        self._forget()
        self._outbox = outbox = asyncio.Queue[AttachResponse](_MAX_QUEUED_COMMANDS)
        self._reader = reader = asyncio.create_task(self._read(requests))
        writer = asyncio.create_task(self._write(outbox, context))
        self._instance.connector_attached(first.engine)
        self.send_timing()
        try:
            await asyncio.wait([reader, writer], return_when=asyncio.FIRST_COMPLETED)
        finally:
            if self._reader is reader:
                self._forget()
                self._instance.connector_detached()
            reader.cancel()
            writer.cancel()
            await asyncio.gather(reader, writer, return_exceptions=True)

    def send_timing(self) -> None:
        self._send(AttachResponse(timing=self._instance.pulse.to_proto()))

    def command(self, command: Command) -> None:
        if command.HasField("release"):
            self._leases.discard(command.release.lease_id)
        self._send(AttachResponse(command=command))

    def relay_to(self, upstream: Callable[[Report], None] | None) -> None:
        """Say where reports go. With nowhere, nobody will order a pull or a release, so we do."""
        self._upstream = upstream
        if upstream is None:
            self._dismiss(list(self._leases), list(self._loads))

    async def _read(self, requests: AsyncIterator[AttachRequest]) -> None:
        async for request in requests:
            self._handle(request.report)

    @staticmethod
    async def _write(
        outbox: asyncio.Queue[AttachResponse],
        context: grpc.aio.ServicerContext[AttachRequest, AttachResponse],
    ) -> None:
        while True:
            await context.write(await outbox.get())

    def _handle(self, report: Report) -> None:
        leases: Iterable[str] = ()
        loads: Iterable[str] = ()
        match report.WhichOneof("kind"):
            case "holdings":
                leases, loads = report.holdings.lease_ids, report.holdings.load_progress
                self._leases, self._loads = set(), set()
                self._instance.connector_heard()
                if not (leases or loads) and report.holdings.usage == self.usage:
                    return  # Nothing to renew and no news. The sidecar has its own heartbeat.
                self.usage = report.holdings.usage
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
        if self._upstream and self._instance.is_up:
            self._upstream(report)
        else:
            self._dismiss(leases, loads)

    def _dismiss(self, leases: Iterable[str], loads: Iterable[str]) -> None:
        for lease_id in leases:
            self.command(Command(release=Release(lease_id=lease_id)))
        for transfer_id in loads:
            self.command(Command(abandon=Abandon(transfer_id=transfer_id)))

    def _send(self, response: AttachResponse) -> None:
        if self._outbox and not self._outbox.full():
            self._outbox.put_nowait(response)

    def _forget(self) -> None:
        self._outbox = self._reader = self.usage = None
        self._leases, self._loads = set(), set()
