"""Has a draining instance hand its cached conversations over, and holds its drain until then.

The sidecar does the work, as a series of requests that each borrow one conversation for another
engine: see `gateway/handover.py` there. Gateways move the instance's live streams by themselves.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.v1.types_pb2 import INSTANCE_STATE_READY
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.instance import LOANS_PROTOCOL, Instance
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_core.timing import duration


@dataclass(slots=True)
class Drains:
    """Orders one handover for each drain."""

    _context: Context
    _registry: Registry
    _begun: set[str] = field(default_factory=set, init=False)
    """The instances whose current drain has been seen."""

    def follow(self, instance: Instance, on_timeout: Callable[[], None]) -> None:
        """Call this before a change of the instance is published, or it may seem drained."""
        if not (instance.is_told_to_drain and instance.incarnation):
            self.forget(instance)
        elif instance.id not in self._begun:
            self._begun.add(instance.id)
            if self._is_worthwhile(instance):
                context = self._context
                instance.set_handing_over(True)
                order = context.message(instance.id).hand_over
                order.max_age.CopyFrom(duration(context.policy.handover_age))
                # The sidecar stops at its own drain timeout. This is for one that falls quiet.
                due = context.now + context.policy.queue_timeout
                context.deadlines.set((Drains, instance.id), due, on_timeout)

    def note_move(self, holder: str) -> None:
        """A move shows that the holder's handover is still going on."""
        if (instance := self._registry.get(holder)) and instance.handing_over:
            context = self._context
            context.deadlines.extend((Drains, holder), context.now + context.policy.queue_timeout)

    def finish(self, instance: Instance) -> None:
        instance.set_handing_over(False)
        self._context.deadlines.clear((Drains, instance.id))

    def forget(self, instance: Instance) -> None:
        if instance.id in self._begun:
            self._begun.remove(instance.id)
            self.finish(instance)

    def _is_worthwhile(self, instance: Instance) -> bool:
        policy = self._context.policy
        return bool(
            policy.share_caches
            and policy.handover_age
            and instance.protocol_version >= LOANS_PROTOCOL
            and instance.takes_loans
            and any(map(_can_borrow, self._registry.serving(instance.model)))
        )


def _can_borrow(other: Instance) -> bool:
    """The ranks of one sidecar are drained one by one, so some may still be listed as ready."""
    return other.takes_loans and other.state == INSTANCE_STATE_READY and not other.is_told_to_drain
