"""Gives the cluster's logic a clock, and carries out its effects."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import grpc

from kvrelay_controlplane.base.effects import Broadcast, Disconnect, Effect, Send
from kvrelay_controlplane.cluster import Cluster
from kvrelay_controlplane.shell.streams import Streams

Observer = Callable[[Effect], None]

_TIMER_SLACK = 0.002
"""Seconds added to each timer. uvloop's timers count whole milliseconds, and one that fired early
would find no deadline due and would have to be set again."""


def now() -> float:
    return time.monotonic()


def wall_time(moment: float) -> float:
    """Convert a reading of `now` to Unix time."""
    return time.time() - (now() - moment)


class Runtime:
    """Sends the cluster's messages, passes its other effects to observers, and runs its timer.

    Everything runs on one event loop, and no call into the cluster awaits, so calls never overlap.
    """

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.streams = Streams()
        self._observers: list[Observer] = []
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = float("inf")
        self._stopped = False

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        self._observers.append(observer)
        try:
            yield
        finally:
            self._observers.remove(observer)

    def perform(self, effects: list[Effect]) -> None:
        if self._stopped:
            return
        events = []
        for effect in effects:
            if isinstance(effect, Send):
                self.streams.send(effect.instance_id, effect.message)
            elif isinstance(effect, Broadcast):
                self.streams.broadcast(effect.instance_ids, effect.message)
            elif isinstance(effect, Disconnect):
                self.streams.close(effect.instance_id, grpc.StatusCode.UNAVAILABLE, effect.why)
            else:
                events.append(effect)
        self._set_timer()
        for effect in events:
            for observer in self._observers:
                observer(effect)

    def stop(self) -> None:
        """End every stream, and ignore all later effects.

        No sidecar is told that the others have left, so each serves on with its last directory.
        """
        self._stopped = True
        self.streams.close_all(grpc.StatusCode.UNAVAILABLE, "the control plane no longer leads")
        if self._timer:
            self._timer.cancel()

    def _set_timer(self) -> None:
        due = self.cluster.next_deadline()
        if due is not None and due < self._timer_due:
            if self._timer:
                self._timer.cancel()
            delay = max(0.0, due - now()) + _TIMER_SLACK
            self._timer = asyncio.get_running_loop().call_later(delay, self._tick)
            self._timer_due = due

    def _tick(self) -> None:
        self._timer_due = float("inf")
        self.streams.update_linger(self.cluster.policy.timings)
        self.perform(self.cluster.tick(now()))
