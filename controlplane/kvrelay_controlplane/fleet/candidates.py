"""The ready instances, kept in order of load, so that a choice never has to look at them all."""

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum

from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Account
from kvrelay_controlplane.fleet.prefix_index import Hits, positions
from kvrelay_controlplane.fleet.profiles import EngineProfile
from kvrelay_controlplane.fleet.ranking import MAX_MEASURE, TURN_BITS, Ranking

SMALL_POOL = 8
"""Up to this size, every member is on the shortlist."""
_LIGHTEST, _HOLDERS, _PATIENCE = 2, 3, 16
"""In a larger pool: how many are listed for their load, how many for their prefix, and how far
down the order of load it is worth looking for room."""


class Phase(IntEnum):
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
Load = Callable[[Phase, Instance, Account], float]


@dataclass(eq=False, slots=True)
class Member:
    """An instance's place in one pool."""

    instance: Instance
    account: Account
    bit: int
    turn: int
    """Those who have waited longest for work go first among equals."""


class CandidateSet:
    """The instances of one kind that do one duty under one model name."""

    def __init__(self, duty: Phase, kind: EngineProfile, load: Load) -> None:
        self.duty, self.kind, self.load = duty, kind, load
        self.members: dict[str, Member] = {}
        self._by_load = Ranking(self._place_by_load)
        self._by_room = Ranking(_place_by_room)
        self._by_position: dict[int, Member] = {}
        self._mask = 0

    def add(self, member: Member) -> None:
        self.members[member.instance.id] = member
        self.note_change(member)
        if member.bit:
            self._by_position[member.bit.bit_length() - 1] = member
            self._mask |= member.bit

    def remove(self, member: Member) -> None:
        del self.members[member.instance.id]
        self._by_load.remove(member)
        self._by_room.remove(member)
        self._by_position.pop(member.bit.bit_length() - 1, None)
        self._mask &= ~member.bit

    def note_change(self, member: Member) -> None:
        self._by_load.changed.add(member)
        self._by_room.changed.add(member)

    def shortlist(self, tokens: int, hits: Hits, avoid: Collection[str], draw: int) -> list[Member]:
        """The least loaded with room for the prompt, and some that hold more of it than they do.

        `draw` varies which holders are tried where there are many.
        """
        if len(self.members) <= SMALL_POOL:
            return _fitting(self.members.values(), tokens, avoid)
        lightest = itertools.islice(self._by_load.in_order(), _PATIENCE)
        chosen = _fitting(lightest, tokens, avoid, _LIGHTEST)
        chosen = chosen or list(itertools.islice(self.with_room(tokens, avoid), _LIGHTEST))
        listed, wanted = 0, _HOLDERS
        for member in chosen:
            listed |= member.bit
        for _, holders in hits:
            if holders & listed or not wanted:
                break
            if ours := holders & self._mask:
                # The better of two drawn at random spreads load nearly as well as the best of all.
                candidates = positions(ours, draw % ours.bit_length())
                drawn = list(itertools.islice(candidates, min(2, wanted)))
                chosen += _fitting(map(self._by_position.__getitem__, drawn), tokens, avoid)
                wanted -= len(drawn)
        return chosen

    def with_room(self, tokens: int, avoid: Collection[str]) -> Iterator[Member]:
        """All that have room for the prompt, the roomiest first."""
        for member in self._by_room.in_order():
            if not member.account.has_room(tokens):
                return
            if member.instance.id not in avoid:
                yield member

    def _place_by_load(self, member: Member) -> tuple[float, int]:
        return self.load(self.duty, member.instance, member.account), member.turn


def _place_by_room(member: Member) -> tuple[float, int]:
    """An empty pool has room for any one prompt."""
    account = member.account
    room = min(account.pool - account.blocks, MAX_MEASURE - 1)
    return MAX_MEASURE - room if account.blocks else 0, member.turn


def _fitting(
    members: Iterable[Member], tokens: int, avoid: Collection[str], most: int = -1
) -> list[Member]:
    found = []
    for member in members:
        if member.account.has_room(tokens) and member.instance.id not in avoid:
            found.append(member)
            if len(found) == most:
                break
    return found


class CandidateSets:
    def __init__(self, load: Load) -> None:
        self._load = load
        self._pools: dict[tuple[str, Phase], list[CandidateSet]] = {}
        self._places: dict[str, list[tuple[str, CandidateSet, Member]]] = {}
        # Newcomers go before all that have had a turn, and in the order in which they came.
        self._arrivals = itertools.count()
        self._turns = itertools.count(1 << (TURN_BITS - 8))

    def doing(self, duty: Phase, model: str, avoid: Collection[str] = ()) -> list[CandidateSet]:
        """The pools that have somebody besides those to `avoid`."""
        pools = self._pools.get((model, duty), [])
        return [p for p in pools if any(m not in avoid for m in p.members)] if avoid else pools

    def enrol(self, instance: Instance, account: Account) -> None:
        """Put an instance in the pools where it now belongs, and in no others."""
        self.withdraw(instance.id)
        if instance.state != types.INSTANCE_STATE_READY or instance.kind is None:
            return
        places = self._places[instance.id] = []
        names = dict.fromkeys(model.name for model in instance.models)
        for name, duty in itertools.product(names, Phase):
            if duty.suits(instance.role):
                pool = self._pool(name, duty, instance.kind)
                member = Member(instance, account, instance.bit, next(self._arrivals))
                pool.add(member)
                places.append((name, pool, member))

    def withdraw(self, instance_id: str) -> None:
        for name, pool, member in self._places.pop(instance_id, ()):
            pool.remove(member)
            if not pool.members:
                self._pools[name, pool.duty].remove(pool)
                if not self._pools[name, pool.duty]:
                    del self._pools[name, pool.duty]

    def note_change(self, instance_id: str) -> None:
        for _, pool, member in self._places.get(instance_id, ()):
            pool.note_change(member)

    def note_turn(self, duty: Phase, instance_id: str) -> None:
        """Send an instance to the back among its equals, so that ties go round."""
        for _, pool, member in self._places.get(instance_id, ()):
            if pool.duty is duty:
                member.turn = next(self._turns)
                pool.note_change(member)

    def order_by(self, load: Load) -> None:
        self._load = load
        for pool in itertools.chain.from_iterable(self._pools.values()):
            pool.load = load
            for member in pool.members.values():
                pool.note_change(member)

    def _pool(self, name: str, duty: Phase, kind: EngineProfile) -> CandidateSet:
        pools = self._pools.setdefault((name, duty), [])
        for pool in pools:
            if pool.kind is kind:
                return pool
        pools.append(CandidateSet(duty, kind, self._load))
        return pools[-1]
