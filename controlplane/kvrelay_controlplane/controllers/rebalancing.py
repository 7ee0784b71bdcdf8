"""How many instances each model's work calls for, and moving instances between the roles."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import Recommendation
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.candidates import DECODE, PREFILL, Phase
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.outlook import Outlook
from kvrelay_controlplane.fleet.speeds import Speeds
from kvrelay_controlplane.fleet.traffic import Traffic

TARGET_UTILISATION = 0.7
"""A saturated role cannot show its true demand. A target below 1 makes such a role still grow."""
LEAST_TARGET, MOST_TARGET = 0.3, 0.9
"""The bounds of prefill's target under a first token objective."""
MARGIN = 0.75
"""A role gives up an instance only if its utilisation afterwards is below this share of the other
role's before. So the condition for the reverse move can never hold after a move."""
LARGEST_STEP = 0.1
"""The share of a model's instances that may move at once, if that is more than one."""
_LEAST_ADMITTED = 0.1
"""Decode's demand is divided by the share of requests that are admitted, or by this if more."""


@dataclass(frozen=True, slots=True)
class RoleLoad:
    """The demand on one role of one model, and the instances that meet it."""

    demand: float
    """How many instances the work would keep fully busy."""
    own: int
    """The ready instances that have exactly this role."""
    minimum: int
    shared: int = 0
    """Instances with the role `both`, half of each of which counts here."""
    target: float = TARGET_UTILISATION

    @property
    def recommended(self) -> int:
        return max(self.minimum, math.ceil(self.demand / self.target))

    def utilisation(self, change: int = 0) -> float:
        """The role's utilisation as a share of its target, with `change` more instances."""
        capacity = (self.own + change + self.shared / 2) * self.target
        return self.demand / capacity if capacity > 0 else math.inf


def instances_to_move(donor: RoleLoad, recipient: RoleLoad) -> int:
    """How many instances one role should give the other."""
    largest = max(1, int(LARGEST_STEP * (donor.own + recipient.own)))
    most = min(largest, donor.own, donor.own + donor.shared - donor.minimum)
    count = 0
    while count < most:
        too_few = recipient.own + recipient.shared + count < recipient.minimum
        before = recipient.utilisation(count)
        helps = before > 1 and donor.utilisation(-count - 1) < MARGIN * before
        if not (too_few or helps):
            break
        count += 1
    return count


@dataclass(slots=True)
class _Demand:
    """One model's demand on each role, in instances, as an exponential moving average."""

    since: float
    """When the first sample was taken. `sampled` is when the latest was."""
    sampled: float
    weight: float = 0.0
    prefill: float = 0.0
    decode: float = 0.0
    offered_prefill: float = 0.0
    """The model's `ModelTraffic.offered_prefill` at the latest sample."""
    short: Phase | None = None
    """The phase that has called for more instances at every sample from `short_since` on."""
    short_since: float = 0.0

    def add(self, now: float, memory: float, prefill: float, decode: float) -> None:
        self.weight = self.weight * math.exp((self.sampled - now) / memory) + 1
        self.prefill += (prefill - self.prefill) / self.weight
        self.decode += (decode - self.decode) / self.weight
        self.sampled = now


class Rebalancer:
    """Recommends instance counts and, if the policy's `rebalance` is on, changes roles."""

    def __init__(self, context: Context, ledger: Ledger, speeds: Speeds, traffic: Traffic) -> None:
        self._traffic = traffic
        self._context = context
        self._ledger = ledger
        self._speeds = speeds
        self._demands: dict[str, _Demand] = {}
        self.role_changes = 0

    def review(self, instances: Iterable[Instance]) -> Iterator[Instance]:
        """Sample the demand, and yield the instances whose role has been changed."""
        now, policy = self._context.now, self._context.policy
        fleets = _ready_by_model(instances)
        self._demands = {model: self._demands.get(model) or _Demand(now, now) for model in fleets}
        for model, fleet in fleets.items():
            demand = self._demands[model]
            is_paced = _is_paced(fleet)
            sample = self._sample_offered(demand, fleet) if is_paced else self._sample(fleet)
            demand.add(now, policy.rebalance_interval / 2, *sample)
            demand.offered_prefill = self._traffic[model].offered_prefill
            if policy.rebalance:
                yield from self._rebalance(demand, fleet)
            else:
                demand.short = None

    def recommendations(self, instances: Iterable[Instance]) -> Iterator[Recommendation]:
        for model, fleet in sorted(_ready_by_model(instances).items()):
            demand = self._demands.get(model) or _Demand(0.0, 0.0)
            loads = self._loads(demand, fleet)
            prefill, decode = loads[PREFILL], loads[DECODE]
            least_prefill = least_decode = 0
            if demand.sampled - demand.since < self._context.policy.rebalance_interval:
                # A control plane that has just started must not have a busy fleet scaled down.
                least_prefill = prefill.own + prefill.shared // 2
                least_decode = decode.own + (decode.shared + 1) // 2
            yield Recommendation(
                model=model,
                prefill=max(prefill.recommended, least_prefill),
                decode=max(decode.recommended, least_decode),
                prefill_demand=prefill.demand,
                decode_demand=decode.demand,
                ready_prefill=prefill.own,
                ready_decode=decode.own,
                ready_both=prefill.shared,
            )

    def _sample(self, fleet: list[Instance]) -> tuple[float, float]:
        """The present demand on prefill and on decode, in instances.

        Prefill's is the instances that are computing, and enough more to clear their queues within
        one interval. Decode's is the sum of the occupied shares of the block pools.
        """
        interval = self._context.policy.rebalance_interval
        per_interval = self._speeds.tokens_per_second(fleet[0].model) * interval
        prefill = decode = 0.0
        for instance in fleet:
            account, role = self._ledger[instance.id], instance.role
            if role != types.ROLE_DECODE and account.pending_tokens:
                slowdown = self._speeds.slowdowns.get(instance, 1.0)
                prefill += 1 + account.pending_tokens * slowdown / per_interval
            if role != types.ROLE_PREFILL:
                decode += max(0.0, 1 - instance.free_blocks / account.total_blocks)
        return prefill, decode

    def _sample_offered(self, demand: _Demand, fleet: list[Instance]) -> tuple[float, float]:
        """The same under objectives, where any engine does either work and some is refused.

        Prefill's is the work that was asked for since the last sample. Decode's is what streams
        take of block pools, slots or token gaps, and as much again as the refused ones would have.
        """
        now, traffic = self._context.now, self._traffic[fleet[0].model]
        offered, elapsed = traffic.offered_prefill - demand.offered_prefill, now - demand.sampled
        decode = 0.0
        for instance in fleet:
            if (account := self._ledger[instance.id]).streaming and (times := instance.step_times):
                outlook = Outlook(now, instance, account, times, traffic)
                occupied = 1 - instance.free_blocks / account.total_blocks
                decode += max(occupied, outlook.streaming / outlook.capacity)
        admitted = max(1 - traffic.refused_share, _LEAST_ADMITTED)
        return offered / elapsed if elapsed > 0 else 0.0, decode / admitted

    def _prefill_target(self, instance: Instance) -> float:
        """The utilisation at which nine in ten of the long prompts would be in time.

        With random arrivals, nine in ten wait for less than about u / (1 - u) long prompts.
        """
        if not (objective := instance.objectives.first_token):
            return TARGET_UTILISATION
        target = 1 - self._traffic[instance.model].long_prefill / objective
        return min(max(target, LEAST_TARGET), MOST_TARGET)

    def _loads(self, demand: _Demand, fleet: list[Instance]) -> dict[Phase, RoleLoad]:
        policy, roles = self._context.policy, Counter(instance.role for instance in fleet)
        both, prefills = roles[types.ROLE_BOTH], roles[types.ROLE_PREFILL]
        target = self._prefill_target(fleet[0]) if _is_paced(fleet) else TARGET_UTILISATION
        return {
            PREFILL: RoleLoad(demand.prefill, prefills, policy.min_prefill, both, target),
            DECODE: RoleLoad(demand.decode, roles[types.ROLE_DECODE], policy.min_decode, both),
        }

    def _rebalance(self, demand: _Demand, fleet: list[Instance]) -> Iterator[Instance]:
        now, loads = self._context.now, self._loads(demand, fleet)
        wanted = {phase: instances_to_move(loads[phase.other], loads[phase]) for phase in Phase}
        phase = next((phase for phase in Phase if wanted[phase]), None)
        if phase is not demand.short:
            demand.short, demand.short_since = phase, now
        if phase is None or now - demand.short_since < self._context.policy.rebalance_interval:
            return
        demand.short_since = now
        donors = [instance for instance in fleet if instance.role == phase.other.role]
        donors.sort(key=lambda i: (i.started_as != phase.role, len(self._ledger[i.id].claims)))
        movable = (i for i in donors if not i.decision.role and _has_partner(i, phase, fleet))
        for _, instance in zip(range(wanted[phase]), movable, strict=False):
            instance.rebalance_to(phase.role)
            self.role_changes += 1
            yield instance


def _ready_by_model(instances: Iterable[Instance]) -> dict[str, list[Instance]]:
    fleets = defaultdict(list)
    for instance in instances:
        if instance.state == types.INSTANCE_STATE_READY and instance.profile and instance.model:
            fleets[instance.model].append(instance)
    return fleets


def _is_paced(fleet: list[Instance]) -> bool:
    """Whether the model's requests are planned by objectives."""
    return bool(fleet[0].objectives) and all(i.profile and i.profile.paces for i in fleet)


def _has_partner(instance: Instance, phase: Phase, fleet: list[Instance]) -> bool:
    """Whether the instance could be paired in `phase`. A pipelined engine can only prefill."""
    partners = (other for other in fleet if other is not instance and phase.other.suits(other.role))
    if phase is PREFILL:
        return any(instance.transport_to(partner) for partner in partners)
    return any(partner.transport_to(instance) for partner in partners)
