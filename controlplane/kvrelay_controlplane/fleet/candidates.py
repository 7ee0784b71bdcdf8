"""The ready instances, kept in order of load, so that planning never has to look at them all."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import partial

from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.fleet.instance import Instance, Rest
from kvrelay_controlplane.fleet.ledger import Account
from kvrelay_controlplane.fleet.prefix_index import Hits, PrefixIndex, positions
from kvrelay_controlplane.fleet.profiles import EngineProfile
from kvrelay_controlplane.fleet.ranking import MAX_MEASURE, TURN_BITS, Ranking
from kvrelay_controlplane.fleet.speeds import Speeds

SMALL_SET = 8
"""In a set of up to this size, every member with room for the prompt is on the shortlist."""
MAX_LEAST_LOADED = 2
"""How many members of a larger set are shortlisted for their low load."""
MAX_CACHE_HOLDERS = 3
"""How many more are shortlisted for holding a longer prefix of the prompt than those do."""
MAX_SCANNED = 16
"""How many of the least loaded are checked for room, before the roomiest are taken instead."""


class Phase(IntEnum):
    """The part of a request that an instance is considered for."""

    PREFILL = types.ROLE_PREFILL
    DECODE = types.ROLE_DECODE

    @property
    def role(self) -> types.Role.ValueType:
        return types.Role.ValueType(self.value)

    @property
    def other(self) -> "Phase":
        return Phase.DECODE if self is Phase.PREFILL else Phase.PREFILL

    def suits(self, role: types.Role.ValueType) -> bool:
        return role in (self, types.ROLE_BOTH)


PREFILL, DECODE = Phase.PREFILL, Phase.DECODE
Order = Callable[[Phase, Instance, Account, float], float]
"""A `Strategy.order`, which gives the load by which every set is kept sorted."""


@dataclass(eq=False, slots=True)
class SetMember:
    """An instance's entry in one `CandidateSet`."""

    instance: Instance
    account: Account
    bit: int
    """A copy of `PrefixIndex.bit`. The instance gets a new entry whenever that changes."""
    turn: int = 0
    """Breaks ties in round-robin order: the lowest has gone longest without new work."""


class CandidateSet:
    """The ready instances of one engine profile that do one phase under one model name."""

    def __init__(self, phase: Phase, profile: EngineProfile, by_load: Ranking[SetMember]) -> None:
        self.phase, self.profile = phase, profile
        self.members: dict[str, SetMember] = {}
        self._by_load = by_load
        self._by_room = Ranking(_roomiest_first)
        self._by_position: dict[int, SetMember] = {}
        """The members whose caches are known, by the position of their bit."""
        self._mask = 0
        """The bits of all members."""

    def add(self, member: SetMember) -> None:
        self.members[member.instance.id] = member
        self.note_change(member)
        if member.bit:
            self._by_position[member.bit.bit_length() - 1] = member
            self._mask |= member.bit

    def remove(self, member: SetMember) -> None:
        del self.members[member.instance.id]
        self._by_load.remove(member)
        self._by_room.remove(member)
        self._by_position.pop(member.bit.bit_length() - 1, None)
        self._mask &= ~member.bit

    def note_change(self, member: SetMember) -> None:
        self._by_load.changed.add(member)
        self._by_room.changed.add(member)

    def shortlist(
        self, tokens: int, hits: Hits, avoid: Collection[str], draw: int
    ) -> list[SetMember]:
        """The least loaded with room for the prompt, and some that hold more of it than they do.

        `draw` is a pseudo-random number that varies which holders are tried where there are many.
        """
        if len(self.members) <= SMALL_SET:
            return fitting(self.members.values(), tokens, avoid)
        least_loaded = itertools.islice(self._by_load.in_order(), MAX_SCANNED)
        chosen = fitting(least_loaded, tokens, avoid, MAX_LEAST_LOADED)
        chosen = chosen or list(itertools.islice(self.with_room(tokens, avoid), MAX_LEAST_LOADED))
        listed, wanted = 0, MAX_CACHE_HOLDERS
        for member in chosen:
            listed |= member.bit
        for _, holders in hits:
            if holders & listed or not wanted:
                break
            if ours := holders & self._mask:
                # The better of two drawn at random spreads load nearly as well as the best of all.
                candidates = positions(ours, draw % ours.bit_length())
                drawn = list(itertools.islice(candidates, min(2, wanted)))
                chosen += fitting(map(self._by_position.__getitem__, drawn), tokens, avoid)
                wanted -= len(drawn)
        return chosen

    def with_room(self, tokens: int, avoid: Collection[str]) -> Iterator[SetMember]:
        """All members that have room for the prompt, the roomiest first."""
        for member in self._by_room.in_order():
            if not member.account.has_room(tokens):
                return
            if member.instance.id not in avoid:
                yield member


def _roomiest_first(member: SetMember) -> tuple[float, int]:
    """An instance without claims sorts first whatever its size, since it takes any one prompt."""
    account = member.account
    room = min(account.total_blocks - account.blocks, MAX_MEASURE - 1)
    return MAX_MEASURE - room if account.blocks else 0, member.turn


def fitting(
    members: Iterable[SetMember], tokens: int, avoid: Collection[str], most: int = -1
) -> list[SetMember]:
    found = []
    for member in members:
        if member.account.has_room(tokens) and member.instance.id not in avoid:
            found.append(member)
            if len(found) == most:
                break
    return found


class CandidateSets:
    """Every `CandidateSet`. An instance is in one for each of its phases and model names."""

    def __init__(self, index: PrefixIndex, speeds: Speeds) -> None:
        self._index = index
        self._speeds = speeds
        self._order: Order = lambda *_: 0
        self._sets: dict[tuple[str, Phase], list[CandidateSet]] = {}
        self._entries: dict[str, list[tuple[str, CandidateSet, SetMember]]] = {}
        """By instance id, the model name, set and member of each of its entries."""
        # New members go before all that have been given work, and in the order of their arrival.
        self._arrivals = itertools.count()
        self._turns = itertools.count(1 << (TURN_BITS - 8))

    def find(self, phase: Phase, model: str, avoid: Collection[str] = ()) -> list[CandidateSet]:
        """The sets for this phase and model that have a member besides those to `avoid`."""
        sets = self._sets.get((model, phase), [])
        return [s for s in sets if any(m not in avoid for m in s.members)] if avoid else sets

    def update(self, instance: Instance, account: Account) -> None:
        """Put an instance in the sets where it now belongs, and in no others."""
        self.remove(instance.id)
        ready = instance.state == types.INSTANCE_STATE_READY and instance.rest is not Rest.RESTING
        if not ready or instance.profile is None:
            return
        entries = self._entries[instance.id] = []
        names = dict.fromkeys(model.name for model in instance.models)
        for name, phase in itertools.product(names, Phase):
            if phase.suits(instance.role):
                group = self._set_for(name, phase, instance.profile)
                bit = self._index.bit(instance.id)
                group.add(member := SetMember(instance, account, bit, next(self._arrivals)))
                entries.append((name, group, member))

    def remove(self, instance_id: str) -> None:
        for name, group, member in self._entries.pop(instance_id, ()):
            group.remove(member)
            if not group.members:
                self._sets[name, group.phase].remove(group)
                if not self._sets[name, group.phase]:
                    del self._sets[name, group.phase]

    def note_change(self, instance_id: str) -> None:
        """Have an instance sorted again, since its load may have changed."""
        for _, group, member in self._entries.get(instance_id, ()):
            group.note_change(member)

    def note_turn(self, phase: Phase, instance_id: str) -> None:
        """An instance was given work, so it loses the next tie."""
        for _, group, member in self._entries.get(instance_id, ()):
            if group.phase is phase:
                member.turn = next(self._turns)
                group.note_change(member)

    def order_by(self, order: Order) -> None:
        self._order = order
        for instance_id in self._entries:
            self.note_change(instance_id)

    def _least_loaded_first(self, phase: Phase, member: SetMember) -> tuple[float, int]:
        slowdown = self._speeds.slowdowns.get(member.instance, 1.0)
        return self._order(phase, member.instance, member.account, slowdown), member.turn

    def _set_for(self, name: str, phase: Phase, profile: EngineProfile) -> CandidateSet:
        sets = self._sets.setdefault((name, phase), [])
        for group in sets:
            if group.profile is profile:
                return group
        sets.append(CandidateSet(phase, profile, Ranking(partial(self._least_loaded_first, phase))))
        return sets[-1]
