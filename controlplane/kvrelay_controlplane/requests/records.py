"""Requests as operators see them, and the bounded memory of those that are over."""

import heapq
import math
from collections import OrderedDict
from dataclasses import dataclass, field

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1.cluster_pb2 import RequestFinished
from kvrelay.v1.connector_pb2 import LegTimed
from kvrelay_controlplane.base.context import MAX_DETAIL, MAX_NAME, Context
from kvrelay_controlplane.planning.request import Request
from kvrelay_controlplane.transfers.transfer import Transfer

_MAX_MS = 1e11


@dataclass(slots=True)
class _Leg:
    instance: str
    kind: admin.LegKind.ValueType
    transfer_id: str = ""
    timed: LegTimed | None = None


@dataclass(slots=True)
class Record:
    """It outlives its `Request`, whose prefix keys alone take more memory."""

    order: int
    id: str
    model: str
    tenant: str
    gateway: str
    trace_id: str
    prompt_tokens: int
    began: float
    state: admin.RequestState.ValueType = admin.REQUEST_STATE_QUEUED
    detail: str = ""
    local_reason: str = ""
    why_not_striped: str = ""
    legs: list[_Leg] = field(default_factory=list)
    failed: tuple[str, ...] = ()
    admitted: float = math.inf
    """When it first left the queue."""
    ended: float = math.inf
    first_token: float = 0.0

    def matches(self, wanted: admin.RequestFilter) -> bool:
        return (
            wanted.id in ("", self.id)
            and wanted.state in (0, self.state)
            and wanted.model in ("", self.model)
            and wanted.tenant in ("", self.tenant)
            and wanted.instance in ("", *(leg.instance for leg in self.legs))
        )


class Records:
    """Follows every request. An engine's times may come after the request has ended."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._records: dict[str, Record] = {}
        """By `Request.id`."""
        self._over: OrderedDict[str, None] = OrderedDict()

    def asked(self, request: Request) -> None:
        if request.id not in self._records:
            self._records[request.id] = Record(
                request.order, request.client_request_id or request.id, request.model[:MAX_NAME],
                request.tenant.name, request.gateway, request.trace_id, request.prompt_tokens,
                request.asked,
            )  # fmt: skip

    def admitted(self, request: Request, instance_id: str, transfers: list[Transfer]) -> None:
        """`transfers` are in chain order, and the last one fills the instance that answers."""
        record = self._records.get(request.id)
        if record and record.ended == math.inf:
            earlier = {leg.transfer_id: leg for leg in record.legs}
            record.failed += (earlier[""].instance,) if earlier else ()
            record.legs = [earlier.get(it.id) or _source_leg(it) for it in transfers]
            record.legs.append(_Leg(instance_id, admin.LEG_KIND_ANSWER))
            record.state, record.local_reason = admin.REQUEST_STATE_RUNNING, request.local_reason
            record.why_not_striped = request.why_not_striped
            record.admitted = min(record.admitted, self._context.now)

    def found_running(self, request: Request, instance_id: str) -> None:
        """A joining gateway has told of it. Unless this leader placed it, its times begin now."""
        if (record := self._records[request.id]).ended != math.inf:  # The gateway was only silent.
            self._over.pop(request.id)
            record.state, record.detail, record.ended = admin.REQUEST_STATE_RUNNING, "", math.inf
        if not record.legs:
            self.admitted(request, instance_id, [])

    def leg_timed(self, sender: str, timed: LegTimed) -> None:
        """A source that reports last has replaced the one before. The first answer counts, since
        each choice of a request reports."""
        record = self._records.get(timed.request_id)
        times = timed.load_start_ms, timed.load_end_ms, timed.compute_start_ms, timed.end_ms
        for leg in record.legs if record and math.hypot(*times) < _MAX_MS else ():
            is_first_answer = leg.instance == sender and leg.timed is None
            if leg.transfer_id == timed.transfer_id and (leg.transfer_id or is_first_answer):
                # A copy, since the original keeps its whole frame in memory.
                leg.instance, leg.timed = sender, LegTimed.FromString(timed.SerializeToString())

    def finished(self, request: Request, finished: RequestFinished) -> None:
        if (record := self._records.get(request.id)) and 0 < finished.first_token < _MAX_MS:
            record.first_token = finished.first_token
        answered = finished.answered
        self.end(
            request, admin.REQUEST_STATE_ANSWERED if answered else admin.REQUEST_STATE_UNANSWERED
        )

    def end(self, request: Request, state: admin.RequestState.ValueType, detail: str = "") -> None:
        record = self._records.get(request.id)
        if record and record.ended == math.inf:
            record.state, record.detail = state, detail[:MAX_DETAIL]
            record.ended = self._context.now
            self._over[request.id] = None
            self.trim()

    def trim(self) -> None:
        while len(self._over) > self._context.policy.history_size:
            del self._records[self._over.popitem(last=False)[0]]

    def newest(self, wanted: admin.RequestFilter, limit: int, before: float) -> list[Record]:
        """The newest that match, among those whose order is less than `before`."""
        records = (record for record in self._records.values() if record.order < before)
        if wanted.ListFields():
            records = (record for record in records if record.matches(wanted))
        return heapq.nlargest(limit, records, key=lambda record: record.order)

    def describe(self, record: Record, now: float) -> admin.Request:
        end = min(record.ended, now)
        described = admin.Request(
            id=record.id,
            state=record.state,
            detail=record.detail,
            model=record.model,
            tenant=record.tenant,
            gateway=record.gateway,
            trace_id=record.trace_id,
            prompt_tokens=record.prompt_tokens,
            local_reason=record.local_reason,
            why_not_striped=record.why_not_striped,
            failed_instances=record.failed,
            queued_ms=1000 * (min(record.admitted, end) - record.began),
            first_token_ms=1000 * record.first_token,
            duration_ms=1000 * (end - record.began),
        )
        described.start_time.FromNanoseconds(round(self._context.wall_time(record.began) * 1e9))
        ready: float | None = 0.0
        for leg in record.legs:
            timed = leg.timed if ready is not None else None
            times = _added_by(timed, ready or 0.0) if timed else None
            described.legs.add(
                instance=leg.instance, kind=leg.kind, transfer_id=leg.transfer_id, times=times
            )
            ready = timed.end_ms if timed else None
        return described


def _source_leg(transfer: Transfer) -> _Leg:
    kind = admin.LEG_KIND_STRIPE if transfer.stripe else admin.LEG_KIND_PREFILL
    kind = admin.LEG_KIND_LEND if transfer.is_loan else kind
    return _Leg(transfer.lease.source.id, kind, transfer.id)


def _added_by(leg: LegTimed, ready: float) -> admin.LegTimes:
    """What a leg took after `ready`, when the leg before it had ended.

    A gateway sends all legs at once, so each engine's times count from about the same moment.
    """

    def after_ready(start: float, end: float) -> float:
        return max(0.0, end - max(start, ready))

    compute_start = leg.compute_start_ms if leg.HasField("compute_start_ms") else leg.end_ms
    load_end = leg.load_end_ms if leg.HasField("load_end_ms") else compute_start
    wire = after_ready(leg.load_start_ms, load_end) if leg.HasField("load_start_ms") else 0.0
    return admin.LegTimes(
        queue_ms=max(0.0, after_ready(0, compute_start) - wire),
        wire_ms=wire,
        compute_ms=after_ready(compute_start, leg.end_ms),
    )
