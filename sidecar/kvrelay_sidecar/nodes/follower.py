"""Another node's side of its link: it runs its part of the engine for as long as the head says."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

import grpc

from kvrelay.v1.experts_pb2 import FollowRequest, FollowResponse
from kvrelay.v1.experts_pb2_grpc import ExpertServiceServicer, ExpertServiceStub
from kvrelay.v1.nodes_pb2 import LinkRequest, LinkResponse
from kvrelay.v1.nodes_pb2_grpc import NodeServiceStub
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.errors import SetupError
from kvrelay_core.races import first_of
from kvrelay_core.rpc import CHANNEL_OPTIONS
from kvrelay_sidecar.engine.auth import require
from kvrelay_sidecar.engine.supervisor import Ending
from kvrelay_sidecar.nodes.link import LOST_SECONDS, Terms

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_FAREWELL_SECONDS = 3.0
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED)


class Follower(ExpertServiceServicer):
    def __init__(self, terms: Terms, credentials: ClusterCredentials) -> None:
        self.is_up = False
        """Whether the head says that this life of the engine has come up."""
        self.has_been_ready = False
        self._terms = terms
        self._token = credentials.token
        self._channel = (
            grpc.aio.secure_channel(str(terms.head), credentials.tls.grpc_client(), CHANNEL_OPTIONS)
            if credentials.tls
            else grpc.aio.insecure_channel(str(terms.head), CHANNEL_OPTIONS)
        )
        self._link: asyncio.Task[str] | None = None
        self._run = asyncio.Event()
        self._answer = LinkRequest()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._hang_up()
        await self._channel.close()

    async def leave(self) -> None:
        """Ask the head to drain the instance, and wait until it has."""
        self._answer.leaving = True
        if self._link and self._run.is_set():
            await asyncio.wait([self._link])

    # For the supervisor.

    async def assemble(self) -> None:
        logged = ""
        while True:
            self._run.clear()
            self._answer = LinkRequest(leaving=self._answer.leaving)
            self._link = link = asyncio.create_task(self._keep_link())
            await first_of(asyncio.wait([link]), self._run.wait())
            if not link.done():
                return
            if (problem := link.result()) != logged:
                logged = problem
                log.warning("waiting for the engine's head at %s: %s", self._terms.head, problem)
            await asyncio.sleep(_RETRY_SECONDS)

    async def broken(self) -> Ending:
        assert self._link
        return Ending(f"lost its head ({await asyncio.shield(self._link)})")

    async def disband(self, ending: Ending) -> None:
        if self._link and ending.log_tail is not None:
            # The next heartbeat takes this to the head, which then ends the link.
            self._answer.ending, self._answer.log_tail = ending.how, ending.log_tail
            await asyncio.wait([self._link], timeout=_FAREWELL_SECONDS)
        await self._hang_up()

    # For this node's workers, if they leave their experts to a pool.

    async def Follow(  # type: ignore[override]
        self,
        request_iterator: AsyncIterator[FollowRequest],
        context: grpc.aio.ServicerContext[FollowRequest, FollowResponse],
    ) -> None:
        """Only the head hears from the control plane, so a rank's stream is passed on to it."""
        await require(self._token, context)
        stub = ExpertServiceStub(self._channel)
        upstream = stub.Follow(request_iterator, metadata=self._token.metadata)
        try:
            with suppress(grpc.aio.AioRpcError):  # The rank sees its stream end, and calls again.
                async for response in upstream:
                    await context.write(response)
        finally:
            upstream.cancel()

    async def _keep_link(self) -> str:
        """Answer the head's heartbeats for one life of the engine, and say what ended that."""
        stream = NodeServiceStub(self._channel).Link(metadata=self._token.metadata)
        request = LinkRequest(node_rank=self._terms.span.node_rank, settings=self._terms.settings)
        try:
            while True:
                async with asyncio.timeout(LOST_SECONDS):
                    # If the head has ended the stream, it is the read that learns why.
                    with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                        await stream.write(request)
                    response = await stream.read()
                if not isinstance(response, LinkResponse):
                    return "it ended the link"
                self._hear(response)
                request = self._answer
        except TimeoutError:
            return f"it has said nothing for {LOST_SECONDS:g} s"
        except grpc.aio.AioRpcError as error:
            if error.code() in _REFUSALS:
                refusal = f"the engine's head at {self._terms.head} refused this node"
                raise SetupError(f"{refusal}: {error.details()}") from error
            return error.details() or error.code().name
        finally:
            self.is_up = False
            stream.cancel()

    def _hear(self, response: LinkResponse) -> None:
        if response.run:
            self._run.set()
        if response.up and not self.is_up:
            log.info("the engine is up")
        self.is_up = response.up
        self.has_been_ready |= response.up

    async def _hang_up(self) -> None:
        if self._link:
            self._link.cancel()
            await asyncio.gather(self._link, return_exceptions=True)
