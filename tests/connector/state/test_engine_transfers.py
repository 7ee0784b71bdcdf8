"""The decisions beside vLLM's scheduler, with blocks of 4 tokens and leases of 5 s."""

from collections import Counter

import pytest

from kvrelay.v1 import connector_pb2 as pb
from kvrelay.v1 import types_pb2 as types
from kvrelay_connector.layout.groups import Group, Groups
from kvrelay_connector.state.engine_transfers import EngineTransfers
from kvrelay_connector.state.messages import Begin, Grant, Order, Progress, Revoke, Settled, Stop
from kvrelay_connector.state.prompt import Prompt
from kvrelay_core.engine_config import Ticket

PROMPT = Prompt.of(list(range(14)))
PLAIN = Groups([Group(4)])
STEP_TOKENS = 16
DECODE = Ticket("decode", "t")


class Pool:
    def __init__(self):
        self.pins = Counter()

    def pin(self, block_ids):
        self.pins.update(block_ids)

    def unpin(self, block_ids):
        assert Counter(block_ids) <= self.pins
        self.pins -= Counter(block_ids)

    def free(self):
        return 100 - len(self.pins)

    empty = free


@pytest.fixture
def pool():
    return Pool()


@pytest.fixture
def transfers(pool):
    return EngineTransfers(pool, PLAIN, ranks=1)


def prefill(lease_id="l"):
    return Ticket("prefill", "t", lease_id, "secret")


def reported(transfers, kind):
    return [getattr(r, kind) for r in transfers.take_reports() if r.HasField(kind)]


def order(attempt=1, digest=PROMPT.digest):
    return pb.Command(
        pull_order=pb.PullOrder(transfer_id="t", attempt=attempt, prompt_digest=digest)
    )


def reserve(transfers, cached=4):
    transfers.admit(0, "r", DECODE, PROMPT, 14)
    transfers.handle_command(0, order())
    assert transfers.loads.match("r", cached) == 14 - cached
    transfers.loads.reserve("r", [[7, 8, 9, 10]])
    transfers.take_reports()
    return transfers.plan_step()


def announced(transfers):
    chunks = [report.chunk for report in reported(transfers, "chunk_announced")]
    return [(c.start_token, c.end_token, list(c.blocks[0].block_ids)) for c in chunks]


def test_a_partial_block_waits_until_it_fills_or_the_prompt_ends(transfers, pool):
    transfers.admit(0, "r", prefill(), PROMPT, 14)
    transfers.leases.announce("r", 6, [[1, 2]], STEP_TOKENS)
    transfers.leases.announce("r", 7, [[1, 2]], STEP_TOKENS)
    transfers.leases.announce("r", 14, [[1, 2, 3, 4, 99]], STEP_TOKENS)

    assert announced(transfers) == [(0, 4, [1]), (4, 14, [2, 3, 4])]
    assert pool.pins == Counter([1, 2, 3, 4])


def test_a_preempted_request_announces_each_position_once(transfers, pool):
    transfers.admit(0, "r", prefill(), PROMPT, 14)
    transfers.leases.announce("r", 8, [[1, 2]], STEP_TOKENS)
    transfers.leases.announce("r", 4, [[5]], STEP_TOKENS)
    transfers.leases.announce("r", 14, [[5, 6, 7, 8]], STEP_TOKENS)

    assert announced(transfers) == [(0, 8, [1, 2]), (8, 14, [7, 8])]
    assert pool.pins == Counter([1, 2, 7, 8])


def test_pins_outlive_the_request_and_go_with_the_step_that_revokes_them(transfers, pool):
    transfers.admit(0, "r", prefill(), PROMPT, 14)
    transfers.leases.announce("r", 14, [[1, 2, 3, 4]], STEP_TOKENS)
    transfers.request_finished("r")
    assert [type(instruction) for instruction in transfers.plan_step()] == [Grant]
    assert transfers.busy and transfers.leases.will_free_blocks

    for _ in range(2):
        transfers.handle_command(1, pb.Command(release=pb.Release(lease_id="l")))
    assert len(pool.pins) == 4
    assert transfers.plan_step() == [Revoke("l")]
    assert not pool.pins and not transfers.busy


def test_an_abort_before_the_last_chunk_ends_the_lease_once(transfers, pool):
    transfers.admit(0, "r", prefill(), PROMPT, 14)
    transfers.leases.announce("r", 8, [[1, 2]], STEP_TOKENS)
    transfers.request_finished("r")
    transfers.request_finished("r")
    transfers.plan_step()

    [ended] = reported(transfers, "lease_ended")
    assert ended.failure.reason == types.FAILURE_REASON_PREFILL_FAILED
    assert not pool.pins


def test_renewing_one_lease_does_not_keep_another(transfers):
    transfers.admit(0, "r1", prefill("kept"), PROMPT, 14)
    transfers.admit(1, "r2", prefill("forgotten"), PROMPT, 14)
    transfers.handle_command(4, pb.Command(renewal=pb.Renewal(lease_ids=["kept"])))

    for now, alive in [(5.9, ["kept", "forgotten"]), (6, ["kept"]), (9, [])]:
        transfers.expire(now)
        assert transfers.holdings().lease_ids == alive


def test_a_load_takes_no_blocks_before_the_prefill_engine_has_the_request(transfers):
    transfers.admit(0, "r", DECODE, PROMPT, 14)
    assert reported(transfers, "load_waiting") == [
        pb.LoadWaiting(transfer_id="t", prompt_tokens=14)
    ]
    assert transfers.loads.match("r", 0) is None
    transfers.handle_command(0, order())
    assert transfers.loads.match("r", 0) == 14


def test_a_reserved_load_ends_only_when_its_worker_settles(transfers):
    lacking = [types.BlockRun(first_index=1, block_ids=[8, 9, 10])]
    assert reserve(transfers) == [Begin("t", "r", lacking, 4, 14), Order(order().pull_order, 4)]
    transfers.request_finished("r")
    assert transfers.plan_step() == [Stop("t")]
    assert transfers.take_reports() == [] and transfers.busy

    transfers.loads.record(Settled("t", "r", 8, [9, 10]))
    [finished] = reported(transfers, "load_finished")
    assert (finished.tokens_cached, finished.tokens_pulled, finished.tokens_recomputed) == (4, 4, 6)
    assert finished.failure.reason == types.FAILURE_REASON_REQUEST_ENDED
    assert not transfers.busy


def test_a_lease_ends_at_the_transfers_end_and_vouches_for_the_whole_prompt(transfers, pool):
    transfers.admit(0, "r", prefill(), PROMPT, 8)
    transfers.leases.announce("r", 14, [[1, 2, 3, 4]], STEP_TOKENS)

    [report] = reported(transfers, "chunk_announced")
    assert (report.chunk.end_token, report.prompt_tokens) == (8, 8)
    assert report.prompt_digest == PROMPT.digest
    assert pool.pins == Counter([1, 2]) and not transfers.leases.growing_requests


def test_the_tokens_past_a_loads_end_are_neither_pulled_nor_counted_as_recomputed(transfers):
    transfers.admit(0, "r", DECODE, PROMPT, 8)
    transfers.handle_command(0, order())
    assert transfers.loads.match("r", 0) == 8
    transfers.loads.reserve("r", [[7, 8, 9, 10]])
    assert transfers.plan_step()[0] == Begin("t", "r", [types.BlockRun(block_ids=[7, 8])], 0, 8)

    transfers.loads.record(Settled("t", "r", 8, []))
    assert reported(transfers, "load_finished") == [
        pb.LoadFinished(transfer_id="t", prompt_tokens=8, tokens_pulled=8)
    ]


def test_one_missing_block_makes_an_empty_transfer(transfers):
    transfers.admit(0, "r", DECODE, PROMPT, 14)
    assert transfers.loads.match("r", 12) == 0
    assert reported(transfers, "load_finished") == [
        pb.LoadFinished(transfer_id="t", prompt_tokens=14, tokens_cached=12)
    ]


@pytest.mark.parametrize(
    "other",
    [
        Prompt.of([*range(13), 99]),
        Prompt.of(list(range(14)), adapter="a"),
        Prompt.of(list(range(14)), cache_salt="a"),
        Prompt.of(list(range(14)), media=["a"]),
    ],
)
def test_another_prompts_blocks_are_never_pulled(transfers, other):
    transfers.admit(0, "r", DECODE, PROMPT, 14)
    transfers.handle_command(0, order(digest=other.digest))
    assert transfers.loads.match("r", 0) is None
    [failed] = reported(transfers, "pull_failed")
    assert failed.failure.reason == types.FAILURE_REASON_PROMPT_MISMATCH


def test_a_late_order_from_an_old_attempt_changes_nothing(transfers):
    reserve(transfers)
    transfers.handle_command(1, order(attempt=2))
    transfers.handle_command(2, order(attempt=1))
    assert [instruction.order.attempt for instruction in transfers.plan_step()] == [2]


def test_samples_share_one_pull_and_a_used_transfer_matches_nothing(transfers):
    reserve(transfers)
    transfers.admit(0, "sibling", DECODE, PROMPT, 14)
    assert transfers.loads.match("sibling", 4) is None
    transfers.loads.record(Settled("t", "r", 14, []))
    assert transfers.loads.match("sibling", 12) == 0
    assert transfers.loads.match("r", 0) == 0  # As after a preemption.


def test_what_counts_is_what_every_rank_has(pool):
    transfers = EngineTransfers(pool, PLAIN, ranks=2)
    reserve(transfers, cached=0)
    transfers.loads.record(Progress("t"))
    assert transfers.holdings().load_progress == {"t": 1}
    for end in (8, 14, 8):
        timeline = types.ChunkTimeline(end_token=end)
        transfers.loads.record(pb.ChunkArrived(transfer_id="t", bytes_pulled=50, timeline=timeline))
    transfers.loads.record(Settled("t", "r", 14, []))
    [report] = transfers.take_reports()
    assert (report.chunk_arrived.timeline.end_token, report.chunk_arrived.bytes_pulled) == (8, 100)

    transfers.loads.record(Settled("t", "r", 8, [9, 10]))
    assert reported(transfers, "load_finished")[0].tokens_pulled == 8


def test_a_long_step_is_no_stall_until_it_counts_as_hung(transfers):
    reserve(transfers)
    beats = [transfers.holdings().load_progress["t"] for _ in range(400)]
    assert beats[:3] == [0, 1, 2] and beats[-1] == beats[299] == 299

    for _ in range(3):
        transfers.plan_step()
        assert transfers.holdings().load_progress["t"] == 299


def test_without_a_sidecar_everything_ends_at_once(transfers, pool):
    transfers.admit(0, "p", prefill(), PROMPT, 14)
    transfers.leases.announce("p", 14, [[1, 2, 3, 4]], STEP_TOKENS)
    transfers.admit(0, "r", DECODE, PROMPT, 14)
    transfers.expire_all()
    transfers.plan_step()
    assert not pool.pins and transfers.loads.match("r", 0) == 0
