"""Tells decode engines to connect to sources before the first pull, and to drop lost ones."""

import itertools

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import JoinResponse
from kvrelay.v1.connector_pb2 import Command, Disconnect, Warm
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.candidates import CandidateSets, Phase
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.registry import Registry

MAX_WARMED = 16
"""The most links warmed for a new engine in each phase. Others connect with their first pull."""


class Warming:
    """Sends `Warm` when an engine is first ready for a phase, and `Disconnect` when it is gone."""

    def __init__(self, context: Context, registry: Registry, candidates: CandidateSets) -> None:
        self._context = context
        self._registry = registry
        self._candidates = candidates
        self._warmed: dict[str, tuple[str, set[Phase]]] = {}
        """For each instance, its engine's incarnation and the phases that it has been ready for."""
        self._lenders: set[str] = set()
        """Those whose engines may have been the source of a loan, whatever their role."""
        self._offsets = itertools.count(step=MAX_WARMED)
        """Rotates which links are warmed where there are too many, so that all get their share."""

    def follow(self, instance: Instance) -> None:
        if self._warmed.get(instance.id, ("",))[0] != instance.incarnation:
            self.forget(instance)
        if instance.state == types.INSTANCE_STATE_READY and instance.incarnation:
            _, phases = self._warmed.setdefault(instance.id, (instance.incarnation, set()))
            if instance.takes_loans:
                self._lenders.add(instance.id)
            for phase in Phase:
                if phase.suits(instance.role) and phase not in phases:
                    phases.add(phase)
                    self._warm_links(instance, phase)

    def forget(self, instance: Instance) -> None:
        incarnation, phases = self._warmed.pop(instance.id, ("", set()))
        if Phase.PREFILL in phases or instance.id in self._lenders:
            self._lenders.discard(instance.id)
            # Tell every instance of the model: any may have pulled under an earlier leader.
            others = (other.id for other in self._registry.serving(instance.model))
            command = Command(disconnect=Disconnect(incarnation=incarnation))
            readers = tuple(name for name in others if name != instance.id)
            self._context.broadcast(readers, JoinResponse(command=command))

    def _warm_links(self, newcomer: Instance, phase: Phase) -> None:
        links: list[tuple[Instance, Instance, str]] = []
        for group in self._candidates.find(phase.other, newcomer.model):
            for member in group.members.values():
                ends = newcomer, member.instance
                source, sink = ends if phase is Phase.PREFILL else ends[::-1]
                if source is not sink and (transport := source.transport_to(sink)):
                    links.append((source, sink, transport))
        start = next(self._offsets) % len(links) if len(links) > MAX_WARMED else 0
        for source, sink, transport in (links[start:] + links[:start])[:MAX_WARMED]:
            engine = source.status.engine
            warm = Warm(ranks=engine.ranks, topology=engine.topology, transport=transport)
            warm.incarnation = engine.incarnation
            self._context.command(sink.id).warm.CopyFrom(warm)
