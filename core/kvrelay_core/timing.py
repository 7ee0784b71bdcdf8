"""Durations as seconds, and the cluster's timings."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from google.protobuf.duration_pb2 import Duration

from kvrelay.v1.types_pb2 import Timing

_PART = r"(\d+\.?\d*|\.\d+) ?(ms|s|m|h|d) ?"
_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400}


def parse_seconds(text: str) -> float:
    """Read a number of seconds, or a duration with units. The caller checks its range."""
    words = text.strip().lower()
    if len(words) < 80 and re.fullmatch(f"({_PART})+", words):
        return sum(float(count) * _UNIT_SECONDS[unit] for count, unit in re.findall(_PART, words))
    with suppress(ValueError):
        if (number := float(words)) >= 0:
            return number
    raise ValueError(f"{text[:80]!r} is not a duration, such as 500ms, 2.5s or 1m30s")


def seconds(duration: Duration) -> float:
    return duration.ToNanoseconds() / 1e9


def duration(seconds: float) -> Duration:
    result = Duration()
    result.FromNanoseconds(round(seconds * 1e9))
    return result


@dataclass(frozen=True, slots=True)
class Timings:
    """`Timing` in seconds. The defaults hold until a control plane has sent its settings."""

    heartbeat_interval: float = 1.0
    silence_timeout: float = 4.0
    lease_duration: float = 5.0
    step_timeout: float = 60.0
    restart_timeout: float = 60.0
    token_gap_objective: float = 0.0

    @classmethod
    def for_silence(cls, timeout: float, **others: float) -> Self:
        """Derive the heartbeat's interval and the lease's duration from the silence timeout.

        Four heartbeats fit in the timeout. A lease lasts one heartbeat longer, so the control plane
        acts on a silent instance before any lease lapses.
        """
        return cls(timeout / 4, timeout, timeout * 5 / 4, **others)

    @classmethod
    def from_proto(cls, timing: Timing) -> Self:
        default = cls()  # A control plane of protocol version 1 sends only the first three.
        return cls(
            seconds(timing.heartbeat_interval),
            seconds(timing.silence_timeout),
            seconds(timing.lease_duration),
            seconds(timing.step_timeout) or default.step_timeout,
            seconds(timing.restart_timeout) or default.restart_timeout,
            seconds(timing.token_gap_objective),
        )

    def to_proto(self) -> Timing:
        return Timing(
            heartbeat_interval=duration(self.heartbeat_interval),
            silence_timeout=duration(self.silence_timeout),
            lease_duration=duration(self.lease_duration),
            step_timeout=duration(self.step_timeout),
            restart_timeout=duration(self.restart_timeout),
            token_gap_objective=duration(self.token_gap_objective),
        )
