"""Decides when a request gives up the instance that answers it. `watchdog.py` does the I/O."""

from collections.abc import Callable

import msgspec

from kvrelay.v1.cluster_pb2 import Peer
from kvrelay_core.timing import seconds
from kvrelay_sidecar.api.calls import InstanceLost, Unavailable
from kvrelay_sidecar.cluster.directory import EVICTED, SILENT
from kvrelay_sidecar.gateway.view import ClusterView


class Deadline(msgspec.Struct, frozen=True):
    """Give the instance up after `delay` seconds. This replaces any earlier deadline."""

    delay: float | None
    """None withdraws the earlier deadline and sets no other."""
    error: InstanceLost = InstanceLost()


class InstanceWatch:
    """Judges from the directory's news whether a leg still has reason to wait for its instance.

    An instance that is evicted, or whose engine is gone, is given up at once. So is a silent one
    if `can_leave()`, and otherwise after `stall_timeout`. A method that returns None leaves the
    deadline as it is.
    """

    def __init__(self, view: ClusterView, can_leave: Callable[[], bool]) -> None:
        self._view = view
        self._can_leave = can_leave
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
            if self._can_leave():
                return self._lose(InstanceLost("it has fallen silent"))
            return None if self._stalling else self._stall()
        if peer.state == EVICTED and self._seen.state != EVICTED:
            return self._lose(Unavailable("it was evicted"))
        if self._seen.incarnation not in ("", peer.incarnation):
            return self._lose(InstanceLost("its engine is gone"))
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
            overdue >= seconds(control.settings.stall_timeout) or self._can_leave()
        )

    def _stall(self) -> Deadline:
        self._stalling = True
        timeout = seconds(self._view.control.settings.stall_timeout)
        return Deadline(timeout, InstanceLost(f"it said nothing for {timeout:g} s"))

    def _lose(self, error: InstanceLost) -> Deadline:
        self._seen, self._stalling = None, False
        return Deadline(0.0, error)
