"""A client's request, from its gateway's first question to its end."""

import re
from dataclasses import dataclass, field

from kvrelay_controlplane.ledger import Claim

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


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

    @property
    def trace_id(self) -> str:
        match = _TRACEPARENT.match(self.traceparent)
        return match[1] if match else ""
