"""Engines that fit are connected ahead of need, with a transport that both have."""

from collections import Counter

import pytest

from kvrelay_controlplane.controllers.warming import MAX_WARMED
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


@pytest.mark.parametrize(
    ("ours", "theirs", "transport"),
    [
        (["nixl", "tcp"], ["nixl", "tcp"], "nixl"),
        (["tcp"], ["nixl", "tcp"], "tcp"),
        (["nixl", "tcp"], ["tcp"], "tcp"),
    ],
)
def test_orders_carry_the_topology_and_a_transport_that_both_have(ours, theirs, transport):
    s = Scenario("g")
    s.join("p0", over=ours, topology=m.topology(2))
    s.join("d0", over=theirs, topology=m.topology(1))
    s.pulling()
    (warm,), (order,) = s.commands("warm", "d0"), s.commands("pull_order", "d0")
    for command in (warm, order):
        assert (command.transport, command.topology) == (transport, m.topology(2))
        assert (command.incarnation, command.ranks[0].address) == ("p0-engine-1", "p0:9000")


def test_topologies_that_do_not_fit_are_named_and_not_warmed():
    s = Scenario("g")
    s.join("d0", topology=m.topology(1))
    s.join("p0", topology=m.topology(1, heads=4))
    (blocked,) = s.cluster.view.blocked_pairs()
    assert blocked.detail == "kv_heads differs: 4 for prefill, 2 for decode"
    assert s.say("g", m.ask("r")) == ["g: r on d0 alone (incompatible)"]
    assert s.commands("warm", "d0") == []


def test_connections_last_as_long_as_an_incarnation():
    def lives(kind):
        return [command.incarnation for command in s.commands(kind, "d0")]

    s = Scenario("d0", "p0")
    s.say("p0", m.status("p0", "silent"), m.status("p0"))
    assert (lives("warm"), lives("disconnect")) == (["p0-engine-1"], [])
    s.say("p0", m.status("p0", life=2))
    s.leave("p0")
    assert lives("warm") == lives("disconnect") == ["p0-engine-1", "p0-engine-2"]


def test_a_large_fleet_is_warmed_in_part_and_evenly():
    decodes = [f"d{n}" for n in range(2 * MAX_WARMED)]
    s = Scenario(*decodes, "p0", "p1")
    warms = [s.commands("warm", name) for name in decodes]
    assert {len(commands) for commands in warms} == {1}
    assert set(Counter(warm.incarnation for (warm,) in warms).values()) == {MAX_WARMED}
