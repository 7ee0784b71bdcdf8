"""A circuit breaker for each link, which is the path that KV takes from a source to a sink.

A link is *down* after the policy's `link_failure_threshold` failures in a row. Once it has rested
for `link_probe_interval`, one transfer at a time may *probe* it, and a success brings it back.
"""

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
    """The ids of the instance that has the KV, and of the one that pulls it."""

    source: str
    sink: str


@dataclass(slots=True)
class _Breaker:
    failures: int = 0
    last_reason: str = ""
    last_failed: float = 0.0
    probe: str = ""
    """The id of the transfer that is probing the link, if any."""


class Links:
    """Remembers only the links whose last transfer failed."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._breakers: dict[str, dict[str, _Breaker]] = {}
        """By sink, then by source."""

    def is_down(self, link: Link) -> bool:
        breaker = self._breaker(link)
        return bool(breaker and breaker.failures >= self._context.policy.link_failure_threshold)

    def awaiting_probe(self, sink: str) -> list[str]:
        """The sources whose links to this sink are down and have rested long enough."""
        sources = self._breakers.get(sink)
        return [s for s in sources if self.wants_probe(Link(s, sink))] if sources else []

    def wants_probe(self, link: Link) -> bool:
        if not self.is_down(link):
            return False
        breaker = self._breakers[link.sink][link.source]
        rested = self._context.now - breaker.last_failed
        return not breaker.probe and rested >= self._context.policy.link_probe_interval

    def is_usable(self, source: str, sink: str) -> bool:
        if sink not in self._breakers:
            return True
        return not self.is_down(link := Link(source, sink)) or self.wants_probe(link)

    def attempt_began(self, link: Link, transfer_id: str) -> None:
        if link.sink in self._breakers and self.is_down(link):
            self._breakers[link.sink][link.source].probe = transfer_id

    def attempt_ended(self, link: Link, transfer_id: str) -> None:
        """Call this for any outcome, so that after an inconclusive probe another can begin."""
        if (breaker := self._breaker(link)) and breaker.probe == transfer_id:
            breaker.probe = ""

    def attempt_failed(self, link: Link, reason: types.FailureReason.ValueType) -> None:
        if reason not in _LINK_FAULTS:
            return
        was_down = self.is_down(link)
        breaker = self._breakers.setdefault(link.sink, {}).setdefault(link.source, _Breaker())
        breaker.failures += 1
        breaker.last_reason = word(types.FailureReason.DESCRIPTOR, reason)
        breaker.last_failed = self._context.now
        if self.is_down(link) and not was_down:
            self._context.emit(LinkChanged(*link, in_use=False))

    def carried(self, link: Link) -> None:
        """A transfer that moved bytes over the link has completed."""
        if self._breaker(link):
            if self.is_down(link):
                self._context.emit(LinkChanged(*link, in_use=True))
            del self._breakers[link.sink][link.source]

    def forget(self, instance_id: str) -> None:
        self._breakers.pop(instance_id, None)
        for breakers in self._breakers.values():
            breakers.pop(instance_id, None)

    def down(self) -> dict[Link, str]:
        """The links that are out of use, and why."""
        return {
            link: f"{breaker.failures} failures in a row, the last {breaker.last_reason}"
            for sink, breakers in self._breakers.items()
            for source, breaker in breakers.items()
            if self.is_down(link := Link(source, sink))
        }

    def _breaker(self, link: Link) -> _Breaker | None:
        breakers = self._breakers.get(link.sink)
        return breakers.get(link.source) if breakers else None
