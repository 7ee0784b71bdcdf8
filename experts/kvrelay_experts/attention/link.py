"""An attention rank's stream to its sidecar."""

import asyncio
import contextlib

import grpc

from kvrelay.v1.experts_pb2 import ExpertNeed, FollowRequest, FollowResponse
from kvrelay.v1.experts_pb2_grpc import ExpertServiceStub
from kvrelay_core.credentials import Token
from kvrelay_core.sidecar_stream import SidecarStream
from kvrelay_experts.attention.ffn_client import FfnClient

_REPORT_SECONDS = 1.0

_Stream = grpc.aio.StreamStreamCall[FollowRequest, FollowResponse]


class ExpertMapLink(SidecarStream[_Stream]):
    """Gives the client each new map of FFN workers, and tells the sidecar which layers this rank
    needs, how many calls it has made, and whether it has an outage."""

    def __init__(self, target: str, token: Token, need: ExpertNeed, client: FfnClient) -> None:
        self._token = token
        self._need = need
        self._client = client
        self._outage_changed = asyncio.Event()
        client.on_outage_change = self._wake
        super().__init__(target, "kvrelay-experts", "No map of FFN workers from")

    def _wake(self) -> None:
        self._thread.loop.call_soon_threadsafe(self._outage_changed.set)

    def _open(self, channel: grpc.aio.Channel) -> _Stream:
        return ExpertServiceStub(channel).Follow(metadata=self._token.metadata, wait_for_ready=True)

    async def _read(self, stream: _Stream) -> None:
        async for response in stream:
            # An update waits for the calls in flight, which must not hold up this loop's reports.
            await asyncio.to_thread(self._client.update, response.map)

    async def _write(self, stream: _Stream) -> None:
        reported_outage = None
        while True:
            self._outage_changed.clear()
            outage, usage = self._client.outage, self._client.take_usage()
            if outage != reported_outage or usage.ByteSize():
                await stream.write(FollowRequest(need=self._need, outage=outage, usage=usage))
                reported_outage = outage
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._outage_changed.wait(), _REPORT_SECONDS)
