"""A circuit breaker for each path from a prefill to a decode instance."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.context import Context
from kvrelay_controlplane.effects import LinkChanged
from kvrelay_core.names import word

_LINK_FAULTS = (
    types.FAILURE_REASON_LINK_FAILED,
    types.FAILURE_REASON_STALLED,
    types.FAILURE_REASON_CHECKSUM_MISMATCH,
)


class Link(NamedTuple):
    prefill: str
    decode: str


@dataclass(slots=True)
class _Trouble:
    failures: int = 0
    last_reason: str = ""
    last_failed: float = 0.0
    probe: str = ""
    """The transfer that is trying the link."""


class Links:
    """Only links that failed last time take any memory."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._troubles: dict[Link, _Trouble] = {}

    def is_down(self, link: Link) -> bool:
        trouble = self._troubles.get(link)
        return bool(trouble and trouble.failures >= self._context.policy.link_failure_threshold)

    def wants_probe(self, link: Link) -> bool:
        if not self.is_down(link):
            return False
        trouble = self._troubles[link]
        rested = self._context.now - trouble.last_failed
        return not trouble.probe and rested >= self._context.policy.link_probe_interval

    def is_usable(self, link: Link) -> bool:
        return not self.is_down(link) or self.wants_probe(link)

    def attempt_began(self, link: Link, transfer_id: str) -> None:
        if self.is_down(link):
            self._troubles[link].probe = transfer_id

    def attempt_ended(self, link: Link, transfer_id: str) -> None:
        """However it ended. A probe that proved nothing leaves its turn to the next transfer."""
        if (trouble := self._troubles.get(link)) and trouble.probe == transfer_id:
            trouble.probe = ""

    def attempt_failed(self, link: Link, reason: types.FailureReason.ValueType) -> None:
        if reason not in _LINK_FAULTS:
            return
        was_down = self.is_down(link)
        trouble = self._troubles.setdefault(link, _Trouble())
        trouble.failures += 1
        trouble.last_reason = word(types.FailureReason.DESCRIPTOR, reason)
        trouble.last_failed = self._context.now
        if self.is_down(link) and not was_down:
            self._context.emit(LinkChanged(*link, in_use=False))

    def carried(self, link: Link) -> None:
        """A transfer that moved bytes over the link has completed."""
        if self.is_down(link):
            self._context.emit(LinkChanged(*link, in_use=True))
        self._troubles.pop(link, None)

    def forget(self, instance_id: str) -> None:
        self._troubles = {k: v for k, v in self._troubles.items() if instance_id not in k}

    def down(self) -> dict[Link, str]:
        """The links that are out of use, and why."""
        return {
            link: f"{trouble.failures} failures in a row, the last {trouble.last_reason}"
            for link, trouble in self._troubles.items()
            if self.is_down(link)
        }
