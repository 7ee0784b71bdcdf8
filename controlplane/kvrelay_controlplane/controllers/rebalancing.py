"""How many instances each model's work calls for, and moving instances between the roles."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import Recommendation
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.candidates import Phase
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.speeds import Speeds

TARGET_UTILISATION = 0.7
"""Below 1, so that a role which is saturated, and so cannot show its true demand, still grows."""
MARGIN = 0.75
"""A role gives up an instance only if it is then less busy than the other was, by this factor.
So no move can meet the condition for its own undoing."""
LARGEST_STEP = 0.1
"""The share of a model's instances that may move at once, if that is more than one."""


@dataclass(frozen=True, slots=True)
class Side:
    """One role of one model."""

    demand: float
    """In instances."""
    own: int
    minimum: int
    shared: int = 0
    """Instances with the role `both`, half of each of which counts here."""

    @property
    def recommended(self) -> int:
        return max(self.minimum, math.ceil(self.demand / TARGET_UTILISATION))

    def utilisation(self, change: int = 0) -> float:
        capacity = self.own + change + self.shared / 2
        return self.demand / capacity if capacity > 0 else math.inf


def moves(giver: Side, taker: Side) -> int:
    """How many instances one role should give the other."""
    largest = max(1, int(LARGEST_STEP * (giver.own + taker.own)))
    most = min(largest, giver.own, giver.own + giver.shared - giver.minimum)
    count = 0
    while count < most:
        short = taker.own + taker.shared + count < taker.minimum
        strain = taker.utilisation(count)
        helps = strain > TARGET_UTILISATION and giver.utilisation(-count - 1) < MARGIN * strain
        if not (short or helps):
            break
        count += 1
    return count


@dataclass(slots=True)
class _Watch:
    """One model's demand, averaged over time."""

    since: float
    sampled: float
    weight: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0
    wanting: Phase | None = None
    wanting_since: float = 0.0

    def add(self, now: float, memory: float, prefill: float, decode: float) -> None:
        self.weight = self.weight * math.exp((self.sampled - now) / memory) + 1
        self.prefill += (prefill - self.prefill) / self.weight
        self.decode += (decode - self.decode) / self.weight
        self.sampled = now


class Rebalancer:
    def __init__(self, context: Context, ledger: Ledger, speeds: Speeds) -> None:
        self._context = context
        self._ledger = ledger
        self._speeds = speeds
        self._watches: dict[str, _Watch] = {}
        self.role_changes = 0

    def review(self, instances: Iterable[Instance]) -> Iterator[Instance]:
        """Sample the demand, and yield the instances whose role that changes."""
        now, policy = self._context.now, self._context.policy
        fleets = _ready_by_model(instances)
        self._watches = {model: self._watches.get(model) or _Watch(now, now) for model in fleets}
        for model, fleet in fleets.items():
            watch = self._watches[model]
            watch.add(now, policy.rebalance_interval / 2, *self._demand(model, fleet))
            if policy.rebalance:
                yield from self._rebalance(watch, fleet)
            else:
                watch.wanting = None

    def recommendations(self, instances: Iterable[Instance]) -> Iterator[Recommendation]:
        for model, fleet in sorted(_ready_by_model(instances).items()):
            watch = self._watches.get(model) or _Watch(0.0, 0.0)
            sides = self._sides(watch, fleet)
            prefill, decode = sides[Phase.PREFILL], sides[Phase.DECODE]
            # A control plane that has just started must not have a busy fleet scaled down.
            young = watch.sampled - watch.since < self._context.policy.rebalance_interval
            yield Recommendation(
                model=model,
                prefill=max(prefill.recommended, young * (prefill.own + prefill.shared // 2)),
                decode=max(decode.recommended, young * (decode.own + (decode.shared + 1) // 2)),
                prefill_demand=prefill.demand,
                decode_demand=decode.demand,
                ready_prefill=prefill.own,
                ready_decode=decode.own,
                ready_both=prefill.shared,
            )

    def _demand(self, model: str, fleet: list[Instance]) -> tuple[float, float]:
        """Prefill's is those at work, and enough more to clear their queues within an interval."""
        per_interval = (
            self._speeds.tokens_per_second(model) * self._context.policy.rebalance_interval
        )
        prefill = decode = 0.0
        for instance in fleet:
            account, role = self._ledger[instance.id], instance.role
            if role != types.ROLE_DECODE and account.owed:
                prefill += 1 + account.owed * instance.pace / per_interval
            if role != types.ROLE_PREFILL:
                decode += max(0.0, 1 - instance.free_blocks / account.pool)
        return prefill, decode

    def _sides(self, watch: _Watch, fleet: list[Instance]) -> dict[Phase, Side]:
        policy, roles = self._context.policy, Counter(instance.role for instance in fleet)
        both = roles[types.ROLE_BOTH]
        return {
            Phase.PREFILL: Side(watch.prefill, roles[types.ROLE_PREFILL], policy.min_prefill, both),
            Phase.DECODE: Side(watch.decode, roles[types.ROLE_DECODE], policy.min_decode, both),
        }

    def _rebalance(self, watch: _Watch, fleet: list[Instance]) -> Iterator[Instance]:
        now, sides = self._context.now, self._sides(watch, fleet)
        wanted = {duty: moves(sides[duty.other], sides[duty]) for duty in Phase}
        duty = next((duty for duty in Phase if wanted[duty]), None)
        if duty is not watch.wanting:
            watch.wanting, watch.wanting_since = duty, now
        if duty is None or now - watch.wanting_since < self._context.policy.rebalance_interval:
            return
        watch.wanting_since = now
        givers = [instance for instance in fleet if instance.role == duty.other.role]
        givers.sort(key=lambda i: (i.started_as != duty.role, len(self._ledger[i.id].claims)))
        movable = (i for i in givers if not i.decision.role and _has_partner(i, duty, fleet))
        for _, instance in zip(range(wanted[duty]), movable, strict=False):
            returns = instance.started_as == duty.role
            instance.rebalanced_to = types.ROLE_UNSPECIFIED if returns else duty.role
            self.role_changes += 1
            yield instance


def _ready_by_model(instances: Iterable[Instance]) -> dict[str, list[Instance]]:
    fleets = defaultdict(list)
    for instance in instances:
        if instance.state == types.INSTANCE_STATE_READY and instance.kind and instance.model:
            fleets[instance.model].append(instance)
    return fleets


def _has_partner(instance: Instance, duty: Phase, fleet: list[Instance]) -> bool:
    """Whether it could be paired in that duty. An engine with pipeline stages can only prefill."""
    partners = (other for other in fleet if other is not instance and duty.other.suits(other.role))
    if duty is Phase.PREFILL:
        return any(instance.transport_to(partner) for partner in partners)
    return any(partner.transport_to(instance) for partner in partners)
