"""Runs a prompt on one engine or over a link, and makes sure that it ran as it was meant to."""

import time
from http import HTTPStatus

import grpc
import msgspec

from kvrelay.client import Client
from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.admin_pb2 import RunTrialRequest, RunTrialResponse, Transfer
from kvrelay_cli.check.answers import Answer
from kvrelay_cli.check.links import Link
from kvrelay_core.names import word

BUSY_RETRIES, BUSY_PAUSE_SECONDS = 20, 0.5

_MAX_QUOTE = 300
_NOT_READY = (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.NOT_FOUND)
# A transfer that ends for one of these reasons was interrupted, which says nothing about its link.
_INTERRUPTIONS = (
    types.FAILURE_REASON_QUEUE_TIMEOUT,
    types.FAILURE_REASON_PREFILL_LOST,
    types.FAILURE_REASON_DECODE_LOST,
    types.FAILURE_REASON_REQUEST_ENDED,
    types.FAILURE_REASON_GATEWAY_LOST,
    types.FAILURE_REASON_CONTROL_PLANE_LOST,
    types.FAILURE_REASON_OPERATOR,
)


class Unsound(Exception):
    """The link is at fault."""


class Inconclusive(Exception):
    """The link could not be put to the test."""


def run_alone(client: Client, instance_id: str, request_json: bytes) -> Answer:
    outcome = _run(client, RunTrialRequest(decode=instance_id, request_json=request_json))
    try:
        return _answer(outcome)
    except ValueError as error:
        raise Inconclusive(f"{instance_id} failed a prompt on its own: {error}") from None


def run_over(
    client: Client, link: Link, request_json: bytes, *, checksum: bool
) -> tuple[Answer, Transfer]:
    """Raises unless all of the KV was pulled, because a fallback gives the right answer too."""
    request = RunTrialRequest(
        prefill=link.prefill.id, decode=link.decode.id, request_json=request_json, checksum=checksum
    )
    outcome = _run(client, request)
    transfer = outcome.transfer
    if not outcome.HasField("transfer"):
        raise Inconclusive(f"no transfer took place: {outcome.problem or 'one engine answered'}")
    if transfer.state != types.TRANSFER_STATE_COMPLETED:
        reason = word(types.FailureReason.DESCRIPTOR, transfer.failure.reason)
        detail = f" ({transfer.failure.detail})" if transfer.failure.detail else ""
        verdict = Inconclusive if transfer.failure.reason in _INTERRUPTIONS else Unsound
        raise verdict(f"transfer {transfer.id} failed: {reason}{detail}")
    if not transfer.bytes_pulled or transfer.tokens_pulled != transfer.prompt_tokens:
        raise Inconclusive(
            f"transfer {transfer.id} pulled {transfer.tokens_pulled:,} of "
            f"{transfer.prompt_tokens:,} tokens: is --max-model-len longer than a block?"
        )
    if outcome.problem:
        raise Inconclusive(f"{link.decode.id} gave no answer: {outcome.problem}")
    try:
        return _answer(outcome), transfer
    except ValueError as error:
        # Wrong bytes can read as NaN, which vLLM cannot write as JSON.
        raise Unsound(f"{link.decode.id} failed after transfer {transfer.id}: {error}") from None


def _run(client: Client, request: RunTrialRequest) -> RunTrialResponse:
    """Run a trial, and retry while the engines are full, because trials do not queue."""
    try:
        for _ in range(BUSY_RETRIES):
            if (outcome := client.trial(request)).status != HTTPStatus.TOO_MANY_REQUESTS:
                break
            time.sleep(BUSY_PAUSE_SECONDS)
    except grpc.RpcError as error:
        if error.code() in _NOT_READY:
            raise Inconclusive(error.details()) from None
        raise
    return outcome


def _answer(outcome: RunTrialResponse) -> Answer:
    """Raises ValueError, which quotes the gateway or the engine, if the trial gave no answer."""
    if outcome.status != HTTPStatus.OK:
        words = outcome.problem or outcome.answer_json.decode(errors="replace")
        raise ValueError(f"status {outcome.status}: {words[:_MAX_QUOTE]}")
    try:
        return Answer.parse(outcome.answer_json)
    except msgspec.DecodeError as error:
        raise ValueError(f"its answer cannot be read: {error}") from None
