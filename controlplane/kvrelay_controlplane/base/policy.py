"""The timeouts and thresholds that operators can change while the cluster runs."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

from google.protobuf.duration_pb2 import Duration

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1.cluster_pb2 import Settings
from kvrelay.v1.types_pb2 import OVERLAP_LAYER, Overlap
from kvrelay_core.names import words
from kvrelay_core.timing import Timings, duration, seconds

PolicyChanges = dict[str, Any]
"""New values for some of the policy's fields, by name."""

_DAY = 86_400
_RANGES = {
    "min_remote_tokens": (0, 2**32 - 1),
    "queue_timeout": (0.1, _DAY),
    "stall_timeout": (0.1, _DAY),
    "silence_timeout": (0.2, 3600),
    "max_attempts": (1, 16),
    "max_queued": (0, 100_000),
    "link_failure_threshold": (1, 1_000_000),
    "link_probe_interval": (0.1, _DAY),
    "history_size": (0, 100_000),
    "rebalance_interval": (1, _DAY),
    "min_prefill": (1, 100_000),
    "min_decode": (1, 100_000),
}
_CHOICES = {
    "overlap": Overlap.DESCRIPTOR,
    "on_failure": admin.OnFailure.DESCRIPTOR,
    "strategy": admin.Strategy.DESCRIPTOR,
}


class PolicyError(ValueError):
    """A policy that cannot be put in force. The message names the field."""


@dataclass(frozen=True, slots=True)
class Policy:
    """`kvrelay.v1.Policy`, with durations in seconds. An invalid one cannot be built."""

    overlap: Overlap.ValueType = OVERLAP_LAYER
    min_remote_tokens: int = 256
    queue_timeout: float = 120.0
    stall_timeout: float = 30.0
    silence_timeout: float = 4.0
    max_attempts: int = 3
    on_failure: admin.OnFailure.ValueType = admin.ON_FAILURE_RECOMPUTE
    max_queued: int = 1024
    checksum: bool = False
    link_failure_threshold: int = 3
    link_probe_interval: float = 10.0
    history_size: int = 10_000
    trace_layers: bool = False
    strategy: admin.Strategy.ValueType = admin.STRATEGY_LOWEST_COST
    rebalance: bool = False
    rebalance_interval: float = 60.0
    min_prefill: int = 1
    min_decode: int = 1

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            if not least <= (value := getattr(self, name)) <= most:
                raise PolicyError(f"{name} must be from {least} to {most}, not {value}")
        for name, enum in _CHOICES.items():
            if getattr(self, name) not in words(enum).values():
                raise PolicyError(f"{name} must be one of {', '.join(words(enum))}")
        if self.stall_timeout < 2 * self.timings.heartbeat_interval:
            raise PolicyError(
                f"stall_timeout ({self.stall_timeout:g} s) must be at least half of "
                f"silence_timeout ({self.silence_timeout:g} s), or a healthy pull would "
                "look stalled between two heartbeats"
            )

    @property
    def timings(self) -> Timings:
        return Timings.for_silence(self.silence_timeout)

    def settings(self) -> Settings:
        return Settings(
            timing=self.timings.to_proto(),
            queue_timeout=duration(self.queue_timeout),
            stall_timeout=duration(self.stall_timeout),
            max_attempts=self.max_attempts,
        )

    def changed(self, changes: PolicyChanges) -> Self:
        return type(self)(**asdict(self) | changes)

    def to_proto(self) -> admin.Policy:
        values = asdict(self)
        for field in fields(self):
            if field.type is float:
                values[field.name] = duration(values[field.name])
        return admin.Policy(**values)


def changes_from_proto(policy: admin.Policy, names: Iterable[str]) -> PolicyChanges:
    known = [field.name for field in fields(Policy)]
    changes = {}
    for name in names:
        if name not in known:
            raise PolicyError(f"the policy has no field {name[:80]!r}, only {', '.join(known)}")
        value = getattr(policy, name)
        changes[name] = seconds(value) if isinstance(value, Duration) else value
    return changes
