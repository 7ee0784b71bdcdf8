"""A gRPC stream from an engine's process to its sidecar, which is reopened whenever it ends."""

import asyncio
import logging
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

import grpc

from kvrelay_core.background import LoopThread
from kvrelay_core.rpc import open_channel

logger = logging.getLogger("vllm.kvrelay")

_RETRY_SECONDS = 1.0

Stream = TypeVar("Stream", bound=grpc.aio.Call)


class SidecarStream(ABC, Generic[Stream]):
    """Keeps one bidirectional call open. A subclass says which call, and what travels on it.

    The stream has a thread of its own, because an idle engine takes no steps and a busy one may
    not finish its step for a long time. That thread uses gRPC's asyncio API, which sleeps until
    there is something to do. The blocking API polls, on three threads, while a stream is open.
    """

    def __init__(self, target: str, thread_name: str, lost_warning: str) -> None:
        """Start the thread, so a subclass must call this last.

        `lost_warning` is logged whenever the stream ends, followed by the target and the cause.
        """
        self._thread = LoopThread(thread_name, self._keep_open(target, lost_warning))
        self._thread.start()

    def close(self) -> None:
        self._thread.cancel(_RETRY_SECONDS)

    @abstractmethod
    def _open(self, channel: grpc.aio.Channel) -> Stream:
        """Begin the call, which should wait for the sidecar to be ready."""

    @abstractmethod
    async def _write(self, stream: Stream) -> None:
        """Send messages until cancelled, which happens when `_read` ends."""

    @abstractmethod
    async def _read(self, stream: Stream) -> None:
        """Handle the sidecar's messages until the stream ends."""

    async def _keep_open(self, target: str, lost_warning: str) -> None:
        async with open_channel(target) as channel:
            while True:
                stream = self._open(channel)
                writer = asyncio.create_task(self._write(stream))
                try:
                    # The reader gets its own task, since gRPC cancels a cancelled stream's reader.
                    await asyncio.gather(self._read(stream), return_exceptions=True)
                finally:
                    writer.cancel()
                    await asyncio.gather(writer, return_exceptions=True)
                stream.cancel()
                logger.warning("%s %s: %s", lost_warning, target, await stream.details())
                await asyncio.sleep(_RETRY_SECONDS)
