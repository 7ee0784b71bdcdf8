"""What follows when a part of a transfer breaks."""

import pytest

from kvrelay.v1.admin_pb2 import ON_FAILURE_FAIL
from kvrelay.v1.connector_pb2 import Holdings
from kvrelay_controlplane.fleet.instance import Hold
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


def freeze_p0(s, leg):
    s.freeze("p0")
    return s.wait(4)


FAULTS = {
    "cut": ("link_failed", lambda s, leg: s.say("d0", m.pull_failed(leg))),
    "tokens": (
        "prompt_mismatch",
        lambda s, leg: s.say("d0", m.pull_failed(leg, "prompt_mismatch")),
    ),
    "lapse": ("lease_lapsed", lambda s, leg: s.say("p0", m.lease_ended(leg, "lease_lapsed"))),
    "abort": ("prefill_failed", lambda s, leg: s.say("p0", m.lease_ended(leg, "request_ended"))),
    "500": ("prefill_failed", lambda s, leg: s.say("g", m.leg_ended(leg, 500))),
    "no answer": ("prefill_failed", lambda s, leg: s.say("g", m.leg_ended(leg, 0))),
    "crash": ("prefill_lost", lambda s, leg: s.say("p0", m.status("p0", "starting"))),
    "restart": ("prefill_lost", lambda s, leg: s.say("p0", m.status("p0", life=2))),
    "engine frozen": ("prefill_lost", lambda s, leg: s.say("p0", m.status("p0", "silent"))),
    "sidecar frozen": ("prefill_lost", freeze_p0),
    "evicted": ("prefill_lost", lambda s, leg: s.decide("p0", hold=Hold.EVICT)),
    "stall": ("stalled", lambda s, leg: s.wait(30)),
}
each_fault = pytest.mark.parametrize(("reason", "fault"), FAULTS.values(), ids=FAULTS)


@each_fault
def test_another_prefill_instance_takes_over(reason, fault):
    s = Scenario("g", "p0", "p1", "d0")
    leg = s.pulling()
    assert fault(s, leg) == ["p0: release l1", "g: r1 again, t1 from p1 under l2"]
    assert s.load() == {"p1": 1, "d0": 1}
    second = s.legs["r1"]
    assert second.read_token != leg.read_token
    assert s.say("p1", m.announced(second, 0, 1000)) == ["d0: pull 0-1000 of l2, attempt 2"]
    s.say("d0", m.arrived(leg, 0, 1000, attempt=2), m.loaded(leg))
    assert s.state(leg) == "completed"
    assert s.record(leg).attempts[0].failure.reason == m.failure(reason).reason


@each_fault
def test_with_no_other_the_decode_engine_computes_the_rest(reason, fault):
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    abandon, ended, release = fault(s, leg)
    assert (abandon, release) == ("d0: abandon t1", "p0: release l1")
    assert ended.startswith(f"g: t1 recomputed ({reason})")
    assert s.say("d0", m.loaded(leg, 512, recomputed=488)) == []
    assert s.state(leg) == f"recomputed ({reason})"
    assert (s.record(leg).tokens_pulled, s.record(leg).tokens_recomputed) == (512, 488)


@each_fault
def test_with_no_other_the_request_fails_if_the_policy_says_so(reason, fault):
    s = Scenario("g", "p0", "d0", on_failure=ON_FAILURE_FAIL)
    leg = s.pulling()
    release, ended = fault(s, leg)
    assert release == "p0: release l1"
    assert ended.endswith(", fail")
    assert s.state(leg) == f"failed ({reason})"


def test_an_old_attempts_late_messages_change_nothing():
    s = Scenario("g", "p0", "p1", "p2", "d0")
    leg = s.pulling()
    assert s.leave("p0") == ["g: r1 again, t1 from p1 under l2"]
    before = s.record(leg)
    s.join("p0", sidecar=2, life=2)
    assert s.say("d0", m.pull_failed(leg, attempt=1)) == []
    assert s.say("g", m.leg_ended(leg, 0)) == []
    assert s.say("p0", m.lease_ended(leg, "lease_lapsed")) == []
    assert s.say("p0", m.announced(leg, 512, 1000)) == ["p0: release l1"]
    assert s.record(leg) == before


def test_a_chunk_that_arrived_is_not_waited_for_again():
    s = Scenario("g", "p0", "p1", "d0")
    leg = s.pulling()
    s.leave("p0")
    s.say("d0", m.arrived(leg, 0, 512, attempt=1))
    s.say("p1", m.announced(s.legs["r1"], 0, 512))
    assert s.wait(60) == []
    assert (s.state(leg), s.record(leg).tokens_pulled) == ("paired", 512)


@pytest.mark.parametrize(("max_attempts", "tried"), [(2, ["p0", "p1"]), (9, ["p0", "p1", "p2"])])
def test_attempts_are_bounded_and_no_instance_is_tried_twice(max_attempts, tried):
    s = Scenario("g", "p0", "p1", "p2", "d0", max_attempts=max_attempts)
    leg = s.pulling()
    for attempt, _ in enumerate(tried, 1):
        lines = s.say("d0", m.pull_failed(leg, "prompt_mismatch", attempt))
    assert lines[0] == "d0: abandon t1"
    assert [attempt.prefill for attempt in s.record(leg).attempts] == tried


def test_a_rejected_request_gets_the_decode_engines_own_verdict():
    s = Scenario("g", "p0", "p1", "d0", on_failure=ON_FAILURE_FAIL)
    leg = s.pair()
    assert s.say("g", m.leg_ended(leg, 400)) == [
        "d0: abandon t1",
        "g: t1 recomputed (prefill_failed)",
        "p0: release l1",
    ]
    s.say("g", m.done("r1", answered=False))
    assert (s.state(leg), s.load()) == ("cancelled (request_ended)", {})


def test_no_other_prefill_instance_is_tried_for_the_decode_engines_troubles():
    s = Scenario("g", "p0", "p1", "d0")
    leg = s.pair()
    s.say("p0", m.announced(leg, 0, 512))
    assert "g: t1 recomputed (queue_timeout), stop prefill" in s.wait(120)
    leg = s.pulling("r2")
    assert "d0: abandon t2" in s.say("d0", m.pull_failed(leg, "not_transferable"))


def test_a_load_that_reaches_its_engine_after_the_failure_is_abandoned_then():
    s = Scenario("g", "p0", "d0")
    leg = s.pair()
    s.leave("p0")
    assert s.say("d0", m.waiting(leg)) == ["d0: abandon t1"]
    s.say("d0", m.loaded(leg, 0, cached=256, recomputed=744))
    assert (s.state(leg), s.record(leg).tokens_recomputed) == ("recomputed (prefill_lost)", 744)


def test_a_load_that_never_reports_does_not_keep_its_transfer_live():
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    s.say("d0", m.arrived(leg, 0, 512), m.pull_failed(leg))
    s.wait(30)
    assert (s.state(leg), s.record(leg).tokens_recomputed) == ("recomputed (link_failed)", 488)
    assert s.cluster.view.live_transfers == 0


def test_pins_outlive_the_prefill_leg():
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    s.say("p0", m.announced(leg, 512, 1000))
    assert s.say("g", m.leg_ended(leg, 0)) == []
    s.complete(leg)
    assert s.state(leg) == "completed"


def test_losing_the_prefill_instance_after_the_last_chunk_is_no_failure():
    s = Scenario("g", "p0", "p1", "d0")
    leg = s.pulling()
    s.say("p0", m.announced(leg, 512, 1000))
    s.say("d0", m.arrived(leg, 0, 512), m.arrived(leg, 512, 1000))
    assert s.leave("p0") == []
    assert s.say("d0", m.loaded(leg)) == ["g: t1 completed"]


@pytest.mark.parametrize(("without", "seconds"), [("p0", 4), ("d0", 30)])
def test_a_missing_connector_is_named(without, seconds):
    s = Scenario("g", "p0", "d0")
    leg = s.pair()
    s.say("g", m.leg_ended(leg, 200) if without == "p0" else m.done("r1"))
    s.wait(seconds)
    assert s.record(leg).failure.detail.startswith(f"{without} answered")
    assert "kvrelay connector" in s.record(leg).failure.detail


def test_a_connector_that_gives_up_by_itself_says_why():
    s = Scenario("g", "p0", "d0")
    leg = s.pair()
    assert s.say("d0", m.loaded(leg, 0, recomputed=1000, because="not_transferable")) == [
        "p0: release l1",
        "g: t1 recomputed (not_transferable), stop prefill",
    ]


@pytest.mark.parametrize("noticed_first", [True, False])
def test_a_lost_decode_instance_is_replaced_on_the_same_lease(noticed_first):
    s = Scenario("g", "p0", "d0", "d1")
    leg = s.pulling()
    s.say("d0", m.arrived(leg, 0, 512))
    if noticed_first:
        assert s.leave("d0") == []
        assert s.state(leg) == "orphaned (decode_lost)"
        assert s.say("p0", Holdings(lease_ids=[leg.lease_id])) == ["p0: renew l1"]
    s.say("p0", m.announced(leg, 512, 1000))
    assert s.say("g", m.ask("r1", avoid=["d0"])) == [
        *["d0: abandon t1"] * (not noticed_first),
        "g: r1 on d1, t1 from p0 under l1",
    ]
    assert s.say("d0", m.loaded(leg, 512, because="request_ended")) == []
    assert s.say("d1", m.waiting(leg)) == ["d1: pull 0-512 512-1000 of l1, attempt 2"]
    assert (s.load(), s.record(leg).tokens_pulled) == ({"p0": 1, "d1": 1}, 0)
    assert s.wait(5) == []


def test_an_orphan_keeps_its_pins_for_half_a_second():
    s = Scenario("g", "p0", "d0", "d1")
    s.pulling()
    s.leave("d0")
    assert s.wait(0.5) == ["p0: release l1", "g: t1 failed (decode_lost), stop prefill"]
    assert s.say("g", m.ask("r1", avoid=["d0"])) == ["g: r1 on d1, t2 from p0 under l2"]


def test_pins_are_freed_at_once_if_no_other_sink_could_use_them():
    s = Scenario("g", "p0", "d0")
    s.pulling()
    assert s.leave("d0") == ["p0: release l1", "g: t1 failed (decode_lost), stop prefill"]
    assert s.say("g", m.ask("r1", avoid=["d0"])) == ["g: r1 on p0 alone (no_decode)"]


def test_a_longer_prompt_does_not_inherit_the_lease():
    s = Scenario("g", "p0", "d0", "d1")
    s.pulling()
    lines = s.say("g", m.ask("r1", 1020, avoid=["d0"]))
    assert lines[-1] == "g: r1 on d1, t2 from p0 under l2"
    assert "p0: release l1" in lines
    assert s.load() == {"p0": 1, "d1": 1}


def test_a_client_that_leaves_frees_the_pins_at_once():
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    assert s.say("g", m.done("r1", answered=False))[0] == "p0: release l1"
    assert (s.state(leg), s.load()) == ("cancelled (request_ended)", {})


@pytest.mark.parametrize("how", ["leaves", "freezes"])
def test_a_lost_gateway_frees_both_sides(how):
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    s.say("g", m.ask("short", 10))
    if how == "freezes":
        s.freeze("g")
    lines = s.wait(4) if how == "freezes" else s.leave("g")
    assert lines[:2] == ["d0: abandon t1", "p0: release l1"]
    assert (s.state(leg), s.load()) == ("cancelled (gateway_lost)", {})


def test_an_operator_cancels_a_transfer_and_its_request():
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    assert s.hear(s.cluster.cancel(s.now, leg.transfer_id)) == [
        "p0: release l1",
        "g: t1 cancelled (operator), stop prefill, fail",
    ]
    assert s.say("d0", Holdings(load_progress={leg.transfer_id: 1})) == ["d0: abandon t1"]
