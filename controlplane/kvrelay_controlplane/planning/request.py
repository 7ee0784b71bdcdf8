"""A client's request, from its gateway's first question to its end."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from kvrelay.v1 import cluster_pb2
from kvrelay.v1.admin_pb2 import Transfer
from kvrelay.v1.cluster_pb2 import TrialAnswer
from kvrelay_controlplane.base.context import MAX_NAME
from kvrelay_controlplane.base.objectives import Objectives
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.ledger import Claim

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


@dataclass(eq=False, slots=True)
class Trial:
    """Where an operator wants one request to run, and its result. See requests/trials.py."""

    id: str
    gateway: Instance
    prefill: str
    """Empty if the decode instance is to compute the prompt itself."""
    decode: str
    checksum: bool
    answer: TrialAnswer | None = None
    has_transfer: bool = False
    """Whether its plan has a transfer, whose record it must then wait for."""
    transfer: Transfer | None = None
    """That transfer's final record, which the `Tracker` leaves here."""


class Tenant(NamedTuple):
    """`kvrelay.v1.Tenant`. The name is empty for a request whose gateway has no tenants."""

    name: str = ""
    weight: float = 1.0
    max_requests: int = 0

    @classmethod
    def from_proto(cls, tenant: cluster_pb2.Tenant) -> Self:
        weight = tenant.weight if 1e-6 <= tenant.weight <= 1e6 else 1.0
        return cls(tenant.name[:MAX_NAME], weight, tenant.max_requests)


@dataclass(eq=False, slots=True)
class Request:
    """One prompt that a gateway has asked about. `Admission` writes all of it but `suspect`, and
    what the `Planner` has found out."""

    id: str
    gateway: str
    model: str
    prompt_tokens: int
    """The gateway's estimate of the prompt's length. Gateways do not tokenize."""
    order: int
    """Its place in the order of arrival, which it keeps when its gateway asks again."""
    asked: float
    priority: int = 0
    tenant: Tenant = field(default_factory=Tenant)
    tenant_running: int = 0
    """How many admitted requests its tenant had when it was last planned."""
    may_be_held: bool = False
    """Whether it has a tenant, and no engine has begun on it yet."""
    is_held: bool = False
    """Whether it was `Unplaced.HELD` when it was last planned."""
    client_request_id: str = ""
    traceparent: str = ""
    local_reason: str = ""
    """Why it runs on one engine, as its gateway said or its plan says. Else empty."""
    avoid: set[str] = field(default_factory=set)
    """The instances that its gateway does not want, such as those that have failed it."""
    keys: list[int] = field(default_factory=list)
    end_tokens: list[int] = field(default_factory=list)
    """`keys[i]` is the hash of the prompt up to `end_tokens[i]`, for the prefix index."""
    may_borrow: bool = False
    """Whether its plan may begin with a loan, which its gateway must be new enough to run."""
    has_media: bool = False
    why_not_striped: str = ""
    """As in `kvrelay.v1.Request`."""
    holder: str = ""
    """If the request is a `Move`, the draining instance that has all of its prompt cached."""
    has_client: bool = True
    """False for a move that only takes a conversation's cache to another engine."""
    tokens_held: int = 0
    """The longest prefix of its prompt that any engine held when it was planned."""
    weighs_evictions: bool = True
    """False while some engine that could answer is of a release that does not report its cache's
    age. That engine would otherwise look free of charge, and get nearly every new prompt."""
    committed: bool = False
    """Whether it must not be refused for missing an objective: see `PairRequest`."""
    served_model: str = ""
    """The engines' own name for its model, once it has been planned."""
    objectives: Objectives = field(default_factory=Objectives)
    is_paced: bool = False
    """Whether it is planned by those. It is judged by them in any case."""
    forecast: float = 0.0
    """The seconds from `asked` to its first token under its latest plan, or 0 if not predicted."""
    unhindered: float = 0.0
    """If no other request was forecast to delay it, that forecast without overheads. Else 0."""
    long_wait: tuple[float, float] | None = None
    """If it was forecast to wait long behind others: that wait before any correction, and the rest
    of `forecast`."""
    prefill_seconds: float = 0.0
    """How long an idle engine would take to compute what the cluster lacks of its prompt."""
    step_seconds: float = 0.0
    """How long each token of its answer was forecast to take."""
    reports_progress: bool = False
    """Whether the engine that answers it says how far it has got."""
    claim: Claim | None = None
    """The claim of the leg that answers. None while the request is queued."""
    transfers: list[str] = field(default_factory=list)
    """The ids of its transfers in chain order, including those that are over."""
    trial: Trial | None = None
    lost_engines: int | None = None
    """How many engines it had lost when its gateway asked, or None if that does not count them."""
    suspect: bool = False
    """Whether it may have stopped an engine. The `Tracker` also sets this, when a source fails."""

    @property
    def trace_id(self) -> str:
        match = _TRACEPARENT.match(self.traceparent)
        return match[1] if match else ""
