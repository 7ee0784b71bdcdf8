"""Interrupts a request's task, when its instance is given up or its transfer fails it."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from kvrelay.v1.cluster_pb2 import Peer
from kvrelay_sidecar.api.calls import Unavailable
from kvrelay_sidecar.cluster.directory import DRAINING
from kvrelay_sidecar.gateway.instance_watch import Deadline, InstanceWatch
from kvrelay_sidecar.gateway.view import ClusterView


class Interrupter:
    """Lets a callback raise an error in the task that is inside this `async with`.

    It is an `asyncio.timeout` that raises the given error in place of TimeoutError. So if somebody
    else has cancelled the task too, that cancellation stands.
    """

    _timeout: asyncio.Timeout | None = None
    _error: Exception

    def __aenter__(self) -> Awaitable[object]:
        self._timeout = asyncio.timeout_at(None)
        return self._timeout.__aenter__()

    async def __aexit__(self, *raised: Any) -> None:
        timeout, self._timeout = self._timeout, None
        assert timeout is not None
        try:
            await timeout.__aexit__(*raised)
        except TimeoutError:
            raise self._error from None

    def interrupt(self, error: Exception, delay: float | None = 0.0) -> None:
        """Replace any interruption that is still to come. With a delay of None, there is none."""
        if self._timeout and not self._timeout.expired():
            self._error = error
            now = asyncio.get_running_loop().time()
            self._timeout.reschedule(None if delay is None else now + delay)


class InstanceWatchdog(Interrupter):
    """Raises InstanceLost inside its `async with` when `InstanceWatch` gives the instance up."""

    def __init__(self, view: ClusterView, instance_id: str, can_leave: Callable[[], bool]) -> None:
        self._directory = view.directory
        self._instance_id = instance_id
        self._watch = InstanceWatch(view, can_leave)
        self.gives_up = self._watch.gives_up
        self.is_draining = False

    async def __aenter__(self) -> None:
        peer = self._directory.get(self._instance_id)
        if peer is None:
            raise Unavailable("it has left the cluster")
        await super().__aenter__()
        self._directory.watch(self._instance_id, self._changed)
        self.is_draining = peer.state == DRAINING
        if deadline := self._watch.begin(peer):
            self._set(deadline)

    def __aexit__(self, *raised: Any) -> Coroutine[Any, Any, None]:
        self._directory.unwatch(self._instance_id, self._changed)
        return super().__aexit__(*raised)

    def progress(self) -> None:
        if deadline := self._watch.progress():
            self._set(deadline)

    def _changed(self, peer: Peer) -> None:
        self.is_draining = peer.state == DRAINING
        if deadline := self._watch.changed(peer):
            self._set(deadline)

    def _set(self, deadline: Deadline) -> None:
        self.interrupt(deadline.error, deadline.delay)
