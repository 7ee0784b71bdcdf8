"""One instance: what its sidecar says, what operators have decided, and the state that follows."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum
from typing import Annotated

import msgspec

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import InstanceStatus, Model, Peer, Register
from kvrelay.v1.connector_pb2 import PoolUsage, PullOrder
from kvrelay_controlplane.base.context import MAX_DETAIL
from kvrelay_controlplane.base.objectives import Objectives
from kvrelay_controlplane.fleet.ledger import Account
from kvrelay_controlplane.fleet.profiles import EngineProfile, EngineProfiles
from kvrelay_core.step_times import StepTimes

ROLES = (types.ROLE_PREFILL, types.ROLE_DECODE, types.ROLE_BOTH)
"""The roles that an instance with an engine can have, among which an operator may choose."""
LOANS_PROTOCOL = 2
"""The first protocol version in which a sidecar runs chains of legs and handovers."""
_MAX_POOL_PARTS = 64
_UNSAID = 2048
"""Stands for the slots and the step's tokens of a released engine, which reports neither."""
_DRAINING = (types.INSTANCE_STATE_DRAINING, types.INSTANCE_STATE_DRAINED)
_WORKING = (types.INSTANCE_STATE_READY, *_DRAINING)


class Hold(StrEnum):
    """An operator's restriction on an instance, ordered from weakest to strongest."""

    NONE = "none"
    DRAIN = "drain"
    EVICT = "evict"


class Rest(IntEnum):
    """Whether a ready instance is spared work because it keeps failing: see `rests.py`."""

    NONE = 0
    RESTING = 1
    PROBE_DUE = 2


@dataclass(frozen=True, slots=True)
class Decision:
    """What operators have decided about an instance id. It is kept in the store."""

    hold: Hold = Hold.NONE
    role: types.Role.ValueType = types.ROLE_UNSPECIFIED

    def under(self, whole: "Decision") -> "Decision":
        """Combine this decision about a data-parallel rank with that about its `whole` sidecar."""
        return Decision(max(self.hold, whole.hold, key=list(Hold).index), self.role or whole.role)


class _ModelCard(msgspec.Struct):
    max_model_len: Annotated[int, msgspec.Meta(ge=0, lt=2**32)]


class Instance:
    """An engine with its sidecar, or an FFN worker, for as long as one stream to it lasts.

    A sidecar that joins again gets a new `Instance`. Only the methods of this class write one. What
    other modules work out about an instance stays with them: its load in the `Ledger`, its cache in
    the `PrefixIndex`, and its speed in `Speeds`.
    """

    def __init__(self, register: Register, decision: Decision, protocol_version: int) -> None:
        self.id = register.instance_id
        self.sidecar_incarnation = register.sidecar_incarnation
        self.started_as = register.role
        """The role on its command line. `role` is the one in force."""
        self.url = register.url
        self.peer_url = register.peer_url
        self.kept_open = register.kept_open
        """Whether it joined with the leases and loads of an earlier leader."""
        self.runs_trials = register.runs_trials
        self.decision = decision
        self.protocol_version = protocol_version
        self.status = InstanceStatus()
        self.engine: types.Engine | None = None
        """None until its connector has described a block pool. So is `profile`."""
        self.models: list[Model] = []
        """The base model first, then its other names. They are kept while the engine restarts."""
        self.pinned_blocks = self.free_blocks = 0
        """As the engine last reported them. Unlike its `Account`, they lag behind admissions."""
        self.idle_seconds: Sequence[float] = ()
        """As in the engine's `Holdings` at the time `idle_reported`. Empty if it reports none."""
        self.idle_reported = 0.0
        self.step_times: StepTimes | None = None
        """As its engine last reported them."""
        self.objectives = Objectives()
        """Those that the policy sets for its model."""
        self.active_legs: int | None = None
        """The legs that its last heartbeat counted, including any that no leader has planned."""
        self.silent = False
        """Whether its sidecar has sent nothing for the policy's `silence_timeout`."""
        self.state = types.INSTANCE_STATE_STARTING
        """The state that the cluster was last told, which `Registry.publish` brings up to date."""
        self.rebalanced_to = types.ROLE_UNSPECIFIED
        self.rest = Rest.NONE
        self.handing_over = False
        """Whether its sidecar is moving its conversations away: see `controllers/drains.py`."""

        # Copied from the status, since each request needs them and protobuf is slow to read.
        self.model = self.incarnation = ""
        self.block_size = self.slots = self.step_tokens = 0
        self.takes_loans = False
        """Whether its engine can be either end of a loan."""
        self.dp_rank: int | None = None
        self.profile: EngineProfile | None = None
        self.pull_order_fields = b""
        """The serialized fields of a `PullOrder` that tell a sink how to read from this engine."""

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
    def is_told_to_drain(self) -> bool:
        """By an operator, or by a signal to its sidecar. Unlike `is_draining`, this never lags."""
        stopping = self.status.state == types.INSTANCE_STATE_DRAINING
        return stopping or self.decision.hold is Hold.DRAIN

    @property
    def working_incarnation(self) -> str:
        """The incarnation of its engine if that can be trusted to finish its work, or else ""."""
        return self.incarnation if self.state in _WORKING else ""

    def transport_to(self, sink: "Instance") -> str:
        """The transport with which `sink` would read this engine's blocks, or "" if it cannot."""
        return self.profile.feeding(sink.profile).transport if self.profile and sink.profile else ""

    def inherit(self, previous: "Instance") -> None:
        """Keep what is still true of the instance that had this id on an earlier stream."""
        if previous.is_ffn == self.is_ffn:
            self.models, self.dp_rank = previous.models, previous.dp_rank
        if previous.started_as == self.started_as:
            self.rebalanced_to = previous.rebalanced_to

    def take_decision(self, decision: Decision) -> None:
        """A role that an operator sets takes the place of one from rebalancing."""
        self.decision = decision
        if decision.role:
            self.rebalanced_to = types.ROLE_UNSPECIFIED

    def rebalance_to(self, role: types.Role.ValueType) -> None:
        """Passing `started_as` undoes an earlier move."""
        self.rebalanced_to = types.ROLE_UNSPECIFIED if role == self.started_as else role

    def take_usage(self, usage: PoolUsage) -> None:
        self.pinned_blocks, self.free_blocks = usage.pinned_blocks, usage.free_blocks

    def take_idle_seconds(self, now: float, seconds: Sequence[float]) -> None:
        self.idle_seconds, self.idle_reported = seconds[:_MAX_POOL_PARTS], now

    def take_step_times(self, times: StepTimes | None) -> None:
        self.step_times = times or self.step_times

    def set_objectives(self, objectives: Objectives) -> None:
        self.objectives = objectives

    def take_heartbeat(self, active_legs: int) -> None:
        self.active_legs = active_legs

    def set_silent(self, silent: bool) -> None:
        self.silent = silent

    def set_rest(self, rest: Rest) -> None:
        self.rest = rest

    def set_handing_over(self, handing_over: bool) -> None:
        self.handing_over = handing_over

    def set_state(self, state: types.InstanceState.ValueType) -> None:
        self.state = state

    def take_status(self, status: InstanceStatus, profiles: EngineProfiles) -> None:
        self.status, engine = status, status.engine
        if self.is_ffn:
            self.model = status.ffn.model or self.model
            return
        if engine.incarnation != self.incarnation:
            self.pinned_blocks, self.free_blocks, self.idle_seconds = 0, engine.total_blocks, ()
            self.step_times = None
        self.slots, self.step_tokens = engine.slots or _UNSAID, engine.step_tokens or _UNSAID
        self.takes_loans = types.FEATURE_LOANS in engine.features
        self.models = list(status.models) or self.models
        self.model = self.models[0].name if self.models else ""
        if not (engine.incarnation and engine.block_size and engine.total_blocks):
            self.engine, self.incarnation, self.profile = None, "", None
            return
        self.engine, self.incarnation = engine, engine.incarnation
        self.profile, self.block_size = profiles.of(engine), engine.block_size
        self.dp_rank = engine.ranks[0].dp if engine.dp_size > 1 and engine.ranks else None
        order = PullOrder(
            incarnation=self.incarnation, ranks=engine.ranks, topology=engine.topology
        )
        self.pull_order_fields = order.SerializeToString()

    def is_busy(self, account: Account) -> bool:
        """An instance that has sent no heartbeat yet counts as busy."""
        return bool(account.claims) or self.active_legs != 0

    def derive_state(self, account: Account) -> types.InstanceState.ValueType:
        """The state that follows from the operator's decision and the sidecar's last status."""
        if self.decision.hold is Hold.EVICT:
            return types.INSTANCE_STATE_EVICTED
        if self.silent or self.status.state == types.INSTANCE_STATE_SILENT:
            return types.INSTANCE_STATE_SILENT
        if self.is_told_to_drain:
            busy = self.is_busy(account) or self.pinned_blocks or self.handing_over
            return types.INSTANCE_STATE_DRAINING if busy else types.INSTANCE_STATE_DRAINED
        if self._can_work() and self.status.state == types.INSTANCE_STATE_READY:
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
            lends=self.takes_loans,
            protocol_version=self.protocol_version,
            media_hashing=self.status.engine.media_hashing[:MAX_DETAIL],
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
            resting=bool(self.rest),
            step_times=self.step_times.to_proto() if self.step_times else None,
        )

    def _max_model_len(self) -> int:
        card = self.models[0].card_json if self.models else ""
        try:
            return msgspec.json.decode(card, type=_ModelCard).max_model_len
        except msgspec.DecodeError:
            return 0

    def _can_work(self) -> bool:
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
        if self.rest:
            return "resting: its engine gives server errors for requests that others can answer"
        if self.status.state == types.INSTANCE_STATE_READY and not (self.engine or self.is_ffn):
            return "its connector has not described a block pool"
        return ""
