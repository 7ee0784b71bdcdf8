"""A loan's life, each way in which it can fail, and what is recorded of it."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from kvrelay.v1.admin_pb2 import ON_FAILURE_FAIL, ON_FAILURE_RECOMPUTE
from kvrelay.v1.cluster_pb2 import Move, OpenTransfer, PrefillLeg, RunningRequest
from kvrelay.v1.connector_pb2 import Holdings, LegCounted, PoolUsage
from kvrelay.v1.types_pb2 import TokenCounts
from kvrelay_controlplane.fleet.instance import Hold
from kvrelay_controlplane.shell.election import LeaderStatus
from kvrelay_controlplane.shell.telemetry.metrics import Metrics
from tests.controlplane import messages as m
from tests.controlplane.lending import HISTORY, TURN, Lending

NEW = TURN - HISTORY


def chained(*others, **policy):
    """d1 is drained, and lends to p0, which prefills for d0. Both sinks wait for their loads."""
    s = Lending("p0", "d0", "d1", **{"min_remote_tokens": 0} | policy)
    s.holds("d1")
    s.decide("d1", hold=Hold.DRAIN)
    assert s.ask() == ["g: r1 on d0, t1 lent by d1 under l1, t2 from p0 under l2"]
    loan, transfer = s.sources()
    for name in others:
        s.join(name)
    assert s.say("p0", m.waiting(loan, TURN)) + s.say("d0", m.waiting(transfer, TURN)) == []
    return s, loan, transfer


def lend(s, loan):
    return s.say("d1", m.lent(loan, HISTORY, TURN)) + s.say("p0", m.reserved(loan))


def borrow(s, loan):
    return s.say("p0", m.arrived(loan, 0, HISTORY), m.loaded(loan, HISTORY, of=TURN))


def prefill(s, transfer, **counts):
    counted = LegCounted(lease_id=transfer.lease_id, tokens=TokenCounts(**counts))
    s.say("p0", counted, m.announced(transfer, 0, TURN, TURN))
    s.say("d0", m.reserved(transfer), m.arrived(transfer, 0, TURN), m.loaded(transfer, TURN))
    s.say("g", m.done("r1"))
    assert (s.state(transfer), s.load()) == ("completed", {})


def metrics_of(s):
    metrics = Metrics(s.cluster.view, LeaderStatus(""))
    for effect in s.effects:
        metrics.observe(effect)
    families = text_string_to_metric_families(metrics.scrape()[0].decode())
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([each.name, *each.labels.values()]): each.value for each in samples}


def test_a_chain_from_end_to_end():
    s, loan, transfer = chained()
    assert lend(s, loan) == [f"p0: pull 0-{HISTORY} of l1, attempt 1"]
    assert s.commands("pull_order", "p0")[0].end_token == HISTORY
    assert borrow(s, loan) == ["d1: release l1", "g: t1 completed"]
    assert s.load() == {"p0": 1, "d0": 1}
    prefill(s, transfer, pulled=HISTORY, computed=NEW)

    first, second = s.record(loan), s.record(transfer)
    assert (first.cached_only, first.prefill, first.decode) == (True, "d1", "p0")
    assert (first.prompt_tokens, first.end_token, first.tokens_pulled) == (TURN, HISTORY, HISTORY)
    assert first.decode_tokens == TokenCounts(pulled=HISTORY, computed=NEW)
    assert (second.cached_only, second.previous_id, second.end_token) == (False, first.id, TURN)
    assert second.prefill_tokens == first.decode_tokens
    assert second.decode_tokens == TokenCounts(pulled=TURN)
    assert s.commands("pull_order", "d0")[0].end_token == 0
    expected = {
        "kvrelay_tokens_lent_total": HISTORY,
        "kvrelay_tokens_prompt_total": TURN,
        "kvrelay_tokens_recomputed_total": 0,
        "kvrelay_tokens_wasted_total": 0,
        "kvrelay_leg_tokens_total prefill pulled": HISTORY,
        "kvrelay_leg_tokens_total prefill computed": NEW,
    }
    assert expected.items() <= metrics_of(s).items()


def test_a_miss_is_waste_and_no_recomputation():
    s, loan, transfer = chained()
    assert s.say("d1", m.lease_ended(loan, "not_cached")) == [
        "p0: abandon t1",
        "g: t1 recomputed (not_cached), stop prefill",
        "d1: release l1",
    ]
    s.say("p0", m.loaded(loan, 0, recomputed=TURN))
    prefill(s, transfer, computed=TURN, wasted=HISTORY)
    record = s.record(loan)
    assert (s.state(loan), record.tokens_recomputed) == ("recomputed (not_cached)", 0)
    assert record.decode_tokens == TokenCounts(computed=TURN, wasted=HISTORY)
    values = metrics_of(s)
    assert values["kvrelay_tokens_wasted_total"] == HISTORY
    assert values["kvrelay_tokens_recomputed_total"] == 0


def test_a_leg_is_counted_only_by_the_holder_of_its_lease():
    s, _, transfer = chained()
    s.say("d0", LegCounted(lease_id=transfer.lease_id, tokens=TokenCounts(computed=5)))
    assert not s.record(transfer).HasField("prefill_tokens")


def fall_silent(s, _):
    s.freeze("d1")
    return s.wait(4.5)


def stall(s, loan):
    return s.wait(31)


FAULTS = {
    "prefill_lost: left": lambda s, _: s.leave("d1"),
    "prefill_lost: restarted": lambda s, _: s.say("d1", m.status("d1", life=2)),
    "prefill_lost: silent": fall_silent,
    "link_failed": lambda s, loan: s.say("p0", m.pull_failed(loan)),
    "prompt_mismatch": lambda s, loan: s.say("p0", m.pull_failed(loan, "prompt_mismatch")),
    "lease_lapsed": lambda s, loan: s.say("d1", m.lease_ended(loan, "lease_lapsed")),
    "stalled": stall,
}


@pytest.mark.parametrize("on_failure", [ON_FAILURE_RECOMPUTE, ON_FAILURE_FAIL])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_loan_that_fails_is_not_retried_and_its_chain_goes_on(fault, on_failure):
    s, loan, transfer = chained("p1", "d2", on_failure=on_failure)
    s.holds("d2")
    lend(s, loan)
    outcome = f"recomputed ({fault.split(':')[0]})"
    said = [line for line in FAULTS[fault](s, loan) if not line.startswith("d1")]
    assert said == ["p0: abandon t1", f"g: t1 {outcome}, stop prefill"]

    s.say("p0", m.loaded(loan, 0, recomputed=HISTORY, of=TURN))
    assert (s.state(loan), s.record(loan).tokens_recomputed) == (outcome, HISTORY)
    assert not s.cluster._ledger["d0"].suspects
    prefill(s, transfer, computed=TURN)


@pytest.mark.parametrize("status", [0, 400, 500])
def test_a_lender_that_refuses_its_leg_costs_only_the_loan(status):
    s, loan, transfer = chained(on_failure=ON_FAILURE_FAIL)
    assert "p0: abandon t1" in s.say("g", m.leg_ended(loan, status))
    s.say("p0", m.loaded(loan, 0, recomputed=TURN))
    assert s.record(loan).tokens_recomputed == HISTORY
    prefill(s, transfer, computed=TURN)


def test_a_lender_that_announces_nothing_is_given_little_longer_than_the_loan_would_save():
    s, _, transfer = chained()
    assert s.wait(4) == []
    assert "g: t1 recomputed (queue_timeout), stop prefill" in s.wait(4)
    assert s.state(transfer) == "paired"


def test_a_loans_progress_renews_the_deadline_of_the_transfer_after_it():
    s, loan, transfer = chained(queue_timeout=10)
    s.wait(3)
    s.say("d1", m.lent(loan, HISTORY, TURN))
    s.wait(9)
    s.say("p0", m.reserved(loan))
    for progress in range(1, 4):
        s.wait(9)
        s.say("p0", Holdings(load_progress={loan.transfer_id: progress}))
    assert (s.state(loan), s.state(transfer)) == ("pulling", "paired")
    s.wait(11)
    assert s.state(transfer).endswith("(queue_timeout)")
    assert s.state(loan) == "cancelled (request_ended)"


@pytest.mark.parametrize("real, given_up", [(TURN, 0), (TURN * 3 // 2, 1)])
def test_one_of_two_loans_gives_way_if_low_estimates_leave_neither_any_room(real, given_up):
    s = Lending()
    for name in ("d0", "d1"):
        s.join(name, blocks=2 * TURN // m.BLOCK)
    loans = []
    for lender in ("d0", "d1"):
        s.ask(f"from {lender}", move=Move(holder=lender, has_client=True))
        loans += s.sources()
    for loan, sink in zip(loans, ("d1", "d0"), strict=True):
        s.say(sink, m.waiting(loan, real))
        usage = PoolUsage(pinned_blocks=real // m.BLOCK - 1)
        s.say(loan.prefill, m.lent(loan, real - m.BLOCK, real), usage)
    said = s.wait(20)
    assert sum("abandon" in line for line in said) == given_up
    assert [s.state(loan) for loan in loans].count("announced") == 2 - given_up


@pytest.mark.parametrize("fault", ["lost", "refuses"])
def test_the_source_that_replaces_a_borrower_computes_the_whole_prompt(fault):
    s, loan, transfer = chained("p1")
    lend(s, loan)
    said = s.leave("p0") if fault == "lost" else s.say("g", m.leg_ended(transfer, 500))
    assert {"d1: release l1", "g: r1 again, t2 from p1 under l3"} <= set(said)
    ended = "failed (decode_lost)" if fault == "lost" else "cancelled (request_ended)"
    assert f"g: t1 {ended}, stop prefill" in said
    assert not s.legs["r1"].load_transfer_id
    assert s.load() == {"p1": 1, "d0": 1}


def test_a_chain_keeps_its_loan_when_its_last_leg_is_replaced():
    s, loan, _ = chained("d2")
    lend(s, loan)
    s.leave("d0")
    assert s.ask(avoid=["d0"]) == ["g: r1 on d2, t1 lent by d1 under l1, t2 from p0 under l2"]
    assert borrow(s, loan) == ["d1: release l1", "g: t1 completed"]


@pytest.mark.parametrize("cause", ["client", "gateway", "decode", "operator", "cached"])
def test_a_loan_ends_with_the_transfer_that_it_serves(cause):
    s, loan, transfer = chained()
    lend(s, loan)
    endings = {
        "client": lambda: s.say("g", m.done("r1", answered=False)),
        "gateway": lambda: s.leave("g"),
        "decode": lambda: s.leave("d0"),
        "operator": lambda: s.hear(s.cluster.cancel(s.now, transfer.transfer_id)),
        "cached": lambda: s.say("d0", m.loaded(transfer, 0, cached=TURN)),
    }
    said = endings[cause]() + s.wait(1)
    assert {"d1: release l1", "p0: release l2"} <= set(said)
    assert s.state(loan).startswith("cancelled") and not s.cluster.view.live_transfers


def test_a_request_whose_borrower_is_lost_is_planned_afresh():
    s = Lending("d0", "d1", "d2")
    s.holds("d2")
    s.decide("d2", hold=Hold.DRAIN)
    s.ask(avoid=["d1"])
    assert s.leave("d0") == ["d2: release l1", "g: t1 failed (decode_lost), stop prefill"]
    s.say("g", m.done("r1", answered=False))
    s.ask("r2")
    assert (s.chain(), s.load()) == ("(d2) d1", {"d2": 1, "d1": 1})


def test_a_new_leader_records_a_loan_as_lost_and_carries_the_rest_of_its_chain_on():
    loan = PrefillLeg(transfer_id="LOAN", lease_id="LENT")
    transfer = PrefillLeg(transfer_id="T", lease_id="L")
    running = RunningRequest(request_id="r1", model="m", prompt_tokens=TURN, decode="d0")
    running.transfer_id, running.prefill = "T", "p0"
    running.earlier_transfers["LOAN"] = "d1"
    running.open.CopyFrom(OpenTransfer(lease_id="L", read_token="secret"))
    s = Lending()
    s.hear(s.cluster.take_over(s.now))
    s.join("g", requests=[running])
    s.join("d1", kept_open=True, reports=[m.lent(loan, HISTORY, TURN)])
    s.join("d0", kept_open=True, reports=[m.waiting(transfer, TURN)])
    assert s.join("p0", kept_open=True, reports=[m.waiting(loan, TURN)]) == ["p0: abandon LOAN"]

    record = s.record(loan)
    assert (s.state(loan), record.cached_only) == ("recomputed (control_plane_lost)", True)
    assert (record.prefill, record.decode) == ("d1", "p0")
    prefill(s, transfer, computed=TURN)
    assert metrics_of(s)["kvrelay_tokens_prompt_total"] == TURN
