"""Unlike engines, warm connections, data-parallel ranks and FFN workers."""

from collections import Counter

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Heartbeat, InstanceStatus
from kvrelay_controlplane.controllers.warming import MAX_WARMED
from kvrelay_controlplane.fleet.instance import Hold
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


def topology(tp_size, heads=2):
    page = types.PageFormat(retention="RETENTION_FULL", packing="PACKING_TOKEN", heads=heads)
    return types.Topology(tp_size=tp_size, stage_layers=[1], formats=[page], layers=[0])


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
    s.join("p0", over=ours, topology=topology(2))
    s.join("d0", over=theirs, topology=topology(1))
    s.pulling()
    (warm,), (order,) = s.commands("warm", "d0"), s.commands("pull_order", "d0")
    for command in (warm, order):
        assert (command.transport, command.topology) == (transport, topology(2))
        assert (command.incarnation, command.ranks[0].address) == ("p0-engine-1", "p0:9000")


def test_topologies_that_do_not_fit_are_named_and_not_warmed():
    s = Scenario("g")
    s.join("d0", topology=topology(1))
    s.join("p0", topology=topology(1, heads=4))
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


@pytest.mark.parametrize(
    ("groups", "admitted"),
    [
        ([], 5),
        ([{"block_size": 64}], 2),
        ([{"block_size": 128}, {"block_size": 128}], 2),
        ([{"block_size": 128}, {"block_size": 128, "max_blocks": 2}], 4),
    ],
)
def test_every_cache_group_counts_against_the_pool(groups, admitted):
    s = Scenario("g", "p0")
    s.join("d0", blocks=40, groups=groups)
    s.say("g", *(m.ask(f"r{n}") for n in range(6)))
    assert s.load() == {"p0": admitted, "d0": admitted}


def two_ranks(**options):
    s = Scenario("g", **options)
    for dp, name in enumerate(("d0", "d0/dp1")):
        register = m.register(name, dp_size=2)
        register.status.engine.ranks[0].dp = dp
        s.hear(s.cluster.join(s.now, register))
        s.say(name, Heartbeat())
    return s


def test_ranks_are_paired_apart_and_gateways_know_which_is_which():
    s = two_ranks()
    s.say("g", m.ask("r1"), m.ask("r2"))
    assert s.load() == {"d0": 1, "d0/dp1": 1}
    s.say("d0/dp1", m.status("d0/dp1", "starting"))
    s.join("p0")
    (directory,) = s.sent("directory", "p0")
    ranks = {peer.id: peer.dp_rank for peer in directory.peers if peer.HasField("dp_rank")}
    assert ranks == {"d0": 0, "d0/dp1": 1}


@pytest.mark.parametrize("end", ["finishes", "leaves"])
def test_a_sidecar_is_drained_only_once_all_of_its_ranks_are(end):
    s = two_ranks()
    s.say("g", m.ask("r1", avoid=["d0"]))
    s.decide("d0", hold=Hold.DRAIN)
    assert (s.instance_state("d0"), s.instance_state("d0/dp1")) == ("draining", "draining")
    s.say("g", m.done("r1")) if end == "finishes" else s.cluster.leave(s.now, "d0/dp1")
    assert s.instance_state("d0") == "drained"


def test_a_decision_covers_ranks_that_join_later_unless_theirs_is_stricter():
    s = Scenario("d0")
    s.decide("d0", hold=Hold.DRAIN, role=types.ROLE_BOTH)
    s.decide("d0/dp2", hold=Hold.EVICT)
    for name in ("d0/dp1", "d0/dp2", "d0/spare"):
        s.join(name)
    states = [s.instance_state(name) for name in ("d0/dp1", "d0/dp2", "d0/spare")]
    assert states == ["draining", "evicted", "ready"]
    assert s.cluster.view.instance("d0/dp2").role == types.ROLE_BOTH


def test_an_ffn_worker_is_a_member_that_no_gateway_hears_of():
    s = Scenario("g")
    register = m.register("f0")
    register.role = types.ROLE_FFN
    register.status.CopyFrom(InstanceStatus(state="INSTANCE_STATE_READY", ffn={"model": "m"}))
    s.hear(s.cluster.join(s.now, register))
    s.decide("f0", role=types.ROLE_DECODE)
    worker = s.cluster.view.instance("f0")
    assert (worker.role, worker.model, s.instance_state("f0")) == (types.ROLE_FFN, "m", "ready")
    assert s.say("g", m.ask("r")) == ["g: r refused (unavailable)"]
    assert len(s.sent("directory", "g")) == 1
