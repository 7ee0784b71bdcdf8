"""The messages that tell a transfer's gateway and its sink what to do.

Each is filled in where it is queued, because protobuf would copy one that was built beforehand.
"""

from kvrelay.v1.cluster_pb2 import PrefillLeg, TransferEnded
from kvrelay.v1.connector_pb2 import PullOrder
from kvrelay.v1.types_pb2 import TRANSFER_STATE_COMPLETED, Chunk, Failure, TransferState
from kvrelay_controlplane.transfers.transfer import Transfer


def fill_prefill_leg(leg: PrefillLeg, transfer: Transfer) -> None:
    """Describe the leg that the gateway is to run on the transfer's source."""
    lease = transfer.lease
    leg.request_id, leg.transfer_id = transfer.request.id, transfer.id
    leg.prefill, leg.lease_id, leg.read_token = lease.source.id, lease.id, lease.read_token
    if lease.alignment:
        leg.alignment = lease.alignment
        leg.cached_only, leg.tail_tokens = lease.is_loan, lease.tail_tokens
    if lease.stripe:
        leg.stripe.CopyFrom(lease.stripe.to_proto())
    if transfer.previous_id and lease is transfer.attempts[0].lease:
        leg.load_transfer_id = transfer.previous_id


def fill_pull_order(order: PullOrder, transfer: Transfer, chunks: list[Chunk]) -> None:
    attempt, lease = transfer.attempt, transfer.lease
    order.MergeFromString(lease.pull_order_fields)
    order.transfer_id, order.attempt = transfer.id, attempt.number
    order.lease_id, order.read_token = lease.id, lease.read_token
    order.prompt_digest, order.transport = lease.digest, attempt.transport
    order.overlap, order.checksum = attempt.overlap, attempt.checksum
    order.chunks.extend(chunks)
    if transfer.is_partial:
        order.end_token, order.is_head = lease.end_token, not transfer.is_loan


def fill_transfer_ended(
    ended: TransferEnded, transfer: Transfer, state: TransferState.ValueType, why: Failure | None
) -> None:
    """Tell the gateway how the transfer ends, and whether to stop the source's leg.

    A source whose whole prompt has been pulled is about to finish its leg. Stopping that leg would
    gain nothing, and would cost the gateway a connection. A stripe goes on even if its sink had it.
    """
    goes_on = transfer.lease.is_fully_announced or transfer.feeds_stripe
    finishing = state == TRANSFER_STATE_COMPLETED and goes_on
    ended.request_id, ended.transfer_id, ended.state = transfer.request.id, transfer.id, state
    ended.stop_prefill = not (transfer.lease.leg_finished or finishing)
    if why:
        ended.failure.CopyFrom(why)
