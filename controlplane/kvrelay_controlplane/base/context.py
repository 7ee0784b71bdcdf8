"""What every part of the logic shares while it handles an event."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.v1.cluster_pb2 import JoinResponse
from kvrelay.v1.connector_pb2 import Command
from kvrelay_controlplane.base.deadlines import Deadlines
from kvrelay_controlplane.base.effects import Broadcast, Effect, Send
from kvrelay_controlplane.base.policy import Policy

MAX_NAME = 256
"""The longest id that the control plane keeps, in characters."""
MAX_DETAIL = 1024
"""A peer's explanation is cut to this many characters."""


@dataclass(slots=True)
class Context:
    policy: Policy
    new_id: Callable[[], str]
    wall_time: Callable[[float], float]
    term: int = 0
    now: float = 0.0
    transfers_watched: bool = True
    deadlines: Deadlines = field(default_factory=Deadlines)
    effects: list[Effect] = field(default_factory=list)

    def emit(self, effect: Effect) -> None:
        self.effects.append(effect)

    def send(self, instance_id: str, message: JoinResponse) -> None:
        self.effects.append(Send(instance_id, message))

    def broadcast(self, instance_ids: tuple[str, ...], message: JoinResponse) -> None:
        if instance_ids:
            self.effects.append(Broadcast(instance_ids, message))

    def message(self, instance_id: str) -> JoinResponse:
        """Send a blank, for the caller to fill in. Protobuf would copy a part made beforehand."""
        message = JoinResponse()
        self.effects.append(Send(instance_id, message))
        return message

    def settings(self, protocol_version: int) -> JoinResponse:
        message = JoinResponse(settings=self.policy.settings())
        message.settings.term, message.settings.protocol_version = self.term, protocol_version
        return message

    def command(self, instance_id: str) -> Command:
        return self.message(instance_id).command

    def release(self, prefill: str, lease_id: str) -> None:
        self.message(prefill).command.release.lease_id = lease_id

    def abandon(self, decode: str, transfer_id: str) -> None:
        self.message(decode).command.abandon.transfer_id = transfer_id
