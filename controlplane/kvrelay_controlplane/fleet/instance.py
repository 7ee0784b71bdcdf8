"""One instance: what its sidecar says, what operators have decided, and the state that follows."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated

import msgspec

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import InstanceStatus, Model, Peer
from kvrelay.v1.connector_pb2 import PullOrder
from kvrelay_controlplane.base.context import MAX_DETAIL
from kvrelay_controlplane.base.deadlines import Deadline
from kvrelay_controlplane.fleet.ledger import Account
from kvrelay_controlplane.fleet.profiles import EngineProfile, EngineProfiles

ROLES = (types.ROLE_PREFILL, types.ROLE_DECODE, types.ROLE_BOTH)
"""Those of an instance with an engine, among which an operator may choose."""
_DRAINING = (types.INSTANCE_STATE_DRAINING, types.INSTANCE_STATE_DRAINED)
_WORKING = (types.INSTANCE_STATE_READY, *_DRAINING)


class Hold(StrEnum):
    """From the mildest."""

    NONE = "none"
    DRAIN = "drain"
    EVICT = "evict"


@dataclass(frozen=True, slots=True)
class Decision:
    """What operators have decided about an instance id. It outlives every process."""

    hold: Hold = Hold.NONE
    role: types.Role.ValueType = types.ROLE_UNSPECIFIED

    def under(self, whole: "Decision") -> "Decision":
        """What holds for a data-parallel rank, given the decision about its whole sidecar."""
        return Decision(max(self.hold, whole.hold, key=list(Hold).index), self.role or whole.role)


class _ModelCard(msgspec.Struct):
    max_model_len: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


@dataclass(eq=False, slots=True)
class Instance:
    id: str
    sidecar_incarnation: str
    started_as: types.Role.ValueType
    url: str
    peer_url: str
    decision: Decision
    protocol_version: int = PROTOCOL_VERSION
    kept_open: bool = False
    """Whether it joined with the leases and loads of an earlier leader."""
    runs_trials: bool = False
    status: InstanceStatus = field(default_factory=InstanceStatus)
    engine: types.Engine | None = None
    models: list[Model] = field(default_factory=list)
    pinned_blocks: int = 0
    free_blocks: int = 0
    active_legs: int | None = None
    """From the last heartbeat. It covers legs that no control plane has placed."""
    silent: bool = False
    must_speak: Deadline = field(init=False)
    state: types.InstanceState.ValueType = types.INSTANCE_STATE_STARTING
    published: bytes = b""
    """The Directory that last told the others of it."""
    rebalanced_to: types.Role.ValueType = types.ROLE_UNSPECIFIED
    bit: int = 0
    """Its engine's in the prefix index, or 0 while its cache is unknown."""
    pace: float = 1.0
    """The time that it takes to prefill, as a multiple of what is typical."""

    # Taken from the status, since each request needs them and protobuf's fields are slow to read.
    model: str = ""
    incarnation: str = ""
    block_size: int = 0
    dp_rank: int | None = None
    kind: EngineProfile | None = None
    source: bytes = b""
    """The fields of a PullOrder that describe its engine."""

    @property
    def is_ffn(self) -> bool:
        return self.started_as == types.ROLE_FFN

    @property
    def role(self) -> types.Role.ValueType:
        if self.is_ffn:
            return self.started_as
        return self.decision.role or self.rebalanced_to or self.started_as

    @property
    def is_draining(self) -> bool:
        return self.state in _DRAINING

    @property
    def working_incarnation(self) -> str:
        """The engine that can be trusted to finish its work, if there is one."""
        return self.incarnation if self.state in _WORKING else ""

    def transport_to(self, decode: "Instance") -> str:
        """How that instance would read this one's blocks, or "" if they do not fit."""
        return self.kind.feeding(decode.kind).transport if self.kind and decode.kind else ""

    def take_status(self, status: InstanceStatus, kinds: EngineProfiles) -> None:
        self.status, engine = status, status.engine
        if self.is_ffn:
            self.model = status.ffn.model or self.model
            return
        if engine.incarnation != self.incarnation:
            self.pinned_blocks, self.free_blocks = 0, engine.total_blocks
        self.models = list(status.models) or self.models
        self.model = self.models[0].name if self.models else ""
        if not (engine.incarnation and engine.block_size and engine.total_blocks):
            self.engine, self.incarnation, self.kind = None, "", None
            return
        self.engine, self.incarnation, self.kind = engine, engine.incarnation, kinds.of(engine)
        self.block_size = engine.block_size
        self.dp_rank = engine.ranks[0].dp if engine.dp_size > 1 and engine.ranks else None
        source = PullOrder(incarnation=engine.incarnation, ranks=engine.ranks)
        if engine.HasField("topology"):
            source.topology.CopyFrom(engine.topology)
        self.source = source.SerializeToString()

    def is_busy(self, account: Account) -> bool:
        return bool(account.claims) or self.active_legs != 0

    def judge(self, account: Account) -> types.InstanceState.ValueType:
        if self.decision.hold is Hold.EVICT:
            return types.INSTANCE_STATE_EVICTED
        if self.silent or self.status.state == types.INSTANCE_STATE_SILENT:
            return types.INSTANCE_STATE_SILENT
        if self.decision.hold is Hold.DRAIN or self.status.state == types.INSTANCE_STATE_DRAINING:
            busy = self.is_busy(account) or self.pinned_blocks
            return types.INSTANCE_STATE_DRAINING if busy else types.INSTANCE_STATE_DRAINED
        if self._is_equipped() and self.status.state == types.INSTANCE_STATE_READY:
            return types.INSTANCE_STATE_READY
        return types.INSTANCE_STATE_STARTING

    def to_peer(self) -> Peer:
        return Peer(
            id=self.id,
            peer_url=self.peer_url,
            role=self.role,
            state=self.state,
            incarnation=self.incarnation,
            models=self.models,
            dp_rank=self.dp_rank,
            expert_outage=self.status.expert_need.outage[:MAX_DETAIL],
        )

    def to_proto(self, account: Account) -> admin.Instance:
        return admin.Instance(
            id=self.id,
            role=self.role,
            state=self.state,
            detail=self._detail(),
            model=self.model,
            url=self.url,
            engine_pid=self.status.engine_pid,
            pinned_blocks=self.pinned_blocks,
            active_requests=len(account.claims),
            free_blocks=self.free_blocks,
            engine=self.engine,
            role_source=self._role_source(),
            max_model_len=self._max_model_len(),
        )

    def _max_model_len(self) -> int:
        card = self.models[0].card_json if self.models else ""
        try:
            return msgspec.json.decode(card, type=_ModelCard).max_model_len
        except msgspec.DecodeError:
            return 0

    def _is_equipped(self) -> bool:
        return self.status.HasField("ffn") if self.is_ffn else self.engine is not None

    def _role_source(self) -> admin.RoleSource.ValueType:
        if self.decision.role and not self.is_ffn:
            return admin.ROLE_SOURCE_OPERATOR
        return admin.ROLE_SOURCE_REBALANCING if self.rebalanced_to else admin.ROLE_SOURCE_SIDECAR

    def _detail(self) -> str:
        if self.decision.hold is Hold.EVICT:
            return "an operator evicted it"
        if self.silent:
            return "its sidecar has stopped answering"
        if self.status.detail:
            return self.status.detail[:MAX_DETAIL]
        if self.decision.hold is Hold.DRAIN:
            return "an operator drained it"
        if self.status.state == types.INSTANCE_STATE_READY and not (self.engine or self.is_ffn):
            return "its connector has not described a block pool"
        return ""
