"""What the gateway's decisions may read about the cluster."""

from typing import Protocol

from kvrelay.v1.cluster_pb2 import Settings
from kvrelay_core.timing import Timings
from kvrelay_sidecar.cluster.directory import Directory


class ControlState(Protocol):
    """The state of the stream to the control plane. `ControlLink` explains each field."""

    joined: bool
    expects_successor: bool
    settings: Settings
    timings: Timings


class ClusterView(Protocol):
    """The part of `GatewayContext` that does no I/O. The simulation supplies its own."""

    @property
    def control(self) -> ControlState: ...
    @property
    def directory(self) -> Directory: ...
    @property
    def shutting_down(self) -> bool: ...
