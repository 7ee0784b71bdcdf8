"""Keeps the prefix index in step with each engine's cache, through lost updates and restarts."""

from dataclasses import dataclass

from kvrelay.v1.connector_pb2 import CacheUpdate
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.prefix_index import PrefixIndex
from kvrelay_controlplane.fleet.registry import Registry


@dataclass(slots=True)
class _Feed:
    """One engine's updates."""

    incarnation: str
    sequence: int = 0
    in_step: bool = False
    ask_after: float = 0.0
    patience: float = 0.0
    """Doubles with each Resync that brings nothing: some engines have no prefix cache."""


class Caches:
    """After a gap the picture is stale, yet better than none, so it stays until it is replaced."""

    def __init__(self, context: Context, registry: Registry, index: PrefixIndex) -> None:
        self._context = context
        self._index = index
        self._registry = registry
        self._feeds: dict[str, _Feed] = {}
        self.resyncs = 0

    def follow(self, instance: Instance) -> None:
        """Start afresh if the instance has another engine than before."""
        feed = self._feeds.get(instance.id)
        if feed and feed.incarnation == instance.incarnation:
            return
        self.forget(instance)
        if instance.incarnation:
            feed = self._feeds[instance.id] = _Feed(instance.incarnation)
            self._fall_behind(instance, feed)

    def forget(self, instance: Instance) -> None:
        self._feeds.pop(instance.id, None)
        if instance.bit:
            self._index.retire(instance.bit)
            instance.bit = 0
            self._registry.enrol(instance)

    def update(self, instance: Instance, update: CacheUpdate) -> None:
        feed, sequence = self._feeds.get(instance.id), update.sequence
        if feed is None:
            return
        if sequence <= feed.sequence and (feed.in_step or not update.complete):
            # Either this one or the last is out of place, and there is no telling which.
            self._fall_behind(instance, feed)
            return
        if update.complete:
            if instance.bit:
                self._index.retire(instance.bit)
            instance.bit = self._index.new_bit()
            self._registry.enrol(instance)
            feed.in_step, feed.patience = True, 0.0
        elif not feed.in_step or sequence != feed.sequence + 1:
            self._fall_behind(instance, feed)
        if instance.bit:
            feed.sequence = sequence
            self._index.evict(instance.bit, update.evicted[:])
            self._index.store(instance.bit, update.stored[:])

    def check(self, instance: Instance, last_sent: int) -> None:
        feed = self._feeds.get(instance.id)
        if feed and (not feed.in_step or last_sent != feed.sequence):
            self._fall_behind(instance, feed)

    def _fall_behind(self, instance: Instance, feed: _Feed) -> None:
        feed.in_step = False
        if feed.patience and self._context.now < feed.ask_after:
            return
        feed.patience = 2 * feed.patience or self._context.policy.timings.heartbeat_interval
        feed.ask_after = self._context.now + feed.patience
        self.resyncs += 1
        self._context.command(instance.id).resync.SetInParent()
