"""A client's request, from its gateway's first question to its end."""

import re
from dataclasses import dataclass, field

from kvrelay.v1.admin_pb2 import Transfer
from kvrelay.v1.cluster_pb2 import TrialAnswer
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Claim

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


@dataclass(eq=False, slots=True)
class Trial:
    """Where an operator wants one request to run, and what has come of it. See trials.py."""

    id: str
    gateway: Instance
    prefill: str
    """Empty if the decode instance is to compute the prompt itself."""
    decode: str
    checksum: bool
    answer: TrialAnswer | None = None
    has_transfer: bool = False
    transfer: Transfer | None = None
    """That transfer's record, once it is final."""


@dataclass(eq=False, slots=True)
class Request:
    id: str
    gateway: str
    model: str
    prompt_tokens: int
    """The gateway's estimate."""
    order: int
    """Its turn among requests of equal priority."""
    asked: float
    priority: int = 0
    client_request_id: str = ""
    traceparent: str = ""
    local_reason: str = ""
    avoid: set[str] = field(default_factory=set)
    keys: list[int] = field(default_factory=list)
    end_tokens: list[int] = field(default_factory=list)
    """With `keys`, its `Prefix`."""
    claim: Claim | None = None
    """On the instance that answers it. None while it is queued."""
    transfer_id: str = ""
    trial: Trial | None = None

    @property
    def trace_id(self) -> str:
        match = _TRACEPARENT.match(self.traceparent)
        return match[1] if match else ""
