"""How fast engines prefill and links carry KV, measured on the chunks that arrive."""

import math
import statistics
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.links import Link
from kvrelay_core.step_times import Work

UNMEASURED_TOKENS_PER_SECOND = 10_000.0
"""The speed that is assumed of released engines, which time no steps, until their first chunk."""
TOLERANCE = 1.25
"""A speed within this factor of the typical one counts as typical. Without that, noise would
send all of a quiet cluster's work to one instance, and leave the others' caches unused."""
FRESH_SECONDS = 120.0
"""An older measurement is ignored, so that whatever was slow once is tried again."""
MAX_LINKS = 32_768
_TYPICAL_STEP_TOKENS, _SHORTEST_STEP = 2048, 1e-5
_DECAY = 0.875
"""The weight that a rate's earlier measurements keep each time that one is added."""


@dataclass(slots=True)
class Rate:
    """A ratio of decaying sums, so that a large chunk counts for more than a small one."""

    amount: float = 0.0
    per: float = 0.0
    value: float = 0.0
    measured: float = -math.inf

    def is_fresh(self, now: float) -> bool:
        return now - self.measured < FRESH_SECONDS

    def add(self, now: float, amount: float, per: float) -> None:
        kept = _DECAY if self.is_fresh(now) else 0.0
        self.amount = self.amount * kept + amount
        self.per = self.per * kept + per
        self.value, self.measured = self.amount / self.per, now

    def or_typical(self, now: float, typical: float) -> float:
        """This rate if it is fresh and differs enough from `typical`, and else `typical`."""
        unusual = not typical / TOLERANCE <= self.value <= typical * TOLERANCE
        return self.value if unusual and self.is_fresh(now) else typical


def wire_ms(first_byte: float, computed: Sequence[float], pulled: Sequence[float]) -> float:
    """The time that a chunk spent on the wire, without the waits for its layers to be computed."""
    busy, free_from = 0.0, first_byte
    for ready, arrived in zip(computed, pulled, strict=False):
        began = ready if ready > free_from else free_from
        if arrived > began:
            busy += arrived - began
        free_from = arrived
    return busy


@dataclass(slots=True)
class _Typical:
    """The rates that are typical of one model's instances."""

    bandwidth: Rate
    bytes_per_token: Rate
    tokens_per_second: float = 0.0
    reported: float = UNMEASURED_TOKENS_PER_SECOND
    """The speed that an engine last reported. It stands in until a chunk has been measured."""


class Speeds:
    """The measured speed of each engine and link, and what is typical of each model."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._models: dict[str, _Typical] = {}
        self._engines: dict[str, Rate] = {}
        self.slowdowns: dict[Instance, float] = {}
        """Each instance's prefill time as a multiple of the typical one, as of the last `review`.
        It is 1 for an instance that is not listed. Only `review` writes this."""
        self._links: OrderedDict[tuple[str, str], Rate] = OrderedDict()

    def tokens_per_second(self, model: str) -> float:
        """The model's typical prefill speed. Divide by its slowdown for one instance's speed."""
        typical = self._models.get(model)
        if typical is None:
            return UNMEASURED_TOKENS_PER_SECOND
        return typical.tokens_per_second or typical.reported

    def wire(self, source: Instance, sink: Instance, tokens: int) -> tuple[float, float]:
        """The seconds that these tokens' KV would take, and the bandwidth. Both 0 if unmeasured."""
        typical = self._models.get(source.model)
        is_fresh = typical and typical.bandwidth.is_fresh(self._context.now)
        return self.last_wire(source, sink, tokens) if is_fresh else (0.0, 0.0)

    def last_wire(self, source: Instance, sink: Instance, tokens: int) -> tuple[float, float]:
        """The same, but however long ago the model's links were last measured."""
        now, typical = self._context.now, self._models.get(source.model)
        if not (typical and typical.bandwidth.value):
            return 0.0, 0.0
        bandwidth = typical.bandwidth.value
        if own := self._links.get((source.id, sink.id)):
            bandwidth = own.or_typical(now, bandwidth)
        return tokens * typical.bytes_per_token.value / bandwidth, bandwidth

    def note_step(self, source: Instance, tokens: int, seconds: float) -> None:
        rate = self._engines.get(source.id) or self._engines.setdefault(source.id, Rate())
        rate.add(self._context.now, tokens, seconds)
        typical = self._typical(source.model)
        typical.tokens_per_second = typical.tokens_per_second or rate.value

    def note_step_times(self, instance: Instance) -> None:
        if times := instance.step_times:
            tokens = min(instance.step_tokens, _TYPICAL_STEP_TOKENS)
            seconds = max(times.seconds(Work().with_chunk(0, tokens)), _SHORTEST_STEP)
            self._typical(instance.model).reported = tokens / seconds

    def note_pull(self, model: str, link: Link, tokens: int, size: int, seconds: float) -> None:
        now, typical = self._context.now, self._typical(model)
        typical.bandwidth.add(now, size, seconds)
        typical.bytes_per_token.add(now, size, tokens)
        rate = self._links[link] = self._links.get(link) or Rate()
        self._links.move_to_end(link)
        rate.add(now, size, seconds)
        if len(self._links) > MAX_LINKS:
            self._links.popitem(last=False)

    def forget(self, instance_id: str) -> None:
        self._engines.pop(instance_id, None)

    def review(self, instances: Iterable[Instance]) -> Iterator[Instance]:
        """Work out what is typical now, and yield the instances whose slowdown has changed."""
        now, by_model = self._context.now, defaultdict[str, list[Instance]](list)
        for instance in instances:
            by_model[instance.model].append(instance)
        self._models = {model: self._typical(model) for model in by_model}
        before, self.slowdowns = self.slowdowns, {}
        for model, peers in by_model.items():
            rates = [self._engines.get(instance.id) for instance in peers]
            if fresh := [r.value for r in rates if r and r.is_fresh(now)]:
                self._models[model].tokens_per_second = statistics.median(fresh)
            typical = self.tokens_per_second(model)
            for instance, rate in zip(peers, rates, strict=True):
                slowdown = typical / rate.or_typical(now, typical) if rate else 1.0
                self.slowdowns[instance] = slowdown
                if slowdown != before.get(instance, 1.0):
                    yield instance

    def _typical(self, model: str) -> _Typical:
        return self._models.get(model) or self._models.setdefault(model, _Typical(Rate(), Rate()))
