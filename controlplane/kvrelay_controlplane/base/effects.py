"""What the logic returns for the shell to do: messages to deliver, and events to record."""

from dataclasses import dataclass

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1.cluster_pb2 import JoinResponse, Pairing, Refusal
from kvrelay.v1.connector_pb2 import LegCounted


@dataclass(slots=True)
class Send:
    """Put the message on an instance's stream."""

    instance_id: str
    message: JoinResponse


@dataclass(slots=True)
class Broadcast:
    """Put the message on the streams of several instances, skipping those that have none."""

    instance_ids: tuple[str, ...]
    message: JoinResponse


@dataclass(slots=True)
class Disconnect:
    """End an instance's stream. The cluster has already dropped the instance."""

    instance_id: str
    why: str


@dataclass(slots=True)
class InstanceChanged:
    """An instance joined or left, or its entry in the directory changed."""

    instance: admin.Instance
    removed: bool = False


@dataclass(slots=True)
class RequestAnswered:
    """A gateway was told where a request runs, or that it cannot."""

    answer: Pairing | Refusal
    model: str
    traceparent: str
    waited: float
    """Seconds from the gateway's question to this answer."""


@dataclass(slots=True)
class FirstTokenTimed:
    """A request's seconds to its first token, beside those that its plan had forecast."""

    seconds: float
    forecast: float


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
    """One attempt failed. Its transfer may go on with another."""

    transfer_id: str
    trace_id: str
    attempt: admin.Attempt


@dataclass(slots=True)
class LinkChanged:
    """A link was taken out of use after repeated failures, or a probe brought it back."""

    prefill: str
    decode: str
    in_use: bool


@dataclass(slots=True)
class TrialFinished:
    """A trial that `Cluster.start_trial` began has its outcome."""

    trial_id: str
    outcome: admin.RunTrialResponse


Effect = (
    Send
    | Broadcast
    | Disconnect
    | InstanceChanged
    | RequestAnswered
    | FirstTokenTimed
    | TransferChanged
    | TransferFinished
    | AttemptFailed
    | LinkChanged
    | TrialFinished
    | LegCounted
)
