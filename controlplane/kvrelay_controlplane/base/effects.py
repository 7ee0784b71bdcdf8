"""What the cluster's logic asks of the world: messages to deliver, and news to record."""

from dataclasses import dataclass

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1.cluster_pb2 import JoinResponse, Pairing, Refusal


@dataclass(slots=True)
class Send:
    """Put this on an instance's stream."""

    instance_id: str
    message: JoinResponse


@dataclass(slots=True)
class Broadcast:
    """Put this on several instances' streams, where they still have one."""

    instance_ids: tuple[str, ...]
    message: JoinResponse


@dataclass(slots=True)
class Disconnect:
    """End an instance's stream. The cluster has already dropped the instance."""

    instance_id: str
    why: str


@dataclass(slots=True)
class InstanceChanged:
    instance: admin.Instance
    removed: bool = False


@dataclass(slots=True)
class RequestAnswered:
    """A gateway was told where a request runs, or that it cannot."""

    answer: Pairing | Refusal
    model: str
    traceparent: str
    waited: float


@dataclass(slots=True)
class TransferChanged:
    """A live transfer began, changed state or began another attempt."""

    transfer: admin.Transfer


@dataclass(slots=True)
class TransferFinished:
    """A transfer's final record, with its timelines."""

    transfer: admin.Transfer
    traceparent: str


@dataclass(slots=True)
class AttemptFailed:
    transfer_id: str
    trace_id: str
    attempt: admin.Attempt


@dataclass(slots=True)
class LinkChanged:
    prefill: str
    decode: str
    in_use: bool


@dataclass(slots=True)
class TrialFinished:
    trial_id: str
    outcome: admin.RunTrialResponse


Effect = (
    Send
    | Broadcast
    | Disconnect
    | InstanceChanged
    | RequestAnswered
    | TransferChanged
    | TransferFinished
    | AttemptFailed
    | LinkChanged
    | TrialFinished
)
