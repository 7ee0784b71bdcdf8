"""Decides when a stream leaves a draining instance, and keeps the way back open until it has.

A move is optional. Until the client has had something from the new instance, the stream's old legs
stay known to the control plane, so the old instance is not drained and can take the stream back.
"""

import logging
import time

from kvrelay_sidecar.api import events
from kvrelay_sidecar.api.continuation import Continuation
from kvrelay_sidecar.gateway.failover import Failover
from kvrelay_sidecar.gateway.legs import Legs
from kvrelay_sidecar.telemetry.metrics import Metrics

log = logging.getLogger(__name__)

RECONSIDER_SECONDS = 1.0
"""How soon a stream that has nowhere to go looks again. An instance may be about to come up."""


class Moves:
    """The moves of one stream. `Exchange` carries them out."""

    def __init__(self, metrics: Metrics, continuation: Continuation, failover: Failover) -> None:
        self.leaving: Legs | None = None
        """During a move, the legs on the old instance."""
        self._metrics = metrics
        self._continuation = continuation
        self._failover = failover
        self._stays_on = ""
        """The instance from which a move has failed. Each try costs a gap, so there is only one."""
        self._not_before = 0.0

    def is_due(self, instance_id: str, arrived: bytes) -> bool:
        """Whether to leave this draining instance now, after these events have been passed on."""
        if self.leaving or instance_id == self._stays_on or time.monotonic() < self._not_before:
            return False
        if events.ends_stream(arrived) or events.has_error(arrived):
            return False
        if not self._failover.can_move(instance_id):
            self._not_before = time.monotonic() + RECONSIDER_SECONDS
            return False
        return self._continuation.is_at_clean_break

    def begin(self, legs: Legs) -> None:
        self.leaving = legs

    def succeed(self) -> None:
        if self.leaving:
            self.leaving.finish()
            self.leaving = None
            self._metrics.moves.labels("stream", "moved").inc()

    def fail(self, instance_id: str, cause: Exception) -> None:
        log.warning("a stream stays on draining instance %s: %s", instance_id, cause)
        self.leaving, self._stays_on = None, instance_id
        self._metrics.moves.labels("stream", "stayed").inc()
