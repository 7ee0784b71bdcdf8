"""A chunk with two source ranks, whose reads end in every order."""

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkArrived, PullFailed, PullOrder
from kvrelay.v1.kv_pb2 import Receipt
from kvrelay_connector.state.fetch import Delivery
from kvrelay_connector.state.messages import Begin, Order, Progress, Settled
from kvrelay_connector.state.pulls import Pulls
from tests.connector.shards import Engine, Model, Shape

P, D = Engine(Model("ff"), Shape(tp=2), tokens=8), Engine(Model("ff"), Shape(), tokens=8)
FAILURE = types.Failure(reason=types.FAILURE_REASON_LINK_FAILED)


def order(attempt=1):
    ranks = [types.Rank(tp=tp, address=f"rank {tp}") for tp in range(2)]
    fields = {"ranks": ranks, "topology": P.topology, "chunks": [P.chunk()]}
    return Order(PullOrder(transfer_id="t", attempt=attempt, **fields), 30)


def delivery(start=0, computed=(1, 2), pulled=(2, 3), confirmed=3):
    """All in seconds since the load began."""
    receipt = Receipt(
        compute_start_ago_ms=(confirmed - start) * 1000,
        layer_computed_ago_ms=[(confirmed - time) * 1000 for time in computed],
    )
    return Delivery(100, computed[0], list(pulled), confirmed, receipt)


@pytest.fixture
def pulls():
    pulls = Pulls(D.shards[0, 0].cache.map, tp_rank=0)
    pulls.begin(0, Begin("t", "r", D.runs(), 0, 8))
    pulls.order(order())
    return pulls


def test_a_layer_is_done_when_its_slowest_rank_is(pulls):
    first, second = pulls.start_fetches()
    pulls.delivered(first, delivery(start=1, computed=(2, 6), pulled=(5, 7), confirmed=7))
    assert pulls.take_results(7) == []
    pulls.delivered(second, delivery(start=2, computed=(3, 4), pulled=(4, 9), confirmed=9))

    timeline = types.ChunkTimeline(
        end_token=8,
        compute_start_ms=1000,
        layer_computed_ms=[3000, 6000],
        pull_start_ms=2000,
        layer_pulled_ms=[5000, 9000],
    )
    totals = {"bytes_pulled": 200, "elapsed_ms": 10_000, "exposed_ms": 3000}
    assert pulls.take_results(10) == [
        ChunkArrived(transfer_id="t", attempt=1, timeline=timeline, **totals),
        Settled("t", "r", 8, []),
    ]


def test_any_ranks_progress_is_the_pulls(pulls):
    first, second = pulls.start_fetches()
    first.note_progress()
    second.note_progress()
    assert [pulls.take_results(0) for _ in range(2)] == [[Progress("t")], []]
    first.note_progress()
    pulls.delivered(first, delivery())
    assert [pulls.take_results(0) for _ in range(2)] == [[Progress("t")], []]


def test_blocks_go_back_only_when_the_last_read_has_ended(pulls):
    first, second = pulls.start_fetches()
    pulls.stop("t")
    assert first.cancelled and second.cancelled
    pulls.failed(first, FAILURE)
    assert pulls.take_results(0) == []
    pulls.delivered(second, delivery())
    assert pulls.take_results(0) == [Settled("t", "r", 0, D.tables[0])]


def test_the_next_attempt_waits_for_the_last_read_of_the_one_that_failed(pulls):
    first, second = pulls.start_fetches()
    pulls.failed(first, FAILURE)
    pulls.order(order(attempt=2))
    assert second.cancelled and not list(pulls.start_fetches())

    pulls.failed(second, FAILURE)
    assert pulls.take_results(0) == [PullFailed(transfer_id="t", attempt=1, failure=FAILURE)]
    assert [fetch.attempt for fetch in pulls.start_fetches()] == [2, 2]


def bare_order(**fields):
    """An order that opens an attempt, and whose chunks are yet to come."""
    return Order(changed(order().order, **fields, chunks=[]), 30)


def changed(original, **fields):
    copy = PullOrder()
    copy.CopyFrom(original)
    for name in fields:
        copy.ClearField(name)
    copy.MergeFrom(PullOrder(**fields))
    return copy


@pytest.mark.parametrize(
    "difference",
    [
        {"transfer_id": "u"},
        {"attempt": 1},
        {"attempt": 3},
        {"lease_id": "m"},
        {"prompt_digest": b"x"},
    ],
)
def test_an_order_that_skipped_the_scheduler_can_only_continue_its_own_attempt(difference):
    pulls, direct = Pulls(D.shards[0, 0].cache.map, tp_rank=0), order(attempt=2).order
    pulls.extend(direct)  # The worker has not heard of the load.
    pulls.begin(0, Begin("t", "r", D.runs(), 0, 8))
    pulls.extend(direct)  # Nor of the attempt.
    pulls.order(bare_order(attempt=2))
    pulls.extend(changed(direct, **difference))
    assert not list(pulls.start_fetches())

    pulls.extend(direct)
    assert [fetch.attempt for fetch in pulls.start_fetches()] == [2, 2]
