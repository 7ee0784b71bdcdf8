"""Tells decode engines whom to connect to ahead of need, and whom to let go of."""

import itertools

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import JoinResponse
from kvrelay.v1.connector_pb2 import Command, Disconnect, Warm
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.candidates import CandidateSets, Phase
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.registry import Registry

MAX_WARMED = 16
"""Links per newcomer and duty. In a larger fleet, the others connect with their first pull."""


class Warming:
    def __init__(self, context: Context, registry: Registry, pools: CandidateSets) -> None:
        self._context = context
        self._registry = registry
        self._pools = pools
        self._warmed: dict[str, tuple[str, set[Phase]]] = {}
        """For each instance, its engine's incarnation and the duties that it has been ready for."""
        self._offsets = itertools.count(step=MAX_WARMED)

    def follow(self, instance: Instance) -> None:
        if self._warmed.get(instance.id, ("",))[0] != instance.incarnation:
            self.forget(instance)
        if instance.state == types.INSTANCE_STATE_READY and instance.incarnation:
            _, duties = self._warmed.setdefault(instance.id, (instance.incarnation, set()))
            for duty in Phase:
                if duty.suits(instance.role) and duty not in duties:
                    duties.add(duty)
                    self._introduce(instance, duty)

    def forget(self, instance: Instance) -> None:
        incarnation, duties = self._warmed.pop(instance.id, ("", set()))
        if Phase.PREFILL in duties:
            # To all of them: who has pulled from it under an earlier control plane is not known.
            others = (other.id for other in self._registry.serving(instance.model))
            command = Command(disconnect=Disconnect(incarnation=incarnation))
            readers = tuple(name for name in others if name != instance.id)
            self._context.broadcast(readers, JoinResponse(command=command))

    def _introduce(self, newcomer: Instance, duty: Phase) -> None:
        links: list[tuple[Instance, Instance, str]] = []
        for pool in self._pools.doing(duty.other, newcomer.model):
            for member in pool.members.values():
                ends = newcomer, member.instance
                prefill, decode = ends if duty is Phase.PREFILL else ends[::-1]
                if prefill is not decode and (transport := prefill.transport_to(decode)):
                    links.append((prefill, decode, transport))
        start = next(self._offsets) % len(links) if len(links) > MAX_WARMED else 0
        for prefill, decode, transport in (links[start:] + links[:start])[:MAX_WARMED]:
            engine = prefill.status.engine
            warm = self._context.command(decode.id).warm
            warm.MergeFrom(
                Warm(incarnation=engine.incarnation, ranks=engine.ranks, topology=engine.topology)
            )
            warm.transport = transport
