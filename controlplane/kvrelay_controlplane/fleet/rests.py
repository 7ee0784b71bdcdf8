"""A circuit breaker for each instance whose engine looks healthy, but fails its requests.

Such an instance is done with each request at once. So it looks idle, and would draw ever more.

A failure counts against an instance only once another has served the same request. A request that
fails everywhere therefore rests nobody. After the policy's `instance_failure_threshold` failures in
a row, the instance *rests*: it gets no work, but for one *probe* every `instance_probe_interval`.
A probe is an ordinary request, which is retried elsewhere if it fails. One success ends the rest.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.instance import Instance, Rest
from kvrelay_controlplane.fleet.registry import Registry


@dataclass(slots=True)
class Rests:
    """Remembers only the instances whose last request failed."""

    _context: Context
    _registry: Registry
    _failures: dict[str, int] = field(default_factory=dict, init=False)

    def failed(self, instance_id: str) -> None:
        """The instance has failed a request that another then served."""
        if instance := self._registry.get(instance_id):
            failures = self._failures[instance_id] = self._failures.get(instance_id, 0) + 1
            if failures >= self._context.policy.instance_failure_threshold and not instance.rest:
                self._rest(instance)
                self._registry.announce(instance)

    def succeeded(self, instance_id: str) -> None:
        if instance_id in self._failures:
            self.forget(instance_id)

    def forget(self, instance_id: str) -> None:
        self._failures.pop(instance_id, None)
        self._context.deadlines.clear((Rest, instance_id))
        if (instance := self._registry.get(instance_id)) and instance.rest:
            self._set(instance, Rest.NONE)
            self._registry.announce(instance)

    def note_leg(self, instance: Instance) -> None:
        """A leg has been planned on the instance. If a probe was due, this is it."""
        if instance.rest:
            self._rest(instance)

    def wake(self, model: str, avoid: Collection[str]) -> bool:
        """Make a probe due now, for a request that no other instance can serve. Returns whether the
        model has a resting instance for that."""
        woken = False
        for instance in self._registry.serving(model) if self._failures else ():
            if instance.rest is Rest.RESTING and instance.id not in avoid:
                self._set(instance, Rest.PROBE_DUE)
                woken = True
        return woken

    def _rest(self, instance: Instance) -> None:
        self._set(instance, Rest.RESTING)
        due = self._context.now + self._context.policy.instance_probe_interval
        name = Rest, instance.id
        self._context.deadlines.set(name, due, lambda: self._set(instance, Rest.PROBE_DUE))

    def _set(self, instance: Instance, rest: Rest) -> None:
        instance.set_rest(rest)
        self._registry.update_candidate(instance)
