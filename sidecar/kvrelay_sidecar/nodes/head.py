"""The head's side of the links between an engine's nodes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import grpc

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import InstanceStatus
from kvrelay.v1.experts_pb2_grpc import add_ExpertServiceServicer_to_server
from kvrelay.v1.nodes_pb2 import LinkRequest, LinkResponse
from kvrelay.v1.nodes_pb2_grpc import NodeServiceServicer, add_NodeServiceServicer_to_server
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.rpc import SERVER_OPTIONS, bind
from kvrelay_sidecar.engine.auth import require
from kvrelay_sidecar.engine.process import printable
from kvrelay_sidecar.engine.server import Server
from kvrelay_sidecar.engine.supervisor import EngineExit
from kvrelay_sidecar.nodes.link import LOST_SECONDS, NodeGroup

log = logging.getLogger(__name__)

_MAX_HEARTBEAT_SECONDS = 1.0
_Context = grpc.aio.ServicerContext[LinkRequest, LinkResponse]


@dataclass(eq=False, slots=True)
class _Node:
    """A follower whose link is open."""

    rank: int
    last_heard: float = field(default_factory=time.monotonic)
    leaving: bool = False


class Head(NodeServiceServicer):
    """Starts the engine once every node has linked, and stops it everywhere if any is lost."""

    def __init__(self, group: NodeGroup, credentials: ClusterCredentials, server: Server) -> None:
        self.is_drained: Callable[[], bool] = lambda: True
        """Whether the engine could stop now without failing a request."""
        self._group = group
        self._credentials = credentials
        self._server = server
        self._instance = server.instances[0]
        self._nodes: dict[int, _Node] = {}
        self._nodes_changed = asyncio.Event()
        self._current_run: asyncio.Future[EngineExit] | None = None
        """None while waiting for nodes. Its result says how another node ended this run."""
        server.amendments.append(self._amend)

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Serve the other nodes' links, and their requests for the map of FFN workers."""
        address = self._group.head
        if not address.is_loopback:
            # Bind all interfaces, as vLLM does, since --master-addr may be a Service or a NAT that
            # leads here. The KV listener is then public too, and has already demanded a credential.
            address = Address("::" if ":" in address.host else "0.0.0.0", address.port)
        listener = grpc.aio.server(options=SERVER_OPTIONS)
        add_NodeServiceServicer_to_server(self, listener)
        if self._server.experts:
            add_ExpertServiceServicer_to_server(self._server.experts, listener)
        bind(listener, "the node listener (--node-port)", str(address), self._credentials.tls)
        await listener.start()
        try:
            yield
        finally:
            await listener.stop(None)

    # For the supervisor.

    async def wait_to_start(self) -> None:
        while missing := [n for n in range(1, self._group.span.nodes) if n not in self._nodes]:
            self._server.waiting(f"waiting for the engine's node {', '.join(map(str, missing))}")
            self._nodes_changed.clear()
            await self._nodes_changed.wait()
        self._current_run = asyncio.get_running_loop().create_future()

    async def wait_for_stop(self) -> EngineExit:
        assert self._current_run
        return await asyncio.shield(self._current_run)

    async def stopped(self, ending: EngineExit) -> None:
        self._current_run = None
        self._nodes.clear()

    # For the other nodes.

    async def Link(  # type: ignore[override]
        self, request_iterator: AsyncIterator[LinkRequest], context: _Context
    ) -> None:
        await require(self._credentials.token, context)
        requests = aiter(request_iterator)
        if (hello := await _next(requests)) is None:
            return  # A follower's `real_error` writes nothing, and only tries its token.
        await self._admit(hello, context)
        node = self._nodes[hello.node_rank] = _Node(hello.node_rank)
        self._nodes_changed.set()
        ending = EngineExit(f"lost its node {node.rank}")
        try:
            ending = await self._exchange_heartbeats(node, requests, context) or ending
        finally:
            if self._is_linked(node):
                del self._nodes[node.rank]
                self._nodes_changed.set()
                if self._current_run and not self._current_run.done():
                    self._current_run.set_result(ending)

    async def _admit(self, hello: LinkRequest, context: _Context) -> None:
        rank = hello.node_rank
        problems = [
            f"{name} is {ours} on node 0, and {printable(hello.settings[name])} on node {rank}"
            for name, ours in self._group.settings.items()
            if hello.settings[name] != ours
        ]
        if not 0 < rank < self._group.span.nodes:
            problems.append(f"the engine has no place for a node {rank}")
        if problems:
            log.warning("refused a node: %s", problems[0])
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, problems[0])
        if rank in self._nodes:
            await context.abort(grpc.StatusCode.ALREADY_EXISTS, f"it already has a node {rank}")
        if self._current_run:
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is still stopping the engine")

    async def _exchange_heartbeats(
        self, node: _Node, requests: AsyncIterator[LinkRequest], context: _Context
    ) -> EngineExit | None:
        """Serve a link until it ends. Return why, if the node has given a reason."""
        instance = self._instance
        while self._is_linked(node):
            await context.write(LinkResponse(run=self._current_run is not None, up=instance.is_up))
            if (request := await _next(requests)) is None:
                break
            node.last_heard, node.leaving = time.monotonic(), request.leaving
            instance.review()
            if request.ending:
                how = f"{printable(request.ending)} on node {node.rank}"
                return EngineExit(how, printable(request.log_tail))
            if node.leaving and (not instance.is_up or self.is_drained()):
                return EngineExit(f"stopped because its node {node.rank} is shutting down")
            await asyncio.sleep(min(instance.timings.heartbeat_interval, _MAX_HEARTBEAT_SECONDS))
        return None

    def _is_linked(self, node: _Node) -> bool:
        return self._nodes.get(node.rank) is node

    def _amend(self, status: InstanceStatus) -> None:
        """Show a silent or departing node in the instance's status.

        The engine's own health would not show it, because the scheduler and the API server on this
        node keep answering whatever happens to another.
        """
        if not status.HasField("engine"):
            return
        for node in self._nodes.values():
            if time.monotonic() - node.last_heard > self._instance.timings.silence_timeout:
                status.state = types.INSTANCE_STATE_SILENT
                status.detail = f"the engine's node {node.rank} has stopped answering"
            elif node.leaving and status.state == types.INSTANCE_STATE_READY:
                status.state = types.INSTANCE_STATE_DRAINING
                status.detail = f"the engine's node {node.rank} is shutting down"


async def _next(requests: AsyncIterator[LinkRequest]) -> LinkRequest | None:
    """The node's next message, or None if it has disconnected or been silent for too long."""
    try:
        return await asyncio.wait_for(anext(requests, None), LOST_SECONDS)
    except TimeoutError:
        return None
