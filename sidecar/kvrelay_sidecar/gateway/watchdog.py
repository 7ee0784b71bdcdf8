"""Ends a wait on an instance once the directory shows that it is in vain."""

import asyncio
from collections.abc import Callable

from kvrelay.v1.cluster_pb2 import Peer
from kvrelay_core.timing import seconds
from kvrelay_sidecar.api.calls import InstanceLost
from kvrelay_sidecar.cluster.directory import EVICTED, SILENT
from kvrelay_sidecar.gateway.context import GatewayContext


class Interrupter:
    """Lets a callback raise an error in the task inside its `with`, at whatever that waits for."""

    def __init__(self) -> None:
        self._task: asyncio.Task[object] | None = None
        self._cancellations = 0
        self._timer: asyncio.TimerHandle | None = None
        self._error: Exception | None = None

    def __enter__(self) -> None:
        self._task = asyncio.current_task()
        self._cancellations = self._task.cancelling() if self._task else 0

    def __exit__(self, _: object, raised: BaseException | None, __: object) -> None:
        self.call_off()
        task, self._task = self._task, None
        # If somebody else has cancelled the task too, that stands.
        ours_alone = task and self._error and task.uncancel() <= self._cancellations
        if self._error and ours_alone and isinstance(raised, asyncio.CancelledError):
            raise self._error from None

    def interrupt(self, error: Exception, after: float = 0.0) -> None:
        self.call_off()
        if self._task and not self._error:
            self._timer = self._task.get_loop().call_later(after, self._strike, self._task, error)

    def call_off(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _strike(self, task: asyncio.Task[object], error: Exception) -> None:
        self._error = error
        task.cancel()


class InstanceWatchdog:
    """Raises InstanceLost inside its `with` when the instance is given up."""

    def __init__(
        self, cluster: GatewayContext, instance_id: str, can_move: Callable[[], bool]
    ) -> None:
        self._cluster = cluster
        self._instance_id = instance_id
        self._can_move = can_move
        self._interrupter = Interrupter()
        self._seen = Peer()
        self._lost = False
        self._stalling = False

    def __enter__(self) -> None:
        peer = self._cluster.directory.get(self._instance_id)
        if peer is None:
            raise InstanceLost("it has left the cluster")
        # What we know of an unlisted peer may be of an earlier engine than the one we will reach.
        listed = self._cluster.directory.is_listed(peer.id)
        self._seen = peer if listed else Peer(state=peer.state)
        self._cluster.directory.watch(self._instance_id, self._changed)
        self._interrupter.__enter__()
        if peer.state == SILENT:
            self._stall()

    def __exit__(self, kind: object, raised: BaseException | None, traceback: object) -> None:
        self._cluster.directory.unwatch(self._instance_id, self._changed)
        self._interrupter.__exit__(kind, raised, traceback)

    def progress(self) -> None:
        """Bytes have arrived, so whatever the directory says, the instance has not stalled."""
        if self._stalling and not self._lost:
            self._stall()

    def gives_up(self, silence: float) -> bool:
        """A host that only we cannot hear gets the same patience as an instance that is silent."""
        control = self._cluster.control
        overdue = silence - control.timings.silence_timeout
        return overdue >= 0 and (
            overdue >= seconds(control.settings.stall_timeout) or self._can_move()
        )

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
