"""One line for each thing that an operator may need to explain later."""

import asyncio
import logging

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.base.effects import (
    AttemptFailed,
    Effect,
    InstanceChanged,
    LinkChanged,
    RequestAnswered,
    TransferFinished,
)
from kvrelay_core.names import word

log = logging.getLogger(__name__)

COMPLETED_LINES_PER_SECOND = 50


class Logs:
    """Logs the cluster's effects.

    A log line is a tenth of a transfer's CPU cost. So beyond `COMPLETED_LINES_PER_SECOND`, the
    transfers that completed in a second share one line. Every other outcome gets its own.
    """

    def __init__(self) -> None:
        self._completed = 0
        """Transfers completed in the current second. While it is above 0, `_sum_up` is due."""

    def observe(self, effect: Effect) -> None:
        if isinstance(effect, TransferFinished):
            if self._deserves_a_line(effect.transfer):
                _log_transfer(effect.transfer)
        elif not isinstance(effect, RequestAnswered):
            _log_event(effect)

    def _deserves_a_line(self, transfer: admin.Transfer) -> bool:
        if transfer.state != types.TRANSFER_STATE_COMPLETED:
            return True
        if not self._completed:
            asyncio.get_running_loop().call_later(1, self._sum_up)
        self._completed += 1
        return self._completed <= COMPLETED_LINES_PER_SECOND

    def _sum_up(self) -> None:
        unlogged, self._completed = self._completed - COMPLETED_LINES_PER_SECOND, 0
        if unlogged > 0:
            log.info("%d more transfers completed in the last second", unlogged)


def _log_event(effect: Effect) -> None:
    match effect:
        case InstanceChanged(instance, removed=True):
            log.info("instance %s has left", instance.id)
        case InstanceChanged(instance):
            silent = instance.state == types.INSTANCE_STATE_SILENT
            log.log(
                logging.WARNING if silent or instance.resting else logging.INFO,
                "instance %s (%s) is %s%s",
                instance.id,
                word(types.Role.DESCRIPTOR, instance.role),
                word(types.InstanceState.DESCRIPTOR, instance.state),
                instance.detail and f": {instance.detail}",
            )
        case AttemptFailed(transfer_id, trace_id, attempt):
            routine = attempt.failure.reason == types.FAILURE_REASON_REQUEST_ENDED
            log.log(
                logging.INFO if routine else logging.WARNING,
                "attempt %d from %s to %s ended: %s",
                attempt.number,
                attempt.prefill,
                attempt.decode,
                explain(attempt.failure),
                extra={"transfer_id": transfer_id, "trace_id": trace_id},
            )
        case LinkChanged(prefill, decode, in_use=True):
            log.info("the link from %s to %s is back in use", prefill, decode)
        case LinkChanged(prefill, decode):
            log.warning("the link from %s to %s keeps failing and is out of use", prefill, decode)


def explain(failure: types.Failure) -> str:
    reason = word(types.FailureReason.DESCRIPTOR, failure.reason)
    return f"{reason} ({failure.detail})" if failure.detail else reason


def _log_transfer(transfer: admin.Transfer) -> None:
    log.info(
        "%s from %s to %s %s in %.0f ms: %d tokens cached, %d pulled, %d recomputed%s",
        "loan" if transfer.cached_only else "transfer",
        transfer.prefill,
        transfer.decode,
        word(types.TransferState.DESCRIPTOR, transfer.state),
        transfer.duration_ms,
        transfer.tokens_cached,
        transfer.tokens_pulled,
        transfer.tokens_recomputed,
        f"; {explain(transfer.failure)}" if transfer.HasField("failure") else "",
        extra={"transfer_id": transfer.id, "trace_id": transfer.trace_id},
    )
