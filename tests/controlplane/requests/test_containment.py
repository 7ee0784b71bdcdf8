"""What the control plane does about requests that stop engines, and engines that fail requests."""

import pytest

from kvrelay.v1 import cluster_pb2 as cluster
from kvrelay_core.timing import duration, seconds
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


def answerer(s, name, **fields):
    s.say("g", m.ask(name, tokens=10, **fields))
    return s.sent("pairing", "g")[-1].decode


def fail_over_from_d1(s, name, answered=True):
    answerer(s, name, avoid=["d1"])
    s.say("g", cluster.RequestFinished(request_id=name, answered=answered, failed=["d1"]))


def rested():
    s = Scenario("g", "d1", "d2")
    for n in range(3):
        assert not s.cluster.view.instance("d1").resting
        fail_over_from_d1(s, f"failed {n}")
    return s


def test_an_instance_that_keeps_failing_rests_and_shows_why():
    s = rested()
    d1 = s.cluster.view.instance("d1")
    assert d1.resting and "server errors" in d1.detail
    assert s.cluster.view.resting_instances == 1
    assert {answerer(s, f"r{n}") for n in range(5)} == {"d2"}


def test_one_request_at_a_time_probes_it_and_a_success_brings_it_back():
    s = rested()
    for probe in ("lost", "answered"):
        s.wait(10.1)
        assert [answerer(s, probe), answerer(s, f"after {probe}")] == ["d1", "d2"]
        s.say("g", m.done(probe, answered=probe == "answered"))
        assert s.cluster.view.instance("d1").resting == (probe == "lost")
    assert answerer(s, "next") == "d1"


def test_a_new_engine_starts_afresh():
    s = rested()
    s.say("d1", m.status("d1", life=2))
    assert not s.cluster.view.instance("d1").resting


def test_a_resting_instance_is_better_than_none():
    s = rested()
    s.leave("d2")
    assert [answerer(s, "r1"), answerer(s, "r2")] == ["d1", "d1"]


def test_only_failures_in_a_row_of_requests_that_were_answered_count():
    s = Scenario("g", "d1", "d2")
    for n in range(5):
        fail_over_from_d1(s, f"nowhere {n}", answered=False)
    for n in range(5):
        fail_over_from_d1(s, f"a {n}")
        fail_over_from_d1(s, f"b {n}")
        assert answerer(s, f"good {n}", avoid=["d2"]) == "d1"
        assert not s.cluster.view.instance("d1").resting
        s.say("g", m.done(f"good {n}"))


def test_a_source_that_keeps_failing_rests_too():
    s = Scenario("g", "p1", "p2", "d", instance_failure_threshold=1)
    first = s.pair()
    s.say("g", m.leg_ended(first, 500))
    second = s.legs["r1"]
    s.say(second.prefill, m.announced(second, 0, 1000))
    s.say("d", m.waiting(second), m.arrived(second, 0, 1000, attempt=2), m.loaded(second))
    assert [i.id for i in s.cluster.view.instances() if i.resting] == [first.prefill]


def test_requests_that_shared_a_crash_are_retried_apart():
    s = Scenario("g", "d1", "d2", "d3")
    for n in range(6):
        answerer(s, f"busy {n}", avoid=["d1"])
    assert sorted(answerer(s, f"r{n}", lost_engines=1) for n in range(3)) == ["d1", "d2", "d3"]
    assert answerer(s, "one too many", lost_engines=1) == "d1"


def test_so_are_the_prompts_of_a_source_that_crashed():
    s = Scenario("g", "p1", "d")
    legs = [s.pair(f"r{n}", lost_engines=0) for n in range(2)]
    s.join("p2")
    s.pair("busy", tokens=5000)
    s.join("p3")
    s.leave("p1")
    assert sorted(s.legs[leg.request_id].prefill for leg in legs) == ["p2", "p3"]


@pytest.mark.parametrize("then", ["the gateway ends it", "the leg ends", "nothing"])
def test_a_prompt_on_its_last_engine_is_not_handed_on_at_a_broken_link(then):
    s = Scenario("g", "p", "d")
    leg = s.pulling(lost_engines=1)
    assert s.say("d", m.pull_failed(leg)) == []
    if then == "the gateway ends it":
        assert "d: abandon t1" not in s.say("g", m.done("r1", answered=False))
        assert s.state(leg) == "cancelled (request_ended)"
    elif then == "the leg ends":
        assert "d: abandon t1" in s.say("g", m.leg_ended(leg, 200))
    else:
        assert "d: abandon t1" not in s.wait(63)
        assert "d: abandon t1" in s.wait(2)


@pytest.mark.parametrize("reason", ["link_failed", "prompt_mismatch"])
def test_the_first_failure_is_recovered_from_at_once_and_the_second_waits(reason):
    s = Scenario("g", "p1", "p2", "p3", "d")
    first = s.pulling(lost_engines=0)
    s.say("d", m.pull_failed(first, reason))
    second = s.legs["r1"]
    assert second.prefill != first.prefill
    s.leave(second.prefill)
    assert s.legs["r1"] == second


def test_a_quarantine_reaches_every_gateway_and_those_that_join_in_time():
    s = Scenario("g", "d1")
    s.say("g", cluster.Quarantine(digest=b"body", remaining=duration(30), cause="why"))
    s.wait(20)
    s.join("d2")
    s.wait(20)
    s.join("d3")
    told = {name: s.sent("quarantine", name) for name in ("d1", "d2", "d3")}
    left = {name: [seconds(q.remaining) for q in entries] for name, entries in told.items()}
    assert left == {"d1": [30], "d2": [10], "d3": []}
