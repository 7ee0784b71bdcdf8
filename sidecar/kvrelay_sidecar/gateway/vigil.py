"""Ends a wait on an instance once the directory shows that it is in vain."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from kvrelay.v1.cluster_pb2 import Peer
from kvrelay_core.timing import seconds
from kvrelay_sidecar.directory import EVICTED, SILENT
from kvrelay_sidecar.gateway.cluster import Cluster
from kvrelay_sidecar.wire import InstanceLost


class Interrupter:
    """Lets a callback raise an error in a task, at whatever it is waiting for."""

    def __init__(self) -> None:
        self._scope: asyncio.Timeout | None = None
        self._error: Exception | None = None

    @asynccontextmanager
    async def scope(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None) as self._scope:
                yield
        except TimeoutError:
            if self._error is None:
                raise
            raise self._error from None
        finally:
            self._scope = None

    def interrupt(self, error: Exception, after: float = 0.0) -> None:
        if self._scope and not self._scope.expired():
            self._error = error
            self._scope.reschedule(asyncio.get_running_loop().time() + after)

    def call_off(self) -> None:
        if self._scope and not self._scope.expired():
            self._scope.reschedule(None)


class Vigil:
    def __init__(self, cluster: Cluster, instance_id: str, can_move: Callable[[], bool]) -> None:
        self._cluster = cluster
        self._instance_id = instance_id
        self._can_move = can_move
        self._interrupter = Interrupter()
        self._seen = Peer()
        self._lost = False
        self._stalling = False

    @asynccontextmanager
    async def kept(self) -> AsyncIterator[None]:
        """Raise InstanceLost in the enclosed code when the instance is given up."""
        peer = self._cluster.directory.get(self._instance_id)
        if peer is None:
            raise InstanceLost("it has left the cluster")
        # What we know of an unlisted peer may be of an earlier engine than the one we will reach.
        listed = self._cluster.directory.is_listed(peer.id)
        self._seen = peer if listed else Peer(state=peer.state)
        with self._cluster.directory.watching(self._instance_id, self._changed):
            async with self._interrupter.scope():
                if peer.state == SILENT:
                    self._stall()
                yield

    def progress(self) -> None:
        """Bytes have arrived, so whatever the directory says, the instance has not stalled."""
        if self._stalling and not self._lost:
            self._stall()

    def _changed(self, peer: Peer) -> None:
        if self._lost:
            return
        if peer.state == SILENT:
            if self._can_move():
                self._lose("it has fallen silent")
            elif not self._stalling:
                self._stall()
        elif peer.state == EVICTED and self._seen.state != EVICTED:
            self._lose("it was evicted")
        elif self._seen.incarnation not in ("", peer.incarnation):
            self._lose("its engine is gone")
        else:
            self._seen = peer
            self._stalling = False
            self._interrupter.call_off()

    def _stall(self) -> None:
        self._stalling = True
        patience = seconds(self._cluster.control.settings.stall_timeout)
        self._interrupter.interrupt(InstanceLost(f"it said nothing for {patience:g} s"), patience)

    def _lose(self, cause: str) -> None:
        self._lost = True
        self._interrupter.interrupt(InstanceLost(cause))
