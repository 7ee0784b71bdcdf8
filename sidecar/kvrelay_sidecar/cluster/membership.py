"""Represents an engine to the control plane, and passes the control plane's messages on."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable

from kvrelay.v1.cluster_pb2 import (
    HandedOver,
    HandOver,
    Heartbeat,
    InstanceStatus,
    JoinRequest,
    JoinResponse,
    Register,
)
from kvrelay.v1.connector_pb2 import Report
from kvrelay.v1.types_pb2 import Adapter
from kvrelay_core.control_link import ControlLink
from kvrelay_core.names import dp_instance_id
from kvrelay_sidecar.cluster.directory import READY, Directory
from kvrelay_sidecar.engine.client import EngineClient
from kvrelay_sidecar.engine.server import Server


class Membership:
    """One instance's side of a stream to the control plane. Each data-parallel rank has its own."""

    def __init__(
        self,
        identity: Register,
        dp_rank: int,
        control: ControlLink,
        directory: Directory,
        server: Server,
        engine: EngineClient,
    ) -> None:
        self.control = control
        self.hand_over: Callable[[int, HandOver], Awaitable[None]]
        """Carries out that order for a rank. It needs the gateway, so the sidecar supplies it."""
        self.want_adapters: Callable[[Iterable[Adapter]], None] = lambda _: None
        self._handover: asyncio.Task[None] | None = None
        self._identity = identity
        self._dp_rank = dp_rank
        self._directory = directory
        self._relay = server.relays[dp_rank]
        self._experts = server.experts
        self._engine = engine
        self._instance = server.instances[dp_rank]
        self._instance.on_change = self._status_changed
        directory.observe_own(time.monotonic(), dp_rank, self._instance.status)

    def registration(self) -> Register:
        register = Register(status=self._instance.status)
        register.MergeFrom(self._identity)
        register.instance_id = dp_instance_id(register.instance_id, self._dp_rank)
        if self.control.expects_successor:
            register.kept_open = True
            register.reports.extend(self._relay.replay())
        if known := self._directory.get(register.instance_id):
            register.last_role = known.role
        return register

    def heartbeat(self) -> Heartbeat:
        return Heartbeat(active_legs=self._engine.legs[self._dp_rank])

    def receive(self, message: JoinResponse) -> None:
        match message.WhichOneof("kind"):
            case "command":
                self._relay.command(message.command)
            case "settings":
                self._instance.set_timings(self.control.timings)
                self._relay.send_timing()
            case "directory" if message.directory.complete:
                self._relay.relay_to(self._report)
                self._report_latest()
            case "directory" if self._handover and self._is_resumed(message):
                self._stop_handover()
            case "hand_over":
                self._stop_handover()
                self._handover = asyncio.create_task(self._run_handover(message.hand_over))
            case "adapters":
                self.want_adapters(message.adapters.adapters)
            case "expert_map" if self._experts and self._dp_rank == 0:
                self._experts.receive(message.expert_map)

    def control_lost(self) -> None:
        self._stop_handover()
        self._relay.control_lost(expects_successor=self.control.expects_successor)
        self._directory.observe_own(time.monotonic(), self._dp_rank, self._instance.status)

    async def _run_handover(self, order: HandOver) -> None:
        await self.hand_over(self._dp_rank, order)
        self.control.send(JoinRequest(handed_over=HandedOver()))

    def _is_resumed(self, message: JoinResponse) -> bool:
        own_id = dp_instance_id(self._identity.instance_id, self._dp_rank)
        return any(peer.id == own_id and peer.state == READY for peer in message.directory.peers)

    def _stop_handover(self) -> None:
        if self._handover:
            self._handover.cancel()
            self._handover = None

    def _status_changed(self, status: InstanceStatus) -> None:
        self.control.send(JoinRequest(status=status))
        self._directory.observe_own(time.monotonic(), self._dp_rank, status)
        self._report_latest()

    def _report(self, report: Report) -> None:
        self.control.send(JoinRequest(report=report))

    def _report_latest(self) -> None:
        for report in self._relay.latest() if self._instance.is_up else ():
            self._report(report)
