"""Decides when a request leaves the instance that answers it, and whether another may try.

Nothing here does I/O. `watchdog.py` runs the timers, and `exchange.py` sends the request again.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol

import msgspec

from kvrelay.v1.cluster_pb2 import Peer
from kvrelay_core.timing import seconds
from kvrelay_sidecar.api.errors import ApiError
from kvrelay_sidecar.cluster.directory import EVICTED, SILENT
from kvrelay_sidecar.gateway.view import ClusterView


class Progress(Protocol):
    """How far a stream has come, as of the last `catch_up`. `Transcript` is the real one."""

    finished: bool
    obstacle: str

    def catch_up(self) -> None: ...


class Verdict(msgspec.Struct, frozen=True):
    """What follows the loss of an instance: the request ends with `error`, or else goes on."""

    kind: Literal["restarted", "continued", "inexact", "exhausted"] | None
    """The label in the failovers metric, or None if this does not count as a failover."""
    error: ApiError | None = None


class Failover:
    """Counts the instances that have failed one request, across all resumptions of its stream."""

    def __init__(self, view: ClusterView, model: str, progress: Progress) -> None:
        self.failed: list[str] = []
        self.streaming = False
        """Whether the client has had tokens, so that another instance has to continue from them."""
        self._view = view
        self._model = model
        self._progress = progress

    def to_avoid(self) -> Sequence[str]:
        return self._view.directory.to_avoid(self._model, self.failed)

    def can_leave(self, instance_id: str) -> bool:
        """Whether the client would still get its whole answer without this instance."""
        self._progress.catch_up()
        if self.streaming and self._progress.obstacle:
            return False
        spare = self._view.directory.has_spare(self._model, [*self.failed, instance_id])
        attempts_left = len(self.failed) + 1 < self._view.control.settings.max_attempts
        return self._progress.finished or (attempts_left and spare)

    def instance_lost(self, instance_id: str, cause: str) -> Verdict:
        peer = self._view.directory.get(instance_id)
        if peer and peer.expert_outage and not self.can_leave(instance_id):
            message = f"Instance {instance_id}: {peer.expert_outage}."
            return Verdict(None, ApiError(503, message, retry_after=1))
        self._view.directory.suspect(instance_id)
        self.failed.append(instance_id)
        self._progress.catch_up()
        if self.streaming and self._progress.obstacle:
            return self.cannot_continue(self._progress.obstacle)
        exhausted = len(self.failed) >= self._view.control.settings.max_attempts
        if exhausted and not self._progress.finished:
            message = f"Instance {instance_id} failed to answer: {cause}."
            return Verdict("exhausted", ApiError(502, message))
        return Verdict("continued" if self.streaming else "restarted")

    def cannot_continue(self, obstacle: str) -> Verdict:
        message = (
            f"Instance {self.failed[-1]} failed in mid-stream, and the stream cannot be "
            f"continued exactly because of: {obstacle}."
        )
        return Verdict("inexact", ApiError(502, message))


class Deadline(msgspec.Struct, frozen=True):
    """Give the instance up after `delay` seconds. This replaces any earlier deadline."""

    delay: float | None
    """None withdraws the earlier deadline and sets no other."""
    cause: str = ""


class InstanceWatch:
    """Judges from the directory's news whether a leg still has reason to wait for its instance.

    An instance that is evicted, or whose engine is gone, is given up at once. So is a silent one
    if `can_move()`, and otherwise after `stall_timeout`. A method that returns None leaves the
    deadline as it is.
    """

    def __init__(self, view: ClusterView, can_move: Callable[[], bool]) -> None:
        self._view = view
        self._can_move = can_move
        self._seen: Peer | None = None
        """The latest news that gave no cause for alarm. None before `begin`, and once lost."""
        self._stalling = False

    def begin(self, peer: Peer) -> Deadline | None:
        # What we know of an unlisted peer may be of an earlier engine than the one we will reach.
        self._seen = peer if self._view.directory.is_listed(peer.id) else Peer(state=peer.state)
        return self._stall() if peer.state == SILENT else None

    def changed(self, peer: Peer) -> Deadline | None:
        if self._seen is None:
            return None
        if peer.state == SILENT:
            if self._can_move():
                return self._lose("it has fallen silent")
            return None if self._stalling else self._stall()
        if peer.state == EVICTED and self._seen.state != EVICTED:
            return self._lose("it was evicted")
        if self._seen.incarnation not in ("", peer.incarnation):
            return self._lose("its engine is gone")
        self._seen, self._stalling = peer, False
        return Deadline(None)

    def progress(self) -> Deadline | None:
        """Bytes have arrived, so whatever the directory says, the instance has not stalled."""
        return self._stall() if self._stalling else None

    def gives_up(self, silence: float) -> bool:
        """Whether to give up a host that has acknowledged nothing for `silence` seconds.

        The control plane may still hear from it, but the rules for a silent instance apply.
        """
        control = self._view.control
        overdue = silence - control.timings.silence_timeout
        return overdue >= 0 and (
            overdue >= seconds(control.settings.stall_timeout) or self._can_move()
        )

    def _stall(self) -> Deadline:
        self._stalling = True
        timeout = seconds(self._view.control.settings.stall_timeout)
        return Deadline(timeout, f"it said nothing for {timeout:g} s")

    def _lose(self, cause: str) -> Deadline:
        self._seen, self._stalling = None, False
        return Deadline(0.0, cause)
