"""One instance: what its sidecar says, what operators have decided, and the state that follows."""

from dataclasses import dataclass, field
from enum import StrEnum

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import InstanceStatus, Model, Peer
from kvrelay.v1.connector_pb2 import PoolUsage
from kvrelay_controlplane.context import MAX_DETAIL
from kvrelay_controlplane.ledger import Account

ROLES = (types.ROLE_PREFILL, types.ROLE_DECODE, types.ROLE_BOTH)
_WORKING = (
    types.INSTANCE_STATE_READY,
    types.INSTANCE_STATE_DRAINING,
    types.INSTANCE_STATE_DRAINED,
)


class Hold(StrEnum):
    NONE = "none"
    DRAIN = "drain"
    EVICT = "evict"


@dataclass(frozen=True, slots=True)
class Decision:
    """What operators have decided about an instance id. It outlives every process."""

    hold: Hold = Hold.NONE
    role: types.Role.ValueType = types.ROLE_UNSPECIFIED


@dataclass(eq=False, slots=True)
class Instance:
    id: str
    sidecar_incarnation: str
    started_as: types.Role.ValueType
    url: str
    peer_url: str
    decision: Decision
    status: InstanceStatus = field(default_factory=InstanceStatus)
    engine: types.Engine | None = None
    models: list[Model] = field(default_factory=list)
    usage: PoolUsage = field(default_factory=PoolUsage)
    active_legs: int | None = None
    """From the last heartbeat. It covers legs that no control plane has placed."""
    silent: bool = False
    state: types.InstanceState.ValueType = types.INSTANCE_STATE_STARTING
    published: Peer = field(default_factory=Peer)

    @property
    def role(self) -> types.Role.ValueType:
        return self.decision.role or self.started_as

    @property
    def model(self) -> str:
        return self.models[0].name if self.models else ""

    @property
    def incarnation(self) -> str:
        return self.engine.incarnation if self.engine else ""

    @property
    def working_incarnation(self) -> str:
        """The engine that can be trusted to finish its work, if there is one."""
        return self.incarnation if self.state in _WORKING else ""

    def take_status(self, status: InstanceStatus) -> None:
        engine = status.engine
        if engine.incarnation != self.incarnation:
            self.usage = PoolUsage(free_blocks=engine.total_blocks)
        self.status = status
        usable = engine.incarnation and engine.block_size and engine.total_blocks
        self.engine = engine if usable else None
        self.models = list(status.models) or self.models

    def judge(self, account: Account) -> types.InstanceState.ValueType:
        if self.decision.hold is Hold.EVICT:
            return types.INSTANCE_STATE_EVICTED
        if self.silent or self.status.state == types.INSTANCE_STATE_SILENT:
            return types.INSTANCE_STATE_SILENT
        if self.decision.hold is Hold.DRAIN or self.status.state == types.INSTANCE_STATE_DRAINING:
            busy = account.claims or self.usage.pinned_blocks or self.active_legs != 0
            return types.INSTANCE_STATE_DRAINING if busy else types.INSTANCE_STATE_DRAINED
        if self.engine and self.status.state == types.INSTANCE_STATE_READY:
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
            pinned_blocks=self.usage.pinned_blocks,
            active_requests=len(account.claims),
            free_blocks=self.usage.free_blocks,
            engine=self.engine,
        )

    def _detail(self) -> str:
        if self.decision.hold is Hold.EVICT:
            return "an operator evicted it"
        if self.silent:
            return "its sidecar has stopped answering"
        if self.status.detail:
            return self.status.detail[:MAX_DETAIL]
        if self.decision.hold is Hold.DRAIN:
            return "an operator drained it"
        if self.status.state == types.INSTANCE_STATE_READY and not self.engine:
            return "its connector has not described a block pool"
        return ""
