"""Recommended counts, and instances that change role."""

from dataclasses import replace

import pytest

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1.connector_pb2 import PoolUsage
from kvrelay.v1.types_pb2 import ROLE_DECODE, ROLE_PREFILL
from kvrelay_controlplane.controllers.rebalancing import RoleLoad, instances_to_move
from tests.controlplane import messages as m
from tests.controlplane.objectives import LOOSE, TIGHT, Paced
from tests.controlplane.scenario import Scenario


@pytest.mark.parametrize(
    ("donor", "recipient", "count"),
    [
        (RoleLoad(0.2, 3, 1), RoleLoad(1.0, 1, 1), 1),
        (RoleLoad(0.2, 3, 1), RoleLoad(0.6, 1, 1), 0),
        (RoleLoad(1.6, 3, 1), RoleLoad(1.0, 1, 1), 0),
        (RoleLoad(0.0, 3, 3), RoleLoad(1.0, 1, 1), 0),
        (RoleLoad(2.9, 3, 1), RoleLoad(0.0, 0, 1), 1),
        (RoleLoad(0.0, 1, 1, shared=1), RoleLoad(2.0, 1, 1, shared=1), 1),
        (RoleLoad(5.0, 50, 1), RoleLoad(50, 50, 1), 10),
    ],
    ids=["idle", "coping", "no better", "minimum", "none left", "both counts", "large fleet"],
)
def test_how_many_instances_move(donor, recipient, count):
    assert instances_to_move(donor, recipient) == count


def test_no_move_calls_for_its_own_undoing():
    loads = [RoleLoad(tenths / 10, own, 1) for own in (1, 2, 3, 30) for tenths in range(0, 300, 7)]
    moved = [(g, t, count) for g in loads for t in loads if (count := instances_to_move(g, t))]
    assert moved
    for donor, recipient, count in moved:
        assert not instances_to_move(
            replace(recipient, own=recipient.own + count), replace(donor, own=donor.own - count)
        )


def busy_prefill(**policy):
    s = Scenario("g", "p0", "d0", "d1", "d2", rebalance_interval=10, queue_timeout=999, **policy)
    s.pair()
    return s


def with_role(s, role):
    return [instance.id for instance in s.cluster.view.instances() if instance.role == role]


def recommended(s):
    (counts,) = s.cluster.view.recommendations()
    return counts.prefill, counts.decode


def test_counts_are_recommended_without_rebalancing_but_no_fewer_at_first():
    s = busy_prefill()
    s.wait(5)
    assert recommended(s) == (2, 3)
    s.wait(30)
    assert recommended(s) == (2, 1)
    assert with_role(s, ROLE_PREFILL) == ["p0"]


def test_an_idle_decode_instance_moves_once_the_strain_has_lasted_and_later_returns():
    s = busy_prefill(rebalance=True)
    s.wait(10)
    assert with_role(s, ROLE_PREFILL) == ["p0"]
    s.wait(60)
    assert with_role(s, ROLE_PREFILL) == ["d1", "p0"]
    assert s.cluster.view.instance("d1").role_source == admin.ROLE_SOURCE_REBALANCING
    assert s.sent("directory", "g")[-1].peers[0].role == ROLE_PREFILL
    assert s.pair("r2").prefill == "d1"

    s.say("g", m.done("r1", answered=False), m.done("r2", answered=False))
    for name in ("d0", "d2"):
        s.say(name, PoolUsage(free_blocks=5))
    s.wait(60)
    assert with_role(s, ROLE_PREFILL) == ["p0"]
    assert s.cluster.view.role_changes == 2


def test_a_spike_moves_nobody():
    s = busy_prefill(rebalance=True)
    s.wait(5)
    s.say("g", m.done("r1", answered=False))
    s.wait(60)
    assert s.cluster.view.role_changes == 0


def test_an_operators_role_stands_until_it_is_cleared():
    s = busy_prefill(rebalance=True)
    for name in ("d0", "d1", "d2"):
        s.decide(name, role=ROLE_DECODE)
    s.wait(30)
    assert with_role(s, ROLE_PREFILL) == ["p0"]
    s.decide("d2")
    s.wait(11)
    assert with_role(s, ROLE_PREFILL) == ["d2", "p0"]


def test_an_instance_that_could_not_be_paired_is_not_moved():
    s = Scenario("g", "d0", "d1", rebalance=True, rebalance_interval=1)
    s.join("d0", dtype="bf16")
    s.wait(5)
    assert with_role(s, ROLE_PREFILL) == []
    s.join("d2")
    s.wait(5)
    assert with_role(s, ROLE_PREFILL) == ["d1"]


def test_turning_it_off_restores_the_roles():
    s = busy_prefill(rebalance=True)
    s.wait(12)
    assert len(with_role(s, ROLE_PREFILL)) == 2
    s.cluster.set_policy(s.now, replace(s.cluster.policy, rebalance=False))
    assert with_role(s, ROLE_PREFILL) == ["p0"]


def offered(s, seconds, tokens):
    """One prompt a second, each of which ends at once."""
    for _ in range(seconds):
        s.ask(tokens)
        s.finish()
        s.wait(1)


@pytest.mark.parametrize(("first_token", "count"), [(60, 3), (5, 5)])
def test_a_tighter_first_token_objective_calls_for_more_prefill(first_token, count):
    s = Paced("p0", "d0", first_token=first_token, rebalance_interval=10)
    offered(s, 40, 2300)
    assert recommended(s) == (count, 1)


@pytest.mark.parametrize(("gap", "count", "moved"), [(LOOSE, 1, []), (TIGHT, 2, ["p1"])])
def test_a_tighter_gap_calls_for_more_decode_and_rebalancing_follows(gap, count, moved):
    s = Paced("p1", "p0", "d0", gap=gap, rebalance=True, rebalance_interval=10)
    s.stream("d0", 5)
    s.wait(60)
    assert recommended(s) == (1, count)
    assert with_role(s, ROLE_DECODE) == ["d0", "g", *moved]
