"""A bounded queue in front of a stream whose reader may be slow, or frozen."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import grpc

from kvrelay_core.frames import Envelope, Outbox

CAPACITY = 10_000


@dataclass(frozen=True, slots=True)
class Status:
    """The gRPC status with which a stream ends."""

    code: grpc.StatusCode
    details: str


class BoundedOutbox(Outbox[Envelope]):
    """An outbox that ends its stream when the reader falls `CAPACITY` messages behind."""

    def __init__(self, envelope: type[Envelope]) -> None:
        super().__init__(envelope)
        self._closed: asyncio.Future[Status] = self._loop.create_future()

    def post_encoded(self, encoded: bytes, *, urgent: bool = True) -> None:
        if len(self._encoded) >= CAPACITY:
            self.close(grpc.StatusCode.RESOURCE_EXHAUSTED, f"fell {CAPACITY} messages behind")
        elif not self._closed.done():
            super().post_encoded(encoded, urgent=urgent)

    def close(self, code: grpc.StatusCode, details: str = "") -> None:
        if not self._closed.done():
            self._closed.set_result(Status(code, details))
            self.clear()

    async def deliver(self, write: Callable[[Envelope], Awaitable[None]]) -> Status:
        """Write messages until the outbox is closed. Closing it also abandons a stuck write."""
        writer = asyncio.create_task(self._write_until_broken(write))
        try:
            return await self._closed
        finally:
            writer.cancel()

    async def _write_until_broken(self, write: Callable[[Envelope], Awaitable[None]]) -> None:
        try:
            await self.write_to(write)
        except (grpc.aio.BaseError, grpc.aio.InternalError):
            self.close(grpc.StatusCode.UNAVAILABLE, "the stream broke")
