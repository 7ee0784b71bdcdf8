"""Transfers as operators see them, and the bounded memory of those that are over."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import RunningRequest
from kvrelay_controlplane.base.context import MAX_NAME
from kvrelay_controlplane.transfers.transfer import Attempt, Transfer

MAX_HISTORY_BYTES = 64 << 20
"""Long prompts have long timelines, so a count alone would not bound the history."""

FINAL_STATES = (
    types.TRANSFER_STATE_COMPLETED,
    types.TRANSFER_STATE_RECOMPUTED,
    types.TRANSFER_STATE_FAILED,
    types.TRANSFER_STATE_CANCELLED,
)


def describe(transfer: Transfer, now: float, *, timelines: bool = False) -> admin.Transfer:
    """The admin API's `prefill` is the source, and its `decode` is the sink."""
    request, load = transfer.request, transfer.load
    has_counts = load.finished and not transfer.feeds_stripe  # The next stripe counts for itself.
    record = admin.Transfer(
        id=transfer.id,
        state=transfer.rule.shown_as,
        model=request.model,
        prefill=transfer.lease.source.id,
        decode=load.sink,
        prompt_tokens=transfer.prompt_tokens,
        tokens_cached=load.tokens_cached,
        tokens_pulled=load.tokens_pulled,
        tokens_recomputed=load.tokens_recomputed,
        bytes_pulled=transfer.bytes_pulled,
        exposed_ms=transfer.exposed_ms,
        decode_wait_ms=transfer.sink_wait_ms,
        failure=transfer.attempt.failure,
        trace_id=request.trace_id,
        request_id=request.client_request_id,
        duration_ms=(now - transfer.began) * 1000,
        queued_ms=transfer.queued * 1000,
        cached_only=transfer.is_loan,
        end_token=transfer.end_token,
        previous_id=transfer.previous_id,
        prefill_tokens=transfer.lease.tokens,
        decode_tokens=_sink_counts(transfer) if has_counts else None,
    )
    if transfer.stripe:
        record.stripe.CopyFrom(transfer.stripe.to_proto())
    if timelines and transfer.earlier_stripes:
        record.stripes.extend(_stripes(transfer))
    start = record.start_time
    start.seconds, start.nanos = divmod(round(transfer.start_time * 1e9), 10**9)
    for attempt in transfer.attempts:
        describe_attempt(transfer, attempt, record.attempts.add, timelines=timelines)
    return record


def _stripes(last: Transfer) -> Iterator[admin.StripeTimeline]:
    """A stripe's times are known from the chunks that were pulled of it."""
    for transfer in (*last.earlier_stripes, last):
        attempt = next(it for it in reversed(transfer.attempts) if it.lease.stripe)
        lease, arrivals = attempt.lease, attempt.arrivals.values()
        span = lease.stripe.span(lease.prompt_tokens, lease.alignment) if lease.stripe else range(0)
        own = [arrival for arrival in arrivals if arrival.end_token > span.start]
        if own and own[-1].end_token == span.stop:
            offset_ms = (attempt.load.began - last.began) * 1000
            yield admin.StripeTimeline(
                instance=lease.source.id,
                start_token=span.start,
                end_token=span.stop,
                compute_start_ms=own[0].compute_start_ms + offset_ms,
                compute_end_ms=max(own[-1].layer_computed_ms, default=0.0) + offset_ms,
            )


def _sink_counts(transfer: Transfer) -> types.TokenCounts:
    """The record is closed before the sink's leg is scheduled, so these come from its load."""
    request, load, length = transfer.request, transfer.load, transfer.prompt_tokens
    start = min(load.tokens_cached + load.tokens_loaded + load.tokens_pulled, length)
    held = min(request.tokens_held * length // (request.prompt_tokens or 1), length - 1)
    held -= held % (transfer.lease.source.block_size or 1)
    return types.TokenCounts(
        found=load.tokens_cached,
        loaded=load.tokens_loaded,
        pulled=load.tokens_pulled,
        computed=length - start,
        wasted=max(0, held - start),
    )


def describe_attempt(
    transfer: Transfer, attempt: Attempt, new: Callable[..., admin.Attempt], *, timelines: bool
) -> admin.Attempt:
    """`new` makes the message. A repeated field's `add` makes it in place, which saves a copy."""
    described = new(
        number=attempt.number,
        prefill=attempt.lease.source.id,
        decode=attempt.load.sink,
        choice=attempt.choice,
        forecast=attempt.forecast,
        start_ms=(attempt.began - transfer.began) * 1000,
        failure=attempt.failure,
    )
    offset_ms = (attempt.load.began - transfer.began) * 1000
    for start in sorted(attempt.arrivals) if timelines else ():
        arrival = attempt.arrivals[start]
        described.chunks.add(
            start_token=start,
            end_token=arrival.end_token,
            compute_start_ms=arrival.compute_start_ms + offset_ms,
            layer_computed_ms=[time + offset_ms for time in arrival.layer_computed_ms],
            pull_start_ms=arrival.pull_start_ms + offset_ms,
            layer_pulled_ms=[time + offset_ms for time in arrival.layer_pulled_ms],
        )
    return described


def describe_lost(running: RunningRequest, start_time: float) -> admin.Transfer:
    """The record of a transfer that an earlier leader began, from what its gateway knows."""
    prefill, decode = running.prefill[:MAX_NAME], running.decode[:MAX_NAME]
    detail = "an earlier control plane began it, and its times and counts were lost with that"
    failure = types.Failure(reason=types.FAILURE_REASON_CONTROL_PLANE_LOST, detail=detail)
    record = admin.Transfer(
        id=running.transfer_id[:MAX_NAME],
        state=types.TRANSFER_STATE_RECOMPUTED,
        model=running.model[:MAX_NAME],
        prefill=prefill,
        decode=decode,
        prompt_tokens=running.prompt_tokens,
        end_token=running.prompt_tokens,
        attempts=[admin.Attempt(number=1, prefill=prefill, decode=decode, failure=failure)],
        failure=failure,
    )
    record.start_time.FromNanoseconds(round(start_time * 1e9))
    return record


def without_timelines(record: admin.Transfer) -> admin.Transfer:
    brief = admin.Transfer()
    brief.CopyFrom(record)
    for attempt in brief.attempts:
        attempt.ClearField("chunks")
    return brief


@dataclass(slots=True)
class Entry:
    """A serialized record, which takes far less memory, beside the fields that filters look at."""

    order: int
    state: types.TransferState.ValueType
    model: str
    request_id: str
    instances: tuple[str, ...]
    encoded: bytes

    @classmethod
    def of(cls, record: admin.Transfer, order: int = 0, ends: tuple[str, ...] = ()) -> Self:
        ends = ends or tuple(end for a in record.attempts for end in (a.prefill, a.decode))
        encoded = record.SerializeToString()
        return cls(order, record.state, record.model, record.request_id, ends, encoded)

    def record(self) -> admin.Transfer:
        return admin.Transfer.FromString(self.encoded)

    def matches(self, wanted: admin.TransferFilter) -> bool:
        return (
            wanted.state in (0, self.state)
            and wanted.model in ("", self.model)
            and wanted.request_id in ("", self.request_id)
            and wanted.instance in ("", *self.instances)
            and not (wanted.live and self.state in FINAL_STATES)
        )


class History:
    """The records of the transfers that finished most recently."""

    def __init__(self) -> None:
        self._entries: OrderedDict[str, Entry] = OrderedDict()
        self._bytes = 0

    def __iter__(self) -> Iterator[Entry]:
        """The last to finish comes first."""
        return reversed(self._entries.values())

    def get(self, transfer_id: str) -> Entry | None:
        return self._entries.get(transfer_id)

    def add(self, record: admin.Transfer, order: int, ends: tuple[str, ...]) -> None:
        self._entries[record.id] = entry = Entry.of(record, order, ends)
        self._bytes += len(entry.encoded)

    def trim(self, size: int) -> None:
        while len(self._entries) > size or self._bytes > MAX_HISTORY_BYTES:
            self._bytes -= len(self._entries.popitem(last=False)[1].encoded)
