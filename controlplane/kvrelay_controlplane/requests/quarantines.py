"""Passes one gateway's quarantine of a request on to the others, where its retry may arrive."""

from dataclasses import dataclass, field

from kvrelay.v1.cluster_pb2 import JoinResponse, Quarantine
from kvrelay_controlplane.base.context import Context
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_core.quarantine import Quarantined


@dataclass(slots=True)
class Quarantines:
    """Keeps the list only for gateways that join later. Gateways do the refusing."""

    _context: Context
    _registry: Registry
    _list: Quarantined = field(default_factory=Quarantined, init=False)

    def add(self, entry: Quarantine) -> None:
        self._list.add(self._context.now, entry)
        if kept := self._list.find(self._context.now, entry.digest):
            gateways = tuple(instance.id for instance in self._registry if not instance.is_ffn)
            self._context.broadcast(gateways, JoinResponse(quarantine=kept))

    def tell(self, joined: Instance) -> None:
        for entry in () if joined.is_ffn else self._list.entries(self._context.now):
            self._context.send(joined.id, JoinResponse(quarantine=entry))
