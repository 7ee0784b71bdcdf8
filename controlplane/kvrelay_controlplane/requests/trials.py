"""Trials: requests that run on the instances which an operator names, for `kvrelay check`.

Clients choose no peers, so a trial does not come in through a gateway's HTTP API:

1. The operator's call arrives here, where the named instances are kept under a random id.
2. A gateway is ordered to serve the request, and quotes that id when it asks where to run it.
3. Admission places it on the named instances, and from there on it is an ordinary request.
4. The gateway sends the engine's answer back, and the operator gets it with the transfer's record.

A trial leaves other requests alone. It never waits in the queue, where it would hold up those
behind it, and its outcome counts neither for nor against a link.
"""

from http import HTTPStatus

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import TrialAnswer
from kvrelay_controlplane.base.context import MAX_NAME, Context
from kvrelay_controlplane.base.effects import TrialFinished
from kvrelay_controlplane.fleet.instance import Instance
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.planning.request import Trial
from kvrelay_core.names import sidecar_id, word
from kvrelay_core.timing import duration

MAX_TRIALS = 16
MAX_REQUEST_BYTES = 4 << 20
TRIAL_SECONDS = 120.0


class TrialRefused(Exception):
    """The cluster is not in a state to run the trial. Subclasses stand for other reasons."""


class InvalidTrial(TrialRefused):
    """The request for the trial is malformed."""


class UnknownInstance(TrialRefused):
    """The trial names an instance that is not in the cluster."""


class TooManyTrials(TrialRefused):
    """`MAX_TRIALS` are running already."""


class Trials:
    """The trials that are running, from the operator's call to `TrialFinished`."""

    def __init__(self, context: Context, registry: Registry) -> None:
        self._context = context
        self._registry = registry
        self.running: dict[str, Trial] = {}

    def check(self, request: admin.RunTrialRequest) -> None:
        """Raise TrialRefused unless the trial can start."""
        self._check_ends(request)
        if not 0 < len(request.request_json) <= MAX_REQUEST_BYTES:
            raise InvalidTrial(f"request_json must have 1 to {MAX_REQUEST_BYTES} bytes")
        if len(self.running) >= MAX_TRIALS:
            raise TooManyTrials(f"{MAX_TRIALS} trials are running already")
        self._gateway(request)

    def start(self, request: admin.RunTrialRequest) -> str:
        """Order a gateway to serve a trial that has passed `check`, and return the trial's id."""
        context, gateway = self._context, self._gateway(request)
        trial = Trial(context.new_id(), gateway, request.prefill, request.decode, request.checksum)
        self.running[trial.id] = trial
        order = context.message(gateway.id).trial
        order.id, order.decode, order.request_json = trial.id, trial.decode, request.request_json
        order.model = self._ready(trial.decode).model
        order.timeout.CopyFrom(duration(TRIAL_SECONDS))
        # The gateway times out first and reports that. This deadline is for a silent gateway.
        due = context.now + TRIAL_SECONDS + context.policy.silence_timeout
        context.deadlines.set(trial, due, lambda: self._give_up(trial, "gave no answer in time"))
        return trial.id

    def served_by(self, gateway: str, trial_id: str) -> Trial | None:
        trial = self.running.get(trial_id)
        return trial if trial and trial.gateway.id == gateway else None

    def answered(self, gateway: str, answer: TrialAnswer) -> None:
        if trial := self.served_by(gateway, answer.id):
            trial.answer = answer

    def review(self) -> None:
        """Finish each trial that has its answer and its record, which come in either order."""
        for trial in list(self.running.values()):
            if trial.answer is not None:
                if trial.transfer or not trial.has_transfer:
                    self._finish(trial, trial.answer)
            elif self._registry.get(trial.gateway.id) is not trial.gateway:
                self._give_up(trial, "lost touch with the control plane")

    def _give_up(self, trial: Trial, why: str) -> None:
        problem = f"The gateway {trial.gateway.id} {why}."
        self._finish(trial, TrialAnswer(status=HTTPStatus.BAD_GATEWAY, problem=problem))

    def _finish(self, trial: Trial, answer: TrialAnswer) -> None:
        del self.running[trial.id]
        self._context.deadlines.clear(trial)
        outcome = admin.RunTrialResponse(
            status=answer.status,
            answer_json=answer.answer_json,
            problem=answer.problem,
            transfer=trial.transfer,
        )
        self._context.emit(TrialFinished(trial.id, outcome))

    def _check_ends(self, request: admin.RunTrialRequest) -> None:
        if not request.decode or request.prefill == request.decode:
            raise InvalidTrial("decode must name an instance, and prefill another one or none")
        decode = self._ready(request.decode)
        if not request.prefill:
            return
        prefill = self._ready(request.prefill)
        assert prefill.profile and decode.profile  # A ready instance with an engine has one.
        obstacle = prefill.profile.feeding(decode.profile).obstacle
        if prefill.model != decode.model:
            obstacle = f"they serve {prefill.model} and {decode.model}"
        if obstacle:
            raise TrialRefused(f"{prefill.id} and {decode.id} cannot be paired: {obstacle}")

    def _ready(self, instance_id: str) -> Instance:
        instance = self._registry.get(instance_id)
        if instance is None:
            raise UnknownInstance(f"no instance has the id {instance_id[:MAX_NAME]!r}")
        if instance.is_ffn:
            raise TrialRefused(f"{instance_id} is an FFN worker, and has no engine")
        if instance.state != types.INSTANCE_STATE_READY:
            state = word(types.InstanceState.DESCRIPTOR, instance.state)
            raise TrialRefused(f"{instance_id} is {state}")
        return instance

    def _gateway(self, request: admin.RunTrialRequest) -> Instance:
        """Any gateway reaches any engine, so older sidecars can be tried through a newer one."""
        nearest = (self._registry.get(sidecar_id(end)) for end in (request.decode, request.prefill))
        for instance in (*nearest, *self._registry):
            if instance and instance.runs_trials and not instance.silent:
                return instance
        raise TrialRefused("every sidecar is too old to run a check: upgrade at least one")
