"""Data-parallel ranks and FFN workers as instances."""

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.cluster_pb2 import Heartbeat, InstanceStatus
from kvrelay_controlplane.fleet.instance import Hold
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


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
