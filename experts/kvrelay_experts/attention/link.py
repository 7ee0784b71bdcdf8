"""A rank's stream to its sidecar, on a thread of its own: an idle engine never steps, and a
waiting one cannot."""

import asyncio
import contextlib
import logging

import grpc

from kvrelay.v1.experts_pb2 import ExpertNeed, FollowRequest, FollowResponse
from kvrelay.v1.experts_pb2_grpc import ExpertServiceStub
from kvrelay_core.background import LoopThread
from kvrelay_core.credentials import Token
from kvrelay_core.rpc import CHANNEL_OPTIONS
from kvrelay_experts.attention.pool import Pool

logger = logging.getLogger("vllm.kvrelay")

_RETRY_SECONDS = 1.0
_REPORT_SECONDS = 1.0

_Stream = grpc.aio.StreamStreamCall[FollowRequest, FollowResponse]


class SidecarLink:
    def __init__(self, target: str, token: Token, need: ExpertNeed, pool: Pool) -> None:
        self._target = target
        self._token = token
        self._need = need
        self._pool = pool
        self._news = asyncio.Event()
        self._thread = LoopThread("kvrelay-experts", self._keep_following())
        pool.on_outage_change = self._wake
        self._thread.start()

    def close(self) -> None:
        self._thread.cancel(_RETRY_SECONDS)

    def _wake(self) -> None:
        self._thread.loop.call_soon_threadsafe(self._news.set)

    async def _keep_following(self) -> None:
        async with grpc.aio.insecure_channel(self._target, CHANNEL_OPTIONS) as channel:
            stub = ExpertServiceStub(channel)
            while True:
                stream = stub.Follow(metadata=self._token.metadata, wait_for_ready=True)
                # On a task of its own: a stream that gRPC cancels would cancel its reader too.
                await asyncio.gather(self._follow(stream), return_exceptions=True)
                stream.cancel()
                logger.warning(
                    "No map of FFN workers from %s: %s", self._target, await stream.details()
                )
                await asyncio.sleep(_RETRY_SECONDS)

    async def _follow(self, stream: _Stream) -> None:
        writer = asyncio.create_task(self._report(stream))
        try:
            async for response in stream:
                # It waits for the calls in flight, and reports must not.
                await asyncio.to_thread(self._pool.update, response.map)
        finally:
            writer.cancel()
            await asyncio.gather(writer, return_exceptions=True)

    async def _report(self, stream: _Stream) -> None:
        told = None
        while True:
            self._news.clear()
            outage, usage = self._pool.outage, self._pool.take_usage()
            if outage != told or usage.ByteSize():
                await stream.write(FollowRequest(need=self._need, outage=outage, usage=usage))
                told = outage
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), _REPORT_SECONDS)
