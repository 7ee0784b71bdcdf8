"""Which control plane to try next, and the highest term that any has led in."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import grpc

from kvrelay.v1.cluster_pb2 import AwaitTermRequest, AwaitTermResponse
from kvrelay.v1.cluster_pb2_grpc import ClusterServiceStub
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.errors import SetupError
from kvrelay_core.races import first_of
from kvrelay_core.rpc import CHANNEL_OPTIONS

# A control plane answers within 20 s, so a longer silence calls for a new connection.
_PATIENCE_SECONDS = 25.0
_REST_SECONDS, _REFUSED_SECONDS = 0.2, 5.0
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Leaders:
    def __init__(self, addresses: Sequence[Address], credentials: ClusterCredentials) -> None:
        self.term = 0
        self.addresses = addresses
        self._credentials = credentials
        self._turn = 0
        self._referral: Address | None = None
        self._changed = asyncio.Event()

    @property
    def rivals(self) -> Sequence[Address]:
        """Those to watch. A control plane that is alone can have no successor but itself."""
        return self.addresses if len(self.addresses) > 1 else ()

    def refer_to(self, leader: str) -> None:
        """A standby has named the leader, which may have been added since we were started."""
        with suppress(SetupError):
            if (address := Address.parse(leader)) not in self.addresses:
                self._referral = address

    def next_address(self) -> Address:
        referral, self._referral = self._referral, None
        if referral:
            return referral
        address = self.addresses[self._turn % len(self.addresses)]
        self._turn += 1
        return address

    def channel(self, address: Address) -> grpc.aio.Channel:
        if tls := self._credentials.tls:
            return grpc.aio.secure_channel(str(address), tls.grpc_client(), CHANNEL_OPTIONS)
        return grpc.aio.insecure_channel(str(address), CHANNEL_OPTIONS)

    def hear_of(self, term: int) -> None:
        if term > self.term:
            self.term = term
            self._changed.set()
            self._changed = asyncio.Event()

    async def watch(self, address: Address, on_new_leader: Callable[[Address], None]) -> NoReturn:
        """Hear of each term that this control plane comes to lead in, and then try it next."""
        while True:
            try:
                async with self.channel(address) as channel:
                    while True:
                        if (term := await self._await_term(channel)) > self.term:
                            self.hear_of(term)
                            self._turn, self._referral = self.addresses.index(address), None
                            on_new_leader(address)
            except grpc.aio.AioRpcError as error:
                await asyncio.sleep(_REST_SECONDS if error.code() in _LOST else _REFUSED_SECONDS)

    async def _await_term(self, channel: grpc.aio.Channel) -> int:
        """It returns early if our term changes, since asking again tells a deposed leader so."""
        call = ClusterServiceStub(channel).AwaitTerm(
            AwaitTermRequest(after=self.term),
            metadata=self._credentials.token.metadata,
            timeout=_PATIENCE_SECONDS,
            wait_for_ready=True,
        )
        answer = await first_of(call, self._changed.wait())
        return answer.term if isinstance(answer, AwaitTermResponse) else 0
