"""What all of a gateway's requests share."""

from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.v1.cluster_pb2 import JoinResponse, RunningRequest
from kvrelay_core.control_link import ControlLink
from kvrelay_core.quarantine import Quarantined
from kvrelay_sidecar.cluster.directory import Directory
from kvrelay_sidecar.cluster.leg_client import LegClient
from kvrelay_sidecar.engine.status import Instance
from kvrelay_sidecar.telemetry.metrics import Metrics


class OpenRequest(Protocol):
    """A request that the control plane knows of, or is told of when the sidecar next joins it."""

    def receive(self, message: JoinResponse) -> None: ...
    def engine_lost(self, instance_id: str, cause: str) -> None: ...
    def control_lost(self) -> None: ...
    def running(self) -> RunningRequest | None: ...


@dataclass(frozen=True, slots=True)
class GatewayContext:
    """The parts of the sidecar that a request uses. It is also the requests' `ClusterView`."""

    control: ControlLink
    directory: Directory
    instance: Instance
    """This sidecar's own instance, or its rank 0 if the engine is data-parallel."""
    leg_client: LegClient
    metrics: Metrics
    requests: dict[str, OpenRequest] = field(default_factory=dict)
    """By the request id that the control plane knows."""
    quarantined: Quarantined = field(default_factory=Quarantined)

    @property
    def shutting_down(self) -> bool:
        return self.instance.draining
