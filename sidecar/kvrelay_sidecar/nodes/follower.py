"""A follower's side of the link between an engine's nodes."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Self

import grpc

from kvrelay.v1.experts_pb2 import FollowRequest, FollowResponse
from kvrelay.v1.experts_pb2_grpc import ExpertServiceServicer, ExpertServiceStub
from kvrelay.v1.nodes_pb2 import LinkRequest, LinkResponse
from kvrelay.v1.nodes_pb2_grpc import NodeServiceStub
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.errors import SetupError
from kvrelay_core.races import first_of
from kvrelay_core.rpc import open_channel, real_error, why_unreachable
from kvrelay_sidecar.engine.auth import require
from kvrelay_sidecar.engine.supervisor import EngineExit
from kvrelay_sidecar.nodes.link import LOST_SECONDS, NodeGroup

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_EXIT_REPORT_SECONDS = 3.0
_REFUSALS = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNAUTHENTICATED)


class Follower(ExpertServiceServicer):
    """Runs this node's part of the engine for as long as the head says that it should."""

    def __init__(self, group: NodeGroup, credentials: ClusterCredentials) -> None:
        self.is_up = False
        """Whether the head says that the current run of the engine is up."""
        self.has_been_ready = False
        self._group = group
        self._token = credentials.token
        self._tls = credentials.tls
        self._link: asyncio.Task[str] | None = None
        """The task that serves the current link. Its result says why the link ended."""
        self._may_run = asyncio.Event()
        self._next_request = LinkRequest()
        """The reply to the head's next heartbeat."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._close_link()

    async def leave(self) -> None:
        """Ask the head to drain the instance, and wait until it has."""
        self._next_request.leaving = True
        if self._link and self._may_run.is_set():
            await asyncio.wait([self._link])

    # For the supervisor.

    def started(self, pid: int) -> None:
        """A headless node has no instance whose status would show this."""

    def exited(self, ending: str) -> None:
        """`stopped` tells the head, once the engine's log is whole."""

    async def wait_until_stuck(self, patience: float) -> str:
        """Only the head can tell, and it then stops every node."""
        return await asyncio.Future()

    async def wait_to_start(self) -> None:
        logged = ""
        while True:
            self._may_run.clear()
            self._next_request = LinkRequest(leaving=self._next_request.leaving)
            self._link = link = asyncio.create_task(self._keep_link())
            await first_of(asyncio.wait([link]), self._may_run.wait())
            if not link.done():
                return
            if (problem := link.result()) != logged:
                logged = problem
                log.warning("waiting for the engine's head at %s: %s", self._group.head, problem)
            await asyncio.sleep(_RETRY_SECONDS)

    async def wait_for_stop(self) -> EngineExit:
        assert self._link
        return EngineExit(f"lost its head ({await asyncio.shield(self._link)})")

    async def stopped(self, ending: EngineExit) -> None:
        if self._link and ending.log_tail is not None:
            # The next heartbeat takes this to the head, which then ends the link.
            self._next_request.ending, self._next_request.log_tail = ending.how, ending.log_tail
            await asyncio.wait([self._link], timeout=_EXIT_REPORT_SECONDS)
        await self._close_link()

    # For this node's ranks, if their experts are on FFN workers.

    async def Follow(  # type: ignore[override]
        self,
        request_iterator: AsyncIterator[FollowRequest],
        context: grpc.aio.ServicerContext[FollowRequest, FollowResponse],
    ) -> None:
        """Forward a rank's stream to the head, since only the head gets the map of workers."""
        await require(self._token, context)
        async with self._open_channel() as channel:
            stub = ExpertServiceStub(channel)
            with suppress(grpc.aio.AioRpcError):  # The rank sees its stream end, and calls again.
                async for response in stub.Follow(request_iterator, metadata=self._token.metadata):
                    await context.write(response)

    def _open_channel(self) -> grpc.aio.Channel:
        """Each stream has its own, which has the certificates of that moment."""
        return open_channel(str(self._group.head), self._tls)

    async def _keep_link(self) -> str:
        async with self._open_channel() as channel:
            return await self._answer_heartbeats(channel)

    async def _answer_heartbeats(self, channel: grpc.aio.Channel) -> str:
        """Answer the head's heartbeats for one run of the engine, and return why the link ended."""
        stream = (link := partial(NodeServiceStub(channel).Link, metadata=self._token.metadata))()
        request = LinkRequest(node_rank=self._group.span.node_rank, settings=self._group.settings)
        try:
            while True:
                async with asyncio.timeout(LOST_SECONDS):
                    # If the head has ended the stream, the read below reports why.
                    with suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                        await stream.write(request)
                    response = await stream.read()
                if not isinstance(response, LinkResponse):
                    return "it ended the link"
                self._handle_heartbeat(response)
                request = self._next_request
        except TimeoutError:
            return f"it has said nothing for {LOST_SECONDS:g} s"
        except grpc.aio.AioRpcError as reported:
            if (error := await real_error(reported, link)).code() in _REFUSALS:
                refusal = f"the engine's head at {self._group.head} refused this node"
                raise SetupError(f"{refusal}: {error.details()}") from error
            return why_unreachable(error, self._tls) or error.details() or error.code().name
        finally:
            self.is_up = False
            stream.cancel()

    def _handle_heartbeat(self, response: LinkResponse) -> None:
        if response.run:
            self._may_run.set()
        if response.up and not self.is_up:
            log.info("the engine is up")
        self.is_up = response.up
        self.has_been_ready |= response.up

    async def _close_link(self) -> None:
        if self._link:
            self._link.cancel()
            await asyncio.gather(self._link, return_exceptions=True)
