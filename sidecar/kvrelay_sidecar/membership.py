"""Speaks for the engine and the gateway to the control plane, and hands out what it says."""

from kvrelay.v1.cluster_pb2 import Heartbeat, InstanceStatus, JoinRequest, JoinResponse, Register
from kvrelay.v1.connector_pb2 import Report
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.relay import ConnectorRelay
from kvrelay_sidecar.gateway.cluster import Cluster


class Membership:
    def __init__(
        self,
        identity: Register,
        cluster: Cluster,
        engine: EngineClient,
        relay: ConnectorRelay,
    ) -> None:
        self._identity = identity
        self._cluster = cluster
        self._instance = cluster.instance
        self._engine = engine
        self._relay = relay
        self._instance.on_change = self._status_changed

    def registration(self) -> Register:
        running = (request.running() for request in self._cluster.requests.values())
        register = Register(status=self._instance.status, requests=filter(None, running))
        register.MergeFrom(self._identity)
        return register

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(active_legs=self._engine.active_legs)

    def receive(self, message: JoinResponse) -> None:
        control = self._cluster.control
        match kind := message.WhichOneof("kind"):
            case "settings":
                self._instance.set_pulse(control.pulse)
                self._relay.send_timing()
            case "directory":
                self._cluster.directory.apply(message.directory, control.pulse.silence_timeout)
                if message.directory.complete:
                    self._relay.relay_to(self._report)
                    self._report_usage()
            case "command":
                self._relay.command(message.command)
            case "pairing" | "refusal" | "prefill_leg" | "transfer_ended":
                if request := self._cluster.requests.get(getattr(message, kind).request_id):
                    request.receive(message)

    def control_lost(self) -> None:
        self._relay.relay_to(None)
        directory = self._cluster.directory
        directory.control_lost()
        directory.observe(directory.own_id, self._instance.status)
        for request in self._cluster.requests.values():
            request.control_lost()

    def _status_changed(self, status: InstanceStatus) -> None:
        self._cluster.control.send(JoinRequest(status=status))
        self._cluster.directory.observe(self._identity.instance_id, status)
        self._report_usage()

    def _report(self, report: Report) -> None:
        self._cluster.control.send(JoinRequest(report=report))

    def _report_usage(self) -> None:
        """Spare a control plane that has just met the engine the wait for its next heartbeat."""
        if self._relay.usage and self._instance.is_up:
            self._report(Report(usage=self._relay.usage))
