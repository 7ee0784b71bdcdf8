"""The timeouts and thresholds that operators can change while the cluster runs.

To add a field, declare it in `Policy` here and, under the same name, in `Policy` in admin.proto.
Its validation, its conversion to and from the proto, its flag and variable for `kvrelay control`,
and its name in `kvrelay policy` all follow from those two. CONTRIBUTING.md has the steps for the
docs and the Helm chart. Stores keep a field by its name, so a field cannot be renamed.
"""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields, replace
from typing import Annotated, Any, Self, get_args

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1.cluster_pb2 import Settings
from kvrelay.v1.types_pb2 import OVERLAP_LAYER, Overlap
from kvrelay_controlplane.base.objectives import MAX_SECONDS, Objectives, parse_overrides
from kvrelay_core.names import words
from kvrelay_core.timing import Timings, duration, seconds

PolicyChanges = dict[str, Any]
"""New values for some of the policy's fields, by name."""

STRATEGIES: dict[str, int] = {
    "lowest_cost": admin.STRATEGY_LOWEST_COST,
    "least_loaded": admin.STRATEGY_LEAST_LOADED,
}
"""The registry of strategies. Each name is that of a module in `planning/strategies/`.

The number stands for the strategy in the admin API and in stores, so it must never change. A new
strategy can take any unused number from 100 up, and needs no entry in admin.proto's enum.
"""

_DAY = 86_400


class PolicyError(ValueError):
    """A policy that cannot be put in force. The message names the field."""


@dataclass(frozen=True, slots=True)
class Spec:
    """A field's help text and, if the field is a number, its inclusive range."""

    help: str
    range: tuple[float, float] | None = None


@dataclass(frozen=True, slots=True)
class Policy:
    """`kvrelay.v1.Policy`, with durations in seconds. An invalid one cannot be built."""

    overlap: Annotated[Overlap.ValueType, Spec("How early pulls start.")] = OVERLAP_LAYER
    min_remote_tokens: Annotated[
        int, Spec("An engine that lacks fewer tokens of a prompt answers alone.", (0, 2**32 - 1))
    ] = 256
    queue_timeout: Annotated[
        float, Spec("The longest wait for admission, or in an engine.", (0.1, _DAY))
    ] = 120.0
    stall_timeout: Annotated[float, Spec("How long a pull may make no progress.", (0.1, _DAY))] = (
        30.0
    )
    silence_timeout: Annotated[
        float, Spec("How long an instance may say nothing.", (0.2, 3600))
    ] = 4.0
    max_attempts: Annotated[int, Spec("The most attempts per transfer.", (1, 16))] = 3
    on_failure: Annotated[
        admin.OnFailure.ValueType, Spec("What happens after the last attempt.")
    ] = admin.ON_FAILURE_RECOMPUTE
    max_queued: Annotated[int, Spec("The most requests that wait for admission.", (0, 100_000))] = (
        1024
    )
    checksum: Annotated[bool, Spec("Verify pulled bytes.")] = False
    link_failure_threshold: Annotated[
        int, Spec("Failures in a row that take a link out of use.", (1, 1_000_000))
    ] = 3
    link_probe_interval: Annotated[float, Spec("How long such a link rests.", (0.1, _DAY))] = 10.0
    history_size: Annotated[
        int, Spec("How many transfers and requests are kept.", (0, 100_000))
    ] = 10_000
    trace_layers: Annotated[bool, Spec("Give traces a span for each layer.")] = False
    strategy: Annotated[admin.Strategy.ValueType, Spec("How instances are chosen.")] = (
        admin.STRATEGY_LOWEST_COST
    )
    rebalance: Annotated[bool, Spec("Change roles when the mix of work shifts.")] = False
    rebalance_interval: Annotated[float, Spec("How long an imbalance must last.", (1, _DAY))] = 60.0
    min_prefill: Annotated[
        int, Spec("The fewest prefill instances to keep per model.", (1, 100_000))
    ] = 1
    min_decode: Annotated[
        int, Spec("The fewest decode instances to keep per model.", (1, 100_000))
    ] = 1
    max_lost_engines: Annotated[
        int, Spec("A request fails once it has lost this many engines.", (1, 16))
    ] = 2
    quarantine_time: Annotated[
        float, Spec("How long such a request is then refused.", (0, _DAY))
    ] = 300.0
    instance_failure_threshold: Annotated[
        int, Spec("Failed requests in a row that make an instance rest.", (1, 1_000_000))
    ] = 3
    instance_probe_interval: Annotated[
        float, Spec("How long such an instance rests between probes.", (0.1, _DAY))
    ] = 10.0
    step_timeout: Annotated[
        float, Spec("An engine counts as hung once a step has taken this long.", (0.2, _DAY))
    ] = 60.0
    restart_timeout: Annotated[
        float, Spec("An engine is restarted once hung or silent for this long.", (0.2, _DAY))
    ] = 60.0
    share_caches: Annotated[bool, Spec("Let engines borrow from each other's caches.")] = True
    handover_age: Annotated[
        float, Spec("A drain hands over the conversations of this many seconds.", (0, _DAY))
    ] = 3600.0
    first_token_objective: Annotated[
        float, Spec("The longest wait for a first token. 0: none.", (0, MAX_SECONDS))
    ] = 0.0
    token_gap_objective: Annotated[
        float, Spec("The longest wait between two tokens. 0: none.", (0, MAX_SECONDS))
    ] = 0.0
    model_objectives: Annotated[str, Spec("Those two by model, as chat=2s/50ms,batch=1m/0.")] = ""
    max_stripes: Annotated[
        int, Spec("The most engines that compute one prompt together. 1: no striping.", (1, 16))
    ] = 2
    min_stripe_gain: Annotated[
        float, Spec("How much sooner stripes must bring the first token.", (0, _DAY))
    ] = 0.2

    def __post_init__(self) -> None:
        for field in FIELDS.values():
            field.check(getattr(self, field.name))
        try:
            parse_overrides(self.model_objectives)
        except ValueError as error:
            raise PolicyError(f"model_objectives: {error}") from error
        if self.stall_timeout < 2 * self.timings.heartbeat_interval:
            raise PolicyError(
                f"stall_timeout ({self.stall_timeout:g} s) must be at least half of "
                f"silence_timeout ({self.silence_timeout:g} s), or a healthy pull would "
                "look stalled between two heartbeats"
            )

    @property
    def timings(self) -> Timings:
        return Timings.for_silence(
            self.silence_timeout,
            step_timeout=self.step_timeout,
            restart_timeout=self.restart_timeout,
        )

    def objectives(self, names: Iterable[str]) -> Objectives:
        """Those of an engine that serves under these names. The first with an override counts."""
        overrides = parse_overrides(self.model_objectives)
        override = next((overrides[name] for name in names if name in overrides), {})
        return Objectives(self.first_token_objective, self.token_gap_objective).overridden(override)

    def settings(self, objectives: Objectives) -> Settings:
        return Settings(
            timing=replace(self.timings, token_gap_objective=objectives.token_gap).to_proto(),
            queue_timeout=duration(self.queue_timeout),
            stall_timeout=duration(self.stall_timeout),
            max_attempts=self.max_attempts,
            max_lost_engines=self.max_lost_engines,
            quarantine_time=duration(self.quarantine_time),
            share_caches=self.share_caches,
        )

    def changed(self, changes: PolicyChanges) -> Self:
        return type(self)(**asdict(self) | changes)

    def to_proto(self) -> admin.Policy:
        return changes_to_proto(asdict(self))


@dataclass(frozen=True, slots=True)
class PolicyField:
    """Everything about one field, gathered from its declarations in `Policy` and in the proto."""

    name: str
    default: Any
    spec: Spec
    choices: dict[str, int]
    """An enum's values, by the words that operators type. Empty for any other field."""
    is_duration: bool
    """Whether the field is seconds here and a `Duration` in the proto."""

    def check(self, value: Any) -> None:
        if self.choices and value not in self.choices.values():
            raise PolicyError(f"{self.name} must be one of {', '.join(self.choices)}")
        if self.spec.range:
            least, most = self.spec.range
            if not least <= value <= most:
                raise PolicyError(f"{self.name} must be from {least} to {most}, not {value}")


def _describe(name: str, default: object, spec: Spec) -> PolicyField:
    proto: Any = admin.Policy.DESCRIPTOR.fields_by_name[name]
    choices = words(proto.enum_type) if proto.enum_type else {}
    choices = STRATEGIES if name == "strategy" else choices
    return PolicyField(name, default, spec, choices, is_duration=bool(proto.message_type))


FIELDS = {f.name: _describe(f.name, f.default, get_args(f.type)[1]) for f in fields(Policy)}


def changes_to_proto(changes: PolicyChanges) -> admin.Policy:
    values: Any = {n: duration(v) if FIELDS[n].is_duration else v for n, v in changes.items()}
    return admin.Policy(**values)


def changes_from_proto(policy: admin.Policy, names: Iterable[str]) -> PolicyChanges:
    changes = {}
    for name in names:
        if name not in FIELDS:
            raise PolicyError(f"the policy has no field {name[:80]!r}, only {', '.join(FIELDS)}")
        value = getattr(policy, name)
        changes[name] = seconds(value) if FIELDS[name].is_duration else value
    return changes
