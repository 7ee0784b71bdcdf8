"""Finds the leader among a cluster's control planes."""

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
from kvrelay_core.rpc import open_channel

_AWAIT_TERM_SECONDS = 25.0
"""A control plane answers AwaitTerm within 20 s, so a longer silence calls for a new connection."""
_RETRY_SECONDS, _REFUSED_SECONDS = 0.2, 5.0
_LOST = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Leaders:
    """Chooses which control plane to try next, and tracks the highest term that any has led in."""

    def __init__(self, addresses: Sequence[Address], credentials: ClusterCredentials) -> None:
        self.term = 0
        """The highest term seen. It never decreases, and a leader of a lower one is refused."""
        self.addresses = addresses
        self._credentials = credentials
        self._next_index = 0
        self._referral: Address | None = None
        """A leader that is not among `addresses`, to be tried once before them."""
        self._term_changed = asyncio.Event()

    @property
    def to_watch(self) -> Sequence[Address]:
        """The control planes to `watch`. One that is alone has no successor, and is not watched."""
        return self.addresses if len(self.addresses) > 1 else ()

    def refer_to(self, leader: str) -> None:
        """Note the leader that a standby has named, which may be newer than our list of them."""
        with suppress(SetupError):
            if (address := Address.parse(leader)) not in self.addresses:
                self._referral = address

    def next_address(self) -> Address:
        referral, self._referral = self._referral, None
        if referral:
            return referral
        address = self.addresses[self._next_index % len(self.addresses)]
        self._next_index += 1
        return address

    def observe_term(self, term: int) -> None:
        if term > self.term:
            self.term = term
            self._term_changed.set()
            self._term_changed = asyncio.Event()

    async def watch(self, address: Address, on_new_leader: Callable[[Address], None]) -> NoReturn:
        """Each time that `address` leads in a new term, try it next and call `on_new_leader`."""
        while True:
            try:
                async with open_channel(str(address), self._credentials.tls) as channel:
                    while True:
                        if (term := await self._await_term(channel)) > self.term:
                            self.observe_term(term)
                            self._next_index, self._referral = self.addresses.index(address), None
                            on_new_leader(address)
            except grpc.aio.AioRpcError as error:
                await asyncio.sleep(_RETRY_SECONDS if error.code() in _LOST else _REFUSED_SECONDS)

    async def _await_term(self, channel: grpc.aio.Channel) -> int:
        """Long-poll the control plane for a term above ours in which it leads.

        If our own term changes first, this returns 0, so that the caller asks again with the new
        term. That is how a deposed leader learns that it has been replaced.
        """
        call = ClusterServiceStub(channel).AwaitTerm(
            AwaitTermRequest(after=self.term),
            metadata=self._credentials.token.metadata,
            timeout=_AWAIT_TERM_SECONDS,
            wait_for_ready=True,
        )
        answer = await first_of(call, self._term_changed.wait())
        return answer.term if isinstance(answer, AwaitTermResponse) else 0
