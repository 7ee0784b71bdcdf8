"""The cluster, as the gateway's requests use it."""

from dataclasses import dataclass, field
from typing import Protocol

from kvrelay.v1.cluster_pb2 import JoinResponse, RunningRequest
from kvrelay_sidecar.control_link import ControlLink
from kvrelay_sidecar.directory import Directory
from kvrelay_sidecar.engine.instance import Instance
from kvrelay_sidecar.metrics import Metrics
from kvrelay_sidecar.peers import Engines


class OpenRequest(Protocol):
    """A request that the control plane knows of, or will when it is back."""

    def receive(self, message: JoinResponse) -> None: ...
    def control_lost(self) -> None: ...
    def running(self) -> RunningRequest | None: ...


@dataclass(frozen=True, slots=True)
class Cluster:
    control: ControlLink
    directory: Directory
    instance: Instance
    engines: Engines
    metrics: Metrics
    requests: dict[str, OpenRequest] = field(default_factory=dict)
