"""What a gateway is told about its request: a `Pairing`, or a `Refusal`."""

import itertools
from typing import TypeAlias

from kvrelay.v1 import cluster_pb2 as cluster
from kvrelay.v1.types_pb2 import INSTANCE_STATE_STARTING
from kvrelay_controlplane.base.context import MAX_DETAIL, MAX_NAME, Context
from kvrelay_controlplane.base.effects import RequestAnswered
from kvrelay_controlplane.fleet.registry import Registry
from kvrelay_controlplane.planning.request import Request
from kvrelay_controlplane.requests.queue import RequestQueue
from kvrelay_controlplane.transfers.messages import fill_prefill_leg
from kvrelay_controlplane.transfers.transfer import Transfer
from kvrelay_core.timing import duration

Reason: TypeAlias = cluster.RefusalReason.ValueType
_MAX_INSPECTED = 16
"""How many of a model's instances are looked at for the reason why none is ready."""
_MIN_RETRY_AFTER, _MAX_RETRY_AFTER = 1.0, 30.0


def send_pairing(
    context: Context, request: Request, decode: str, transfers: list[Transfer]
) -> cluster.Pairing:
    """`transfers` are in chain order, so the last one fills `decode`."""
    pairing = context.message(request.gateway).pairing
    pairing.request_id, pairing.decode = request.id, decode
    pairing.tokens_held, pairing.reports_progress = request.tokens_held, request.reports_progress
    if transfers:
        fill_prefill_leg(pairing.prefill, transfers[-1])
        for earlier in transfers[:-1]:
            fill_prefill_leg(pairing.earlier_legs.add(), earlier)
    else:
        pairing.local_reason = request.local_reason
    return pairing


def send_refusal(
    context: Context, queue: RequestQueue, request: Request, reason: Reason, detail: str
) -> None:
    """`retry_after` is how much too late the request would have been, or else the wait so far of
    the first in line, which shows how slowly that moves."""
    refusal = cluster.Refusal(request_id=request.id, reason=reason, detail=detail)
    if reason != cluster.REFUSAL_REASON_UNKNOWN_MODEL:
        head = queue.head(request.model)
        wait = context.now - head.asked if head else 0.0
        excess = request.forecast - _limit(context, request) if request.is_paced else 0.0
        wait = min(max(_MIN_RETRY_AFTER, wait, excess), _MAX_RETRY_AFTER)
        refusal.retry_after.CopyFrom(duration(wait))
    context.send(request.gateway, cluster.JoinResponse(refusal=refusal))
    record(context, request, refusal)


def decline_move(context: Context, request: Request, detail: str) -> None:
    """No client is turned away, since the prompt stays where it is. So no refusal is counted."""
    refusal = context.message(request.gateway).refusal
    refusal.request_id, refusal.detail = request.id, detail
    refusal.reason = cluster.REFUSAL_REASON_OVERLOADED


def why_too_late(context: Context, request: Request) -> str:
    limit = _limit(context, request)
    return (
        f"the cluster is overloaded: the first token was forecast in {request.forecast:.3g} s, "
        f"which leaves too little of the {limit:g} s allowed"
    )


def _limit(context: Context, request: Request) -> float:
    return request.objectives.first_token or context.policy.queue_timeout


def why_unserved(registry: Registry, request: Request) -> tuple[Reason, str]:
    """The reason and the detail with which to refuse a request that no instance can serve."""
    model, serving = request.model[:MAX_NAME], registry.serving(request.model)
    # Until some engine has come up, nobody can say that a model does not exist.
    if model and registry.knows_models and not serving:
        return cluster.REFUSAL_REASON_UNKNOWN_MODEL, f"The model `{model}` does not exist."
    detail = f"no instance is ready to serve {f'`{model}`' if model else 'the request'}"
    for instance in itertools.islice(serving, _MAX_INSPECTED):
        if instance.status.HasField("expert_need") and instance.state == INSTANCE_STATE_STARTING:
            detail += f" ({instance.id}: {instance.status.detail[:MAX_DETAIL]})"
            break
    return cluster.REFUSAL_REASON_UNAVAILABLE, detail


def record(context: Context, request: Request, answer: cluster.Pairing | cluster.Refusal) -> None:
    """Count an answer in the metrics and traces. A repeat of a pairing is not counted."""
    waited, model = context.now - request.asked, request.model[:MAX_NAME]
    context.emit(RequestAnswered(answer, model, request.traceparent, waited))
