"""A circuit breaker for each path from a prefill to a decode instance."""

from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.base.effects import LinkChanged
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
        self._troubles: dict[str, dict[str, _Trouble]] = {}
        """By decode instance, then by prefill instance."""

    def is_down(self, link: Link) -> bool:
        trouble = self._trouble(link)
        return bool(trouble and trouble.failures >= self._context.policy.link_failure_threshold)

    def awaiting_probe(self, decode: str) -> list[str]:
        """The prefill instances whose links to this one have rested long enough."""
        troubled = self._troubles.get(decode)
        return [p for p in troubled if self.wants_probe(Link(p, decode))] if troubled else []

    def wants_probe(self, link: Link) -> bool:
        if not self.is_down(link):
            return False
        trouble = self._troubles[link.decode][link.prefill]
        rested = self._context.now - trouble.last_failed
        return not trouble.probe and rested >= self._context.policy.link_probe_interval

    def is_usable(self, link: Link) -> bool:
        return link.decode not in self._troubles or not self.is_down(link) or self.wants_probe(link)

    def attempt_began(self, link: Link, transfer_id: str) -> None:
        if link.decode in self._troubles and self.is_down(link):
            self._troubles[link.decode][link.prefill].probe = transfer_id

    def attempt_ended(self, link: Link, transfer_id: str) -> None:
        """However it ended. A probe that proved nothing leaves its turn to the next transfer."""
        if (trouble := self._trouble(link)) and trouble.probe == transfer_id:
            trouble.probe = ""

    def attempt_failed(self, link: Link, reason: types.FailureReason.ValueType) -> None:
        if reason not in _LINK_FAULTS:
            return
        was_down = self.is_down(link)
        trouble = self._troubles.setdefault(link.decode, {}).setdefault(link.prefill, _Trouble())
        trouble.failures += 1
        trouble.last_reason = word(types.FailureReason.DESCRIPTOR, reason)
        trouble.last_failed = self._context.now
        if self.is_down(link) and not was_down:
            self._context.emit(LinkChanged(*link, in_use=False))

    def carried(self, link: Link) -> None:
        """A transfer that moved bytes over the link has completed."""
        if self._trouble(link):
            if self.is_down(link):
                self._context.emit(LinkChanged(*link, in_use=True))
            del self._troubles[link.decode][link.prefill]

    def forget(self, instance_id: str) -> None:
        self._troubles.pop(instance_id, None)
        for troubles in self._troubles.values():
            troubles.pop(instance_id, None)

    def down(self) -> dict[Link, str]:
        """The links that are out of use, and why."""
        return {
            link: f"{trouble.failures} failures in a row, the last {trouble.last_reason}"
            for decode, troubles in self._troubles.items()
            for prefill, trouble in troubles.items()
            if self.is_down(link := Link(prefill, decode))
        }

    def _trouble(self, link: Link) -> _Trouble | None:
        troubles = self._troubles.get(link.decode)
        return troubles.get(link.prefill) if troubles else None
