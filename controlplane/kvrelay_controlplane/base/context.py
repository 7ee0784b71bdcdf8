"""What every part of the logic shares while it handles an event."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.v1.cluster_pb2 import JoinResponse
from kvrelay.v1.connector_pb2 import Command
from kvrelay_controlplane.base.deadlines import Deadlines
from kvrelay_controlplane.base.effects import Broadcast, Effect, Send
from kvrelay_controlplane.base.objectives import Objectives
from kvrelay_controlplane.base.policy import Policy

MAX_NAME = 256
"""The longest id that the control plane keeps, in characters."""
MAX_DETAIL = 1024
"""A peer's explanation is cut to this many characters."""


@dataclass(slots=True)
class Context:
    """The policy, the time and the deadlines, and the effects of the event being handled."""

    policy: Policy
    new_id: Callable[[], str]
    """Makes a random string, for an id or a read token."""
    wall_time: Callable[[float], float]
    """Turns a value of `now` into seconds since 1970."""
    term: int = 0
    """This leader's term, or 0 if the cluster has no standby control planes."""
    now: float = 0.0
    """When the current event happened, in seconds on a clock that never goes back."""
    transfers_watched: bool = True
    """Whether anybody wants `TransferChanged`, which is costly to build."""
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
        """Queue an empty message and return it for the caller to fill in, which avoids a copy."""
        message = JoinResponse()
        self.effects.append(Send(instance_id, message))
        return message

    def settings(self, protocol_version: int, objectives: Objectives) -> JoinResponse:
        message = JoinResponse(settings=self.policy.settings(objectives))
        message.settings.term, message.settings.protocol_version = self.term, protocol_version
        return message

    def command(self, instance_id: str) -> Command:
        return self.message(instance_id).command

    def release(self, source: str, lease_id: str) -> None:
        """Tell a source to unpin the blocks of a lease."""
        self.message(source).command.release.lease_id = lease_id

    def abandon(self, sink: str, transfer_id: str) -> None:
        """Tell a sink to stop waiting for a transfer, and to compute the tokens that it lacks."""
        self.message(sink).command.abandon.transfer_id = transfer_id
