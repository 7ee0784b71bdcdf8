"""Which control plane to try next, and the highest term that any has led in."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack

import grpc

from kvrelay.v1.cluster_pb2 import AwaitTermRequest
from kvrelay.v1.cluster_pb2_grpc import ClusterServiceStub
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.rpc import CHANNEL_OPTIONS

# Asking afresh is what finds out that a silent connection leads nowhere.
_ASK_FOR_SECONDS = 30.0
_REST_SECONDS = 0.5


class Leaders:
    def __init__(self, addresses: Sequence[Address], credentials: ClusterCredentials) -> None:
        self.term = 0
        self.addresses = addresses
        self._credentials = credentials
        self._turn = 0

    def next_address(self) -> Address:
        address = self.addresses[self._turn % len(self.addresses)]
        self._turn += 1
        return address

    def channel(self, address: Address) -> grpc.aio.Channel:
        if tls := self._credentials.tls:
            return grpc.aio.secure_channel(str(address), tls.grpc_client(), CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(str(address), CHANNEL_OPTIONS)

    async def watch(self, on_new_leader: Callable[[Address], None]) -> None:
        """Hear of each new term from the control plane that leads in it, which is tried next."""
        async with AsyncExitStack() as stack:
            channels = [await stack.enter_async_context(self.channel(a)) for a in self.addresses]
            while True:
                # All are asked again after each answer, which tells a deposed leader the news.
                asking = [asyncio.create_task(self._await_term(channel)) for channel in channels]
                try:
                    done, _ = await asyncio.wait(asking, return_when=asyncio.FIRST_COMPLETED)
                finally:
                    for task in asking:
                        task.cancel()
                term, turn = max((task.result(), asking.index(task)) for task in done)
                if term > self.term:
                    self.term, self._turn = term, turn
                    on_new_leader(self.addresses[turn])

    async def _await_term(self, channel: grpc.aio.Channel) -> int:
        """A later term than ours, or 0 when it is time to ask again."""
        try:
            answer = await ClusterServiceStub(channel).AwaitTerm(
                AwaitTermRequest(after=self.term),
                metadata=self._credentials.token.metadata,
                timeout=_ASK_FOR_SECONDS,
                wait_for_ready=True,
            )
        except grpc.aio.AioRpcError:
            await asyncio.sleep(_REST_SECONDS)
            return 0
        return answer.term
