"""The cluster, as the gateway's requests use it."""

from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.v1.cluster_pb2 import JoinResponse, RunningRequest
from kvrelay_core.control_link import ControlLink
from kvrelay_sidecar.cluster.directory import Directory
from kvrelay_sidecar.cluster.leg_client import Engines
from kvrelay_sidecar.engine.status import Instance
from kvrelay_sidecar.telemetry.metrics import Metrics


class OpenRequest(Protocol):
    """A request that the control plane knows of, or will when it is back."""

    def receive(self, message: JoinResponse) -> None: ...
    def control_lost(self) -> None: ...
    def running(self) -> RunningRequest | None: ...


@dataclass(frozen=True, slots=True)
class GatewayContext:
    control: ControlLink
    directory: Directory
    instance: Instance
    engines: Engines
    metrics: Metrics
    requests: dict[str, OpenRequest] = field(default_factory=dict)
