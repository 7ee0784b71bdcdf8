"""A bounded queue in front of a stream whose reader may be slow, or frozen."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import grpc

Message = TypeVar("Message")

CAPACITY = 10_000


@dataclass(frozen=True, slots=True)
class Status:
    code: grpc.StatusCode
    details: str


class Mailbox(Generic[Message]):
    """Posting never waits. A reader that falls `CAPACITY` messages behind loses its stream."""

    def __init__(self) -> None:
        self._messages: deque[Message] = deque()
        self._posted = asyncio.Event()
        self._closed: asyncio.Future[Status] = asyncio.get_running_loop().create_future()

    def post(self, message: Message) -> None:
        if len(self._messages) >= CAPACITY:
            self.close(grpc.StatusCode.RESOURCE_EXHAUSTED, f"fell {CAPACITY} messages behind")
        elif not self._closed.done():
            self._messages.append(message)
            self._posted.set()

    def close(self, code: grpc.StatusCode, details: str = "") -> None:
        if not self._closed.done():
            self._closed.set_result(Status(code, details))
            self._messages.clear()

    async def deliver(self, write: Callable[[Message], Awaitable[None]]) -> Status:
        """Write messages until the mailbox is closed, even if that finds a write stuck."""
        writer = asyncio.create_task(self._write_all(write))
        try:
            return await self._closed
        finally:
            writer.cancel()

    async def _write_all(self, write: Callable[[Message], Awaitable[None]]) -> None:
        try:
            while await self._posted.wait():
                self._posted.clear()
                while self._messages:
                    await write(self._messages.popleft())
        except (grpc.aio.BaseError, grpc.aio.InternalError):
            self.close(grpc.StatusCode.UNAVAILABLE, "the stream broke")
