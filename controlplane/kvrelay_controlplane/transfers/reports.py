"""Turns what engines and gateways say about transfers into calls on those transfers.

Any message may be late, repeated or wrong. It counts only if its sender holds the lease or the
load that it speaks of. An engine that holds one which no transfer wants is told to let it go.
"""

import math
from dataclasses import dataclass
from http import HTTPStatus

from kvrelay.v1 import connector_pb2 as connector
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import PrefillFinished
from kvrelay.v1.types_pb2 import Failure
from kvrelay_controlplane.base.context import MAX_DETAIL, Context
from kvrelay_controlplane.fleet.ledger import Ledger
from kvrelay_controlplane.fleet.speeds import Speeds, wire_ms
from kvrelay_controlplane.transfers.ends import Arrival, Lease
from kvrelay_controlplane.transfers.tracker import Tracker
from kvrelay_controlplane.transfers.transfer import Attempt, State, Transfer

_MAX_LAYERS = 1024
_MAX_MS = 1e11
_MIN_LAST_STEP_TOKENS = 256
"""A last step with fewer tokens than this shows the engine's overhead rather than its speed."""
_MIN_MS = 0.01
_WORTH_RETRYING = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)


@dataclass(slots=True)
class Reports:
    """Checks each report, passes it to its transfer, and has the `Tracker` act on the change."""

    _context: Context
    _ledger: Ledger
    _tracker: Tracker
    _speeds: Speeds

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
        """The gateway's HTTP request to the source has ended, with a status or without one."""
        transfer = self._tracker.by_lease.get(finished.lease_id)
        if not transfer or transfer.request.gateway != gateway or transfer.lease.leg_finished:
            return
        lease, status = transfer.lease, finished.status
        lease.finish_leg(status)
        if lease.put_off:
            self._tracker.fail_attempt(transfer, lease.put_off)
            return
        if lease.is_fully_announced:
            self._update_pending(lease)
            return  # The pins outlive the leg. If the engine is gone too, the pull will say so.
        if status == HTTPStatus.OK:
            self._tracker.expect_announcements(transfer)
            return
        what = f"answered {status}" if status else "gave no answer"
        why = finished.detail and f": {finished.detail[:MAX_DETAIL]}"
        detail = f"{lease.source.id} {what}{why}"
        failure = Failure(reason=types.FAILURE_REASON_PREFILL_FAILED, detail=detail)
        if 400 <= status < 500 and status not in _WORTH_RETRYING:
            # The request is at fault, so whatever the policy the sink must give vLLM's own error.
            self._tracker.give_up_whole(transfer, failure)
        else:
            self._tracker.fail_attempt(transfer, failure)

    def leg_counted(self, sender: str, counted: connector.LegCounted) -> None:
        self._context.emit(counted)
        if transfer := self._leased(sender, counted.lease_id):
            transfer.lease.count(counted.tokens)

    def holdings(self, sender: str, holdings: connector.Holdings, *, lenient: bool) -> None:
        """Renew the leases and loads in a heartbeat that are wanted, and cancel the others.

        If `lenient`, unknown ones are renewed too, since they may be an earlier leader's.
        """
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
                grew = transfer.load.wait(progresses[transfer_id])
                self._tracker.advance(transfer, progress=grew)
        if lease_ids or transfer_ids:
            renewal = self._context.command(sender).renewal
            renewal.lease_ids.extend(lease_ids)
            renewal.transfer_ids.extend(transfer_ids)

    def _chunk_announced(self, sender: str, announced: connector.ChunkAnnounced) -> None:
        transfer = self._leased(sender, announced.lease_id)
        if not transfer:
            self._context.release(sender, announced.lease_id)
        elif transfer.lease.announce(announced):
            self._tracker.learn_length(transfer, transfer.lease.prompt_tokens)
            self._update_pending(transfer.lease)
            # An announcement is no progress for a pull that is stuck on an earlier chunk.
            # But a stripe's sink reserves no blocks until the last announcement.
            is_awaited = transfer.feeds_stripe and transfer.state is State.ANNOUNCED
            self._tracker.advance(transfer, progress=is_awaited or transfer.state is State.PAIRED)

    def _lease_ended(self, sender: str, ended: connector.LeaseEnded) -> None:
        if transfer := self._leased(sender, ended.lease_id):
            failure = _checked(ended.failure)
            if failure.reason == types.FAILURE_REASON_REQUEST_ENDED:
                # Only the source's leg has ended. The client's request goes on.
                failure.reason = types.FAILURE_REASON_PREFILL_FAILED
            elif failure.reason == types.FAILURE_REASON_NOT_CACHED and transfer.is_loan:
                transfer.miss()
            self._tracker.fail_attempt(transfer, failure)

    def _load_waiting(self, sender: str, waiting: connector.LoadWaiting) -> None:
        if transfer := self._wanted_load(sender, waiting.transfer_id):
            transfer.load.wait()
            self._tracker.learn_length(transfer, waiting.prompt_tokens)
            self._tracker.advance(transfer)

    def _load_reserved(self, sender: str, reserved: connector.LoadReserved) -> None:
        """A transfer that is closing tells its sink to stop, but still takes the sink's count."""
        transfer_id = reserved.transfer_id
        if transfer := self._wanted_load(sender, transfer_id) or self._loading(sender, transfer_id):
            transfer.load.reserve(reserved.tokens_cached)
            self._tracker.advance(transfer)

    def _chunk_arrived(self, sender: str, arrived: connector.ChunkArrived) -> None:
        transfer = self._loading(sender, arrived.transfer_id)
        if not transfer:
            self._context.abandon(sender, arrived.transfer_id)
            return
        arrival, now = Arrival(arrived.timeline), self._context.now
        if _is_plausible(arrived, arrival) and (attempt := transfer.arrive(arrived, arrival, now)):
            self._update_pending(attempt.lease)
            if not transfer.request.trial:  # A trial's checksums would make the link look slow.
                self._measure(attempt, arrival, arrived.bytes_pulled)
            self._tracker.advance(transfer, progress=attempt is transfer.attempt)

    def _pull_failed(self, sender: str, failed: connector.PullFailed) -> None:
        transfer = self._wanted_load(sender, failed.transfer_id)
        if not (transfer and failed.attempt == transfer.attempt.number):
            return
        # An engine ends its leases when it loses a stripe. Its own report says whose fault that is.
        is_echo = transfer.is_striped and failed.failure.reason == types.FAILURE_REASON_LEASE_LAPSED
        if not is_echo:
            self._tracker.fail_attempt(transfer, _checked(failed.failure))

    def _load_finished(self, sender: str, finished: connector.LoadFinished) -> None:
        if transfer := self._loading(sender, finished.transfer_id):
            self._tracker.learn_length(transfer, finished.prompt_tokens)
            failure = _checked(finished.failure) if finished.HasField("failure") else None
            self._tracker.follow(transfer, transfer.finish_load(finished, failure))

    def _update_pending(self, lease: Lease) -> None:
        self._ledger.set_pending(lease.claim, lease.pending_tokens)

    def _measure(self, attempt: Attempt, arrival: Arrival, size: int) -> None:
        """Learn the source's prefill speed and the link's bandwidth from a chunk's timeline."""
        lease, computed, end = attempt.lease, arrival.layer_computed_ms, arrival.end_token
        if not computed:
            return
        tokens, step_ms = lease.step_tokens.get(end, 0), max(computed) - arrival.compute_start_ms
        if step_ms > _MIN_MS and tokens >= (_MIN_LAST_STEP_TOKENS if end == lease.end_token else 1):
            self._speeds.note_step(lease.source, tokens, step_ms / 1000)
        if size:
            ms = max(_MIN_MS, wire_ms(arrival.pull_start_ms, computed, arrival.layer_pulled_ms))
            model, moved = lease.source.model, end - arrival.start_token
            self._speeds.note_pull(model, attempt.link, moved, size, ms / 1000)

    def _leased(self, sender: str, lease_id: str) -> Transfer | None:
        transfer = self._tracker.by_lease.get(lease_id)
        return transfer if transfer and transfer.lease.source.id == sender else None

    def _loading(self, sender: str, transfer_id: str) -> Transfer | None:
        transfer = self._tracker.live.get(transfer_id)
        if transfer and transfer.load.sink == sender and transfer.state is not State.ORPHANED:
            return transfer
        return None

    def _wanted_load(self, sender: str, transfer_id: str) -> Transfer | None:
        """The transfer, if the sender should go on waiting for it. If not, it is told so."""
        transfer = self._tracker.live.get(transfer_id)
        if transfer and transfer.is_active and transfer.load.sink == sender:
            return transfer
        self._context.abandon(sender, transfer_id)
        return None


def _checked(failure: Failure) -> Failure:
    """A copy of bounded size, with a reason that is fit for a metric's label."""
    known = failure.reason and failure.reason in types.FailureReason.values()
    reason = failure.reason if known else types.FAILURE_REASON_INTERNAL
    return Failure(reason=reason, detail=failure.detail[:MAX_DETAIL])


def _is_plausible(arrived: connector.ChunkArrived, arrival: Arrival) -> bool:
    """Whether a timeline is small enough to keep, and all of its times are finite.

    One call of `hypot` bounds every value at once, and a NaN makes the comparison false.
    """
    layers = arrival.layer_computed_ms + arrival.layer_pulled_ms
    starts = arrival.compute_start_ms, arrival.pull_start_ms
    moments = arrived.elapsed_ms, arrived.exposed_ms, *starts
    return len(layers) <= 2 * _MAX_LAYERS and math.hypot(*moments, *layers) < _MAX_MS
