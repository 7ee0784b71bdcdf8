"""Which links a check tries, and which instances it has to leave out."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import product

from kvrelay.v1.admin_pb2 import Instance
from kvrelay.v1.types_pb2 import INSTANCE_STATE_READY, ROLE_FFN, InstanceState
from kvrelay_controlplane.fleet.candidates import DECODE, PREFILL
from kvrelay_controlplane.fleet.profiles import EngineProfiles
from kvrelay_core.names import word


@dataclass(slots=True)
class Link:
    """A pair of instances to test, and the path that KV takes between them."""

    prefill: Instance
    decode: Instance
    transport: str
    same_host: bool
    pairs: int = 1
    """How many pairs of instances it stands for, itself included."""

    def __str__(self) -> str:
        return f"{self.prefill.id} → {self.decode.id}"


@dataclass(frozen=True, slots=True)
class Omission:
    """An instance that is at neither end of any link."""

    instance: str
    reason: str
    is_fault: bool = False
    """Whether it is ready and has possible partners, but is compatible with none of them."""


@dataclass(slots=True)
class Selection:
    """The links that a check tests, and the instances that none of them includes."""

    links: list[Link] = field(default_factory=list)
    omissions: list[Omission] = field(default_factory=list)


def select_links(
    instances: Iterable[Instance], source: str, sink: str, *, every_pair: bool
) -> Selection:
    """Choose one of each set of equivalent links, or else every pair.

    Two links are equivalent if they have the same model and the same engine profile at each end,
    and if both stay within a host or both do not. `source` and `sink` can each fix one end.
    """
    engines = [instance for instance in instances if instance.role != ROLE_FFN]
    ready = [instance for instance in engines if instance.state == INSTANCE_STATE_READY]
    profiles = EngineProfiles()
    profile = {instance.id: profiles.of(instance.engine) for instance in ready}
    hosts = {instance.id: _hosts(instance) for instance in ready}

    links: dict[object, Link] = {}
    linked: set[str] = set()
    obstacles: dict[str, str] = {}
    for prefill, decode in _candidates(ready, source, sink):
        p, d = prefill.id, decode.id
        fit = profile[p].feeding(profile[d])
        if fit.obstacle:
            obstacles.setdefault(p, f"it cannot be paired with {d}: {fit.obstacle}")
            obstacles.setdefault(d, f"it cannot be paired with {p}: {fit.obstacle}")
            continue
        linked.update((p, d))
        same_host = hosts[p] == hosts[d]
        key = (p, d) if every_pair else (prefill.model, profile[p], profile[d], same_host)
        if key in links:
            links[key].pairs += 1
        else:
            links[key] = Link(prefill, decode, fit.transport, same_host)

    wanted = [i for i in engines if not (source or sink) or i.id in (source, sink)]
    omissions = [_omission(i, obstacles.get(i.id, "")) for i in wanted if i.id not in linked]
    return Selection(list(links.values()), omissions)


def _candidates(
    ready: list[Instance], source: str, sink: str
) -> Iterator[tuple[Instance, Instance]]:
    """Any engine can do either job, so an instance that is named is taken whatever its role."""
    prefills = [i for i in ready if (i.id == source if source else PREFILL.suits(i.role))]
    decodes = [i for i in ready if (i.id == sink if sink else DECODE.suits(i.role))]
    for prefill, decode in product(prefills, decodes):
        if prefill is not decode and prefill.model == decode.model:
            yield prefill, decode


def _hosts(instance: Instance) -> set[str]:
    return {rank.address.rpartition(":")[0] for rank in instance.engine.ranks}


def _omission(instance: Instance, obstacle: str) -> Omission:
    if instance.state != INSTANCE_STATE_READY:
        state = f"it is {word(InstanceState.DESCRIPTOR, instance.state)}"
        return Omission(instance.id, f"{state} ({instance.detail})" if instance.detail else state)
    if obstacle:
        return Omission(instance.id, obstacle, is_fault=True)
    return Omission(instance.id, f"it has no ready partner that serves {instance.model}")
