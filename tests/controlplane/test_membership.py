"""Joining, falling silent, draining, and a control plane that restarts or is paused."""

import pytest

from kvrelay.v1.cluster_pb2 import Heartbeat, RunningRequest
from kvrelay.v1.connector_pb2 import PoolUsage
from kvrelay.v1.types_pb2 import INSTANCE_STATE_STARTING, ROLE_BOTH
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.fleet.instance import Decision, Hold
from kvrelay_controlplane.membership import IdTaken, JoinRefused, WrongProtocol
from kvrelay_core.timing import Timings
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


def test_a_newcomer_gets_the_whole_directory_and_the_others_each_change():
    s = Scenario("p0")
    s.join("d0", "starting")
    (settings,), (directory,) = s.sent("settings", "d0"), s.sent("directory", "d0")
    assert Timings.from_proto(settings.timing) == Timings(1, 4, 5)
    assert directory.complete
    assert [peer.id for peer in directory.peers] == ["p0", "d0"]

    s.say("d0", m.status("d0"), m.status("d0"), Heartbeat(), PoolUsage(pinned_blocks=3))
    s.leave("d0")
    _, joined, ready, left = s.sent("directory", "p0")
    assert joined.peers[0].state == INSTANCE_STATE_STARTING
    assert ready.peers[0].incarnation == "d0-engine-1"
    assert left.removed == ["d0"]


@pytest.mark.parametrize(
    ("oldest", "newest", "outcome"),
    [
        (2, 0, 2),
        (1, 2, 2),
        (2, 9, 3),
        (1, 0, "speaks protocol 1 and the control plane 2 to 3: upgrade the sidecar"),
        (4, 5, "speaks protocol 4 to 5 and the control plane 2 to 3: upgrade the control plane"),
    ],
)
def test_the_newest_protocol_that_both_speak_is_agreed_on(monkeypatch, oldest, newest, outcome):
    monkeypatch.setattr("kvrelay_controlplane.membership.OLDEST_PROTOCOL_VERSION", 2)
    monkeypatch.setattr("kvrelay_controlplane.membership.PROTOCOL_VERSION", 3)
    s, register = Scenario(), m.register("d0")
    register.protocol_version, register.newest_protocol_version = oldest, newest
    if isinstance(outcome, str):
        with pytest.raises(WrongProtocol, match=outcome):
            s.cluster.join(s.now, register)
    else:
        s.hear(s.cluster.join(s.now, register) + s.cluster.set_policy(s.now, Policy()))
        assert [each.protocol_version for each in s.sent("settings", "d0")] == [outcome] * 2


@pytest.mark.parametrize(
    ("field", "value", "error", "says"),
    [
        ("protocol_version", 99, WrongProtocol, "protocol 99"),
        ("instance_id", "", JoinRefused, "instance id"),
        ("instance_id", "a\nb", JoinRefused, "printable"),
        ("instance_id", "x" * 257, JoinRefused, "1 to 256"),
        ("role", 0, JoinRefused, "role"),
        ("sidecar_incarnation", "", JoinRefused, "sidecar_incarnation"),
        ("instance_id", "p0", IdTaken, "http://p0:8000 has the id 'p0'"),
    ],
)
def test_a_bad_registration_is_refused_by_name(field, value, error, says):
    s = Scenario("p0")
    register = m.register("d0")
    setattr(register, field, value)
    with pytest.raises(error, match=says):
        s.cluster.join(s.now, register)
    assert [instance.url for instance in s.cluster.view.instances()] == ["http://p0:8000"]


def test_a_silent_sidecar_gets_no_work_and_is_dropped_in_the_end():
    s = Scenario("g", "d0")
    s.freeze("d0")
    s.wait(3.9)
    assert s.instance_state("d0") == "ready"
    s.wait(0.2)
    assert s.instance_state("d0") == "silent"
    assert s.say("g", m.ask("r1")) == ["g: r1 refused (unavailable)"]
    s.say("d0", Heartbeat())
    assert s.instance_state("d0") == "ready"
    assert s.wait(16.1) == ["d0: disconnect"]
    assert s.cluster.view.instance("d0") is None


def test_a_sidecar_with_the_same_id_replaces_a_silent_one():
    s = Scenario("g", "d0")
    s.freeze("d0")
    s.wait(4)
    s.join("d0", sidecar=2, life=2, blocks=7)
    assert s.wait(30) == []
    assert (s.instance_state("d0"), s.cluster.view.instance("d0").free_blocks) == ("ready", 7)


@pytest.mark.parametrize("name", ["g", "p0", "d0"])
def test_a_reconnection_ends_the_transfers_whose_messages_it_may_have_lost(name):
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    running = RunningRequest(request_id="r1", decode="d0", transfer_id=leg.transfer_id)
    assert s.join(name, requests=[running] * (name == "g")) == [
        "d0: abandon t1",
        "g: t1 recomputed (control_plane_lost), stop prefill",
        "p0: release l1",
    ]
    assert s.load() == {"d0": 1}
    assert not any(change.removed for change in s.sent("directory", "d0"))


def test_a_restarted_control_plane_learns_the_load_from_the_gateways():
    s = Scenario()
    fields = {"model": "m", "decode": "d0", "prompt_tokens": 1000}
    lost = RunningRequest(request_id="r1", transfer_id="old", prefill="p0", **fields)
    s.join("g", requests=[lost, lost, RunningRequest(request_id="r2", **fields)])
    s.join("d0", blocks=16)
    assert s.load() == {"d0": 2}
    assert s.state(lost) == "recomputed (control_plane_lost)"
    assert s.say("g", m.ask("r3")) == []
    assert s.say("g", m.done("r1")) == ["g: r3 on d0 alone (no_prefill)"]
    s.join("d1")
    assert s.say("g", m.ask("r2", avoid=["d0"])) == ["g: r2 on d1 alone (no_prefill)"]
    assert s.load() == {"d0": 1, "d1": 1}


@pytest.mark.parametrize("pause", [2.5, 4.05, 600])
def test_a_paused_control_plane_blames_nobody(pause):
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    s.now += pause
    assert s.hear(s.cluster.tick(s.now)) == []
    s.now += 0.9
    assert s.hear(s.cluster.tick(s.now)) == []
    assert (s.state(leg), s.instance_state("p0")) == ("pulling", "ready")
    s.freeze("p0")
    assert "p0: release l1" in s.wait(4)


def test_an_empty_cluster_has_nothing_to_wake_for():
    s = Scenario("g", "p0", "d0")
    s.pulling()
    for name in ("p0", "d0", "g"):
        s.leave(name)
    s.wait(1)
    assert s.cluster.next_deadline() is None


def test_a_shorter_silence_timeout_gives_sidecars_time_to_hear_of_it():
    s = Scenario("d0")
    s.hear(s.cluster.set_policy(s.now, Policy(silence_timeout=0.4)))
    assert Timings.from_proto(s.sent("settings", "d0")[-1].timing).heartbeat_interval == 0.1
    s.say("d0", Heartbeat())
    s.freeze("d0")
    s.wait(3.9)
    assert s.instance_state("d0") == "ready"
    s.wait(0.2)
    assert s.instance_state("d0") == "silent"


@pytest.mark.parametrize("by", ["operator", "sidecar"])
def test_drained_means_that_nothing_runs_or_is_pinned(by):
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    s.say("p0", PoolUsage(pinned_blocks=4), Heartbeat(active_legs=1))
    if by == "operator":
        s.decide("p0", hold=Hold.DRAIN)
    else:
        s.say("p0", m.status("p0", "draining"))
    assert s.say("g", m.ask("r2")) == ["g: r2 on d0 alone (no_prefill)"]
    s.complete(leg)
    assert (s.state(leg), s.instance_state("p0")) == ("completed", "draining")
    s.say("p0", Heartbeat(active_legs=0))
    assert s.instance_state("p0") == "draining"
    s.say("p0", PoolUsage(pinned_blocks=0))
    assert s.instance_state("p0") == "drained"


def test_a_decode_instance_is_drained_as_its_last_request_finishes():
    s = Scenario("g", "d0")
    s.say("g", m.ask("r1"))
    s.decide("d0", hold=Hold.DRAIN)
    s.wait(5)
    assert s.instance_state("d0") == "draining"
    s.say("g", m.done("r1"))
    assert s.instance_state("d0") == "drained"
    s.decide("d0", hold=Hold.NONE)
    assert s.instance_state("d0") == "ready"


def test_decisions_hold_for_whoever_joins_under_the_id():
    decisions = {"p0": Decision(Hold.EVICT), "d0": Decision(Hold.DRAIN, ROLE_BOTH)}
    s = Scenario("p0", "d0", decisions=decisions)
    assert (s.instance_state("p0"), s.instance_state("d0")) == ("evicted", "draining")
    assert s.cluster.view.instance("d0").role == ROLE_BOTH
