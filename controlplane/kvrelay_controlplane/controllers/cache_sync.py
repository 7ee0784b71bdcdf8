"""Keeps the prefix index in step with each engine's cache, through lost updates and restarts.

A connector numbers its cache updates. When one is missing or out of order, the engine is sent a
`Resync`, and answers with a complete list of its keys.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay.v1.connector_pb2 import CacheUpdate
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.prefix_index import PrefixIndex
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.fleet.tiers import Tiers

MAX_ANSWER_KEYS = 16


@dataclass(slots=True)
class _Feed:
    """How far the index has followed one engine's updates."""

    incarnation: str
    sequence: int = 0
    """The number of the last update that was applied."""
    in_step: bool = False
    """Whether a complete list and every update since have been applied."""
    ask_after: float = 0.0
    backoff: float = 0.0
    """Doubles with each unanswered `Resync`. An engine without a prefix cache answers none."""


class CacheSync:
    """The only writer of engines' keys in the prefix index, and in `Tiers`.

    After a lost update an engine's keys are stale, yet better than none. So they are kept until its
    complete list replaces them.
    """

    def __init__(
        self, context: Context, registry: Registry, index: PrefixIndex, tiers: Tiers
    ) -> None:
        self._context = context
        self._index = index
        self._tiers = tiers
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
            self._request_resync(instance, feed)

    def forget(self, instance: Instance) -> None:
        self._feeds.pop(instance.id, None)
        self._tiers.forget(instance.id)
        if self._index.bit(instance.id):
            self._index.forget(instance.id)
            self._registry.update_candidate(instance)

    def update(self, instance: Instance, update: CacheUpdate) -> None:
        feed, sequence = self._feeds.get(instance.id), update.sequence
        if feed is None:
            return
        if sequence <= feed.sequence and (feed.in_step or not update.complete):
            # Either this update or the one before is out of order, and nothing shows which.
            self._request_resync(instance, feed)
            return
        if update.complete:
            self._index.reset(instance.id)
            self._registry.update_candidate(instance)
            feed.in_step, feed.backoff = True, 0.0
        elif not feed.in_step or sequence != feed.sequence + 1:
            self._request_resync(instance, feed)
        if bit := self._index.bit(instance.id):
            feed.sequence = sequence
            self._index.evict(bit, update.evicted[:])
            self._index.store(bit, update.stored[:])
            self._tiers.update(instance.id, update)

    def note_answer(self, instance_id: str, prompt_key: int, keys: Sequence[int]) -> None:
        """Count an answer as cached on the engine that wrote it, and have that engine follow it.

        The next turn may come before the engine could confirm the keys, so they are stored at once.
        """
        instance, bit = self._registry.get(instance_id), self._index.bit(instance_id)
        if instance and instance.takes_loans and bit:
            self._index.store(bit, keys := keys[:MAX_ANSWER_KEYS])
            answer = self._context.command(instance_id).answer_keys
            answer.prompt_key, answer.keys[:] = prompt_key, keys

    def check(self, instance: Instance, last_sent: int) -> None:
        """Compare with the number in a heartbeat, which reveals the loss of the latest update."""
        feed = self._feeds.get(instance.id)
        if feed and (not feed.in_step or last_sent != feed.sequence):
            self._request_resync(instance, feed)

    def _request_resync(self, instance: Instance, feed: _Feed) -> None:
        feed.in_step = False
        if feed.backoff and self._context.now < feed.ask_after:
            return
        feed.backoff = 2 * feed.backoff or self._context.policy.timings.heartbeat_interval
        feed.ask_after = self._context.now + feed.backoff
        self.resyncs += 1
        self._context.command(instance.id).resync.SetInParent()
