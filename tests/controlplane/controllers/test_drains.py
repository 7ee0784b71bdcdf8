"""A drain waits for its handover, and the moves that take work off a draining instance."""

import pytest

from kvrelay.v1.cluster_pb2 import HandedOver, Heartbeat, Move
from kvrelay_controlplane.base.effects import RequestAnswered
from kvrelay_controlplane.fleet.instance import Hold
from tests.controlplane import messages as m
from tests.controlplane.lending import ENGINE, HISTORY, Lending


def drain(s, name="d0"):
    s.wait(1)  # Until its first heartbeat, an instance counts as busy.
    return s.decide(name, hold=Hold.DRAIN)


@pytest.mark.parametrize("by", ["operator", "signal"])
def test_an_instance_is_not_drained_until_it_has_handed_over(by):
    s = Lending("d0", "d1", handover_age=77)
    s.wait(1)
    said = drain(s) if by == "operator" else s.say("d0", m.status("d0", "draining", **ENGINE))
    assert said + s.wait(5) + drain(s) == ["d0: hand over"]
    assert s.sent("hand_over", "d0")[0].max_age.seconds == 77
    assert s.instance_state("d0") == "draining"
    assert s.say("d0", HandedOver()) + s.wait(5) == []
    assert s.instance_state("d0") == "drained"


def test_a_sidecar_that_never_answers_holds_its_drain_for_the_queue_timeout():
    s = Lending("d0", "d1", queue_timeout=10)
    drain(s)
    s.wait(9)
    assert s.instance_state("d0") == "draining"
    s.wait(2)
    assert s.instance_state("d0") == "drained"


def test_a_drain_that_follows_a_resumption_has_a_handover_and_a_deadline_of_its_own():
    s = Lending("d0", "d1", queue_timeout=10)
    drain(s)
    s.wait(6)
    s.decide("d0", hold=Hold.NONE)
    assert s.instance_state("d0") == "ready"
    assert drain(s) == ["d0: hand over"]
    s.wait(6)
    assert s.instance_state("d0") == "draining"


def test_a_handover_ends_with_its_engine_and_the_next_engine_has_its_own():
    s = Lending("d0", "d1")
    drain(s)
    s.say("d0", m.status("d0", "starting"))
    assert s.instance_state("d0") == "drained"
    assert s.say("d0", m.status("d0", life=2, **ENGINE)) == ["d0: hand over"]


def test_a_handover_is_ordered_again_after_its_sidecar_has_rejoined():
    s = Lending("d0", "d1")
    drain(s)
    # A sidecar's first heartbeat comes before its engine has reported its cache again.
    said = s.hear(s.cluster.join(s.now, m.register("d0", **ENGINE))) + s.say("d0", Heartbeat())
    assert said == ["d0: hand over"]
    assert s.instance_state("d0") == "draining"


@pytest.mark.parametrize(
    "policy, own, other",
    [
        ({"share_caches": False}, {}, {}),
        ({"handover_age": 0}, {}, {}),
        ({}, {"features": []}, {}),
        ({}, {}, {"features": []}),
        ({}, {}, {"models": ["another"]}),
        ({}, {}, None),
    ],
    ids=str,
)
def test_a_drain_without_a_possible_loan_waits_for_nothing(policy, own, other):
    s = Lending(**policy)
    s.join("d0", **own)
    if other is not None:
        s.join("d1", **other)
    assert (drain(s), s.instance_state("d0")) == ([], "drained")


def test_a_released_sidecar_is_not_told_to_hand_over():
    s = Lending("d1")
    register = m.register("d0", **ENGINE)
    register.protocol_version = 1
    s.hear(s.cluster.join(s.now, register))
    s.say("d0", m.cache(1, complete=True), Heartbeat())
    assert (drain(s), s.instance_state("d0")) == ([], "drained")


def test_each_data_parallel_rank_hands_over_and_the_first_waits_for_all():
    s = Lending("d0", "d0/dp1", "d1")
    assert sorted(drain(s)) == ["d0/dp1: hand over", "d0: hand over"]
    s.say("d0", HandedOver())
    assert s.instance_state("d0") == "draining"
    s.say("d0/dp1", HandedOver())
    assert s.instance_state("d0") == s.instance_state("d0/dp1") == "drained"


def test_the_ranks_of_one_sidecar_do_not_hand_over_to_each_other():
    s = Lending("d0", "d0/dp1")
    assert (drain(s), s.instance_state("d0")) == ([], "drained")


def move(s, request_id="r1", *, has_client=True, **fields):
    return s.ask(request_id, HISTORY, move=Move(holder="d0", has_client=has_client), **fields)


def test_a_handover_may_outlast_the_queue_timeout_while_it_moves_conversations():
    s = Lending("d0", "d1", queue_timeout=10)
    drain(s)
    for number in range(3):
        s.wait(8)
        move(s, f"r{number}", has_client=False)
        s.say("g", m.done(f"r{number}", answered=False))
        assert s.instance_state("d0") == "draining"
    s.wait(11)
    assert s.instance_state("d0") == "drained"


def test_a_move_borrows_from_its_holder_whatever_the_index_says():
    s = Lending("p0", "d0", "d1")
    s.holds("p0")
    drain(s)
    s.say("d0", HandedOver())
    assert move(s) == ["g: r1 on d1, t1 lent by d0 under l1"]
    s.wait(1)
    assert s.instance_state("d0") == "draining"
    s.say("g", m.done("r1", answered=False))
    assert s.instance_state("d0") == "drained"


@pytest.mark.parametrize("obstacle", ["released", "no room", "holder lost", "policy", "alone"])
def test_a_move_that_cannot_borrow_now_is_declined_and_not_counted(obstacle):
    s = Lending("d0", share_caches=obstacle != "policy")
    if obstacle != "alone":
        s.join("d1", blocks=200, **{"features": []} if obstacle == "released" else {})
    drain(s)
    if obstacle == "no room":
        s.say("g", m.ask("large", HISTORY))
    if obstacle == "holder lost":
        s.leave("d0")
    load, s.effects = s.load(), []
    assert move(s) == ["g: r1 refused (overloaded)"]
    assert s.load() == load and not any(isinstance(e, RequestAnswered) for e in s.effects)


def test_a_move_does_not_overtake_a_request_that_waits():
    s = Lending("d0")
    s.join("d1", blocks=400)
    drain(s)
    s.say("g", m.ask("running", HISTORY))
    assert s.say("g", m.ask("waiting", 2 * HISTORY)) == []
    assert move(s) == ["g: r1 refused (overloaded)"]


@pytest.mark.parametrize(
    "has_client, said",
    [
        (True, ["d1: abandon t1", "g: t1 recomputed (not_cached), stop prefill", "d0: release l1"]),
        (False, ["d0: release l1", "g: t1 failed (not_cached), stop prefill, fail"]),
    ],
)
def test_a_move_whose_loan_fails_is_computed_only_for_a_client(has_client, said):
    s = Lending("d0", "d1")
    drain(s)
    move(s, has_client=has_client)
    assert s.say("d0", m.lease_ended(s.sources()[0], "not_cached")) == said
