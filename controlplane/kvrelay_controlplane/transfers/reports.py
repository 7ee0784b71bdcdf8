"""Turns what engines and gateways say about transfers into facts for the tracker.

Any message may be late, repeated or wrong. One counts only if its sender holds the lease or the
load that it speaks of. Whoever holds something that is no longer wanted is told to let go.
"""

import math
from http import HTTPStatus

from kvrelay.v1 import connector_pb2 as connector
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import PrefillFinished
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.base.context import MAX_DETAIL, Context
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.speeds import Speeds, wire_ms
from kvrelay_controlplane.transfers.tracker import Tracker
from kvrelay_controlplane.transfers.transfer import Arrival, Attempt, Lease, State, Transfer

_MAX_LAYERS = 1024
_MAX_MS = 1e11
_MAX_BYTES = 2**63
_FULL_STEP = 256
_LEAST_MS = 0.01
_WORTH_RETRYING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


class Reports:
    def __init__(self, context: Context, ledger: Ledger, tracker: Tracker, speeds: Speeds) -> None:
        self._context = context
        self._ledger = ledger
        self._tracker = tracker
        self._speeds = speeds

    def receive(self, sender: str, kind: str | None, report: connector.Report) -> None:
        match kind:
            case "chunk_announced":
                self._chunk_announced(sender, report.chunk_announced)
            case "lease_ended":
                self._lease_ended(sender, report.lease_ended)
            case "load_waiting":
                self._load_waiting(sender, report.load_waiting)
            case "load_reserved":
                self._load_reserved(sender, report.load_reserved)
            case "chunk_arrived":
                self._chunk_arrived(sender, report.chunk_arrived)
            case "pull_failed":
                self._pull_failed(sender, report.pull_failed)
            case "load_finished":
                self._load_finished(sender, report.load_finished)

    def prefill_finished(self, gateway: str, finished: PrefillFinished) -> None:
        transfer = self._tracker.by_lease.get(finished.lease_id)
        if not transfer or transfer.request.gateway != gateway or transfer.lease.leg_over:
            return
        lease, status = transfer.lease, finished.status
        lease.leg_over = True
        if lease.is_whole:
            self._note_computed(lease, lease.prompt_tokens)
            return  # The pins outlive the leg. If the engine is gone too, the pull will say so.
        if status == HTTPStatus.OK:
            self._tracker.expect_announcements(transfer)
            return
        what = f"answered {status}" if status else "gave no answer"
        detail = ": ".join(filter(None, [f"{lease.prefill} {what}", finished.detail[:MAX_DETAIL]]))
        failure = Failure(reason=types.FAILURE_REASON_PREFILL_FAILED, detail=detail)
        if 400 <= status < 500 and status not in _WORTH_RETRYING:
            # The request is at fault. Whatever the policy, its client is owed vLLM's own verdict.
            self._tracker.give_up(transfer, failure)
        else:
            self._tracker.fail_attempt(transfer, failure)

    def holdings(self, sender: str, holdings: connector.Holdings, *, lenient: bool) -> None:
        """If `lenient`, what is unknown may be an earlier leader's, and is renewed too."""
        lease_ids, transfer_ids = [], []
        for lease_id in holdings.lease_ids[:]:
            if lenient or self._leased(sender, lease_id):
                lease_ids.append(lease_id)
            else:
                self._context.release(sender, lease_id)
        progresses = holdings.load_progress
        for transfer_id in sorted(progresses):
            if lenient and not self._tracker.knows(transfer_id):
                transfer_ids.append(transfer_id)
            elif transfer := self._wanted_load(sender, transfer_id):
                transfer_ids.append(transfer_id)
                load, progress = transfer.load, progresses[transfer_id]
                grew = progress > load.progress
                load.waiting, load.progress = True, max(progress, load.progress)
                self._tracker.advance(transfer, progress=grew)
        if lease_ids or transfer_ids:
            renewal = self._context.command(sender).renewal
            renewal.lease_ids.extend(lease_ids)
            renewal.transfer_ids.extend(transfer_ids)

    def _chunk_announced(self, sender: str, announced: connector.ChunkAnnounced) -> None:
        transfer = self._leased(sender, announced.lease_id)
        if not transfer:
            self._context.release(sender, announced.lease_id)
        elif transfer.lease.add(announced):
            self._tracker.learn_length(transfer, transfer.lease.prompt_tokens)
            self._note_computed(transfer.lease, transfer.lease.computed)
            # An announcement says nothing for a pull that is stuck on an earlier chunk.
            self._tracker.advance(transfer, progress=transfer.phase is State.PAIRED)

    def _lease_ended(self, sender: str, ended: connector.LeaseEnded) -> None:
        if transfer := self._leased(sender, ended.lease_id):
            failure = _checked(ended.failure)
            if failure.reason == types.FAILURE_REASON_REQUEST_ENDED:
                failure.reason = types.FAILURE_REASON_PREFILL_FAILED  # Only its leg has ended.
            self._tracker.fail_attempt(transfer, failure)

    def _load_waiting(self, sender: str, waiting: connector.LoadWaiting) -> None:
        if transfer := self._wanted_load(sender, waiting.transfer_id):
            transfer.load.waiting = True
            self._tracker.learn_length(transfer, waiting.prompt_tokens)
            self._tracker.advance(transfer)

    def _load_reserved(self, sender: str, reserved: connector.LoadReserved) -> None:
        self._wanted_load(sender, reserved.transfer_id)
        if transfer := self._loading(sender, reserved.transfer_id):
            load = transfer.load
            load.reserved, load.tokens_cached = True, reserved.tokens_cached
            load.held = max(load.held, reserved.tokens_cached)
            self._tracker.advance(transfer)

    def _chunk_arrived(self, sender: str, arrived: connector.ChunkArrived) -> None:
        transfer = self._loading(sender, arrived.transfer_id)
        if not transfer:
            self._context.abandon(sender, arrived.transfer_id)
            return
        if not 1 <= arrived.attempt <= len(transfer.attempts):
            return
        # A chunk that arrived under an attempt which has since failed is kept, so it counts.
        attempt, load = transfer.attempts[arrived.attempt - 1], transfer.load
        arrival = Arrival.of(arrived)
        start, end = arrival.start_token, arrival.end_token
        is_new = attempt.load is load and start not in attempt.arrivals
        if not (is_new and start < end <= attempt.ordered and _is_plausible(arrived, arrival)):
            return
        attempt.arrivals[start] = arrival
        self._note_computed(attempt.lease, end)
        if not transfer.request.trial:  # Its checksums would make the link look slow.
            self._measure(attempt, arrival, arrived.bytes_pulled)
        load.reserved, load.held = True, max(load.held, end)
        load.tokens_pulled = min(load.tokens_pulled + end - start, load.held)
        load.began = min(load.began, self._context.now - arrived.elapsed_ms / 1000)
        transfer.bytes_pulled = min(transfer.bytes_pulled + arrived.bytes_pulled, _MAX_BYTES)
        if arrived.HasField("exposed_ms"):
            transfer.exposed_ms = max(0.0, arrived.exposed_ms)
        self._tracker.advance(transfer, progress=attempt is transfer.attempt)

    def _pull_failed(self, sender: str, failed: connector.PullFailed) -> None:
        transfer = self._wanted_load(sender, failed.transfer_id)
        if transfer and failed.attempt == transfer.attempt.number:
            self._tracker.fail_attempt(transfer, _checked(failed.failure))

    def _load_finished(self, sender: str, finished: connector.LoadFinished) -> None:
        transfer = self._loading(sender, finished.transfer_id)
        if not transfer:
            return
        self._tracker.learn_length(transfer, finished.prompt_tokens)
        transfer.load.tokens_cached = finished.tokens_cached
        transfer.load.tokens_pulled = finished.tokens_pulled
        transfer.load.tokens_recomputed = finished.tokens_recomputed
        own = _checked(finished.failure) if finished.HasField("failure") else None
        if own and own.reason == types.FAILURE_REASON_REQUEST_ENDED:
            self._tracker.end(transfer, types.TRANSFER_STATE_CANCELLED, own)
        elif own or finished.tokens_recomputed:
            detail = f"{sender} was told to stop waiting, and not by this control plane"
            unasked = Failure(reason=types.FAILURE_REASON_CONTROL_PLANE_LOST, detail=detail)
            failure = transfer.attempt.failure or own or unasked
            self._tracker.end(transfer, types.TRANSFER_STATE_RECOMPUTED, failure)
        else:
            self._tracker.end(transfer, types.TRANSFER_STATE_COMPLETED)

    def _note_computed(self, lease: Lease, tokens: int) -> None:
        lease.computed = max(lease.computed, tokens)
        self._ledger.owe(lease.claim, lease.prompt_tokens - lease.computed)

    def _measure(self, attempt: Attempt, arrival: Arrival, size: int) -> None:
        lease, computed, end = attempt.lease, arrival.layer_computed_ms, arrival.end_token
        if not computed:
            return
        # A step that had little to do shows the engine's overhead, and not its speed.
        tokens, step_ms = lease.step_tokens.get(end, 0), max(computed) - arrival.compute_start_ms
        if step_ms > _LEAST_MS and tokens >= (_FULL_STEP if end == lease.prompt_tokens else 1):
            self._speeds.computed(lease.instance, tokens, step_ms / 1000)
        if size:
            ms = max(_LEAST_MS, wire_ms(arrival.pull_start_ms, computed, arrival.layer_pulled_ms))
            model, moved = lease.instance.model, end - arrival.start_token
            self._speeds.carried(model, attempt.link, moved, size, ms / 1000)

    def _leased(self, sender: str, lease_id: str) -> Transfer | None:
        transfer = self._tracker.by_lease.get(lease_id)
        return transfer if transfer and transfer.lease.prefill == sender else None

    def _loading(self, sender: str, transfer_id: str) -> Transfer | None:
        transfer = self._tracker.live.get(transfer_id)
        if transfer and transfer.load.decode == sender and transfer.phase is not State.ORPHANED:
            return transfer
        return None

    def _wanted_load(self, sender: str, transfer_id: str) -> Transfer | None:
        """The transfer, if the sender should go on waiting for it. If not, it is told so."""
        transfer = self._loading(sender, transfer_id)
        if transfer and transfer.on_the_loop:
            return transfer
        self._context.abandon(sender, transfer_id)
        return None


def _checked(failure: Failure) -> Failure:
    """A copy of bounded size, with a reason that is fit for a metric's label."""
    known = failure.reason and failure.reason in types.FailureReason.values()
    reason = failure.reason if known else types.FAILURE_REASON_INTERNAL
    return Failure(reason=reason, detail=failure.detail[:MAX_DETAIL])


def _is_plausible(arrived: connector.ChunkArrived, arrival: Arrival) -> bool:
    layers = arrival.layer_computed_ms + arrival.layer_pulled_ms
    moments = (
        arrived.elapsed_ms,
        arrived.exposed_ms,
        arrival.compute_start_ms,
        arrival.pull_start_ms,
    )
    # One call bounds them all, and is false for a NaN too.
    return len(layers) <= 2 * _MAX_LAYERS and math.hypot(*moments, *layers) < _MAX_MS
