"""A new leader rebuilds the transfers of the last one from the sidecars."""

import itertools

import pytest

from kvrelay.v1.admin_pb2 import ROLE_SOURCE_REBALANCING, ROLE_SOURCE_SIDECAR
from kvrelay.v1.cluster_pb2 import OpenTransfer, PrefillLeg, RunningRequest
from kvrelay.v1.connector_pb2 import Holdings
from kvrelay.v1.types_pb2 import ROLE_DECODE, ROLE_PREFILL
from kvrelay_core.timing import duration
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario

LEG = PrefillLeg(request_id="r1", transfer_id="T", prefill="p0", lease_id="L", read_token="secret")


def running(**fields):
    kept = OpenTransfer(lease_id="L", read_token="secret", age=duration(2), **fields)
    ends = {"model": "m", "prefill": "p0", "decode": "d0", "prompt_tokens": 1000}
    return [RunningRequest(request_id="r1", transfer_id="T", open=kept, **ends)]


HALF_WAY = {
    "g": {"requests": running(client_request_id="mine")},
    "p0": {"kept_open": True, "reports": [m.announced(LEG, 0, 512)]},
    "d0": {"kept_open": True, "reports": [m.waiting(LEG), m.reserved(LEG), m.arrived(LEG, 0, 512)]},
}


def taken_over(*names, **policy):
    s = Scenario(**policy)
    s.now = 100.0
    s.hear(s.cluster.take_over(s.now))
    return s, [line for name in names for line in s.join(name, **HALF_WAY.get(name, {}))]


@pytest.mark.parametrize("order", list(itertools.permutations(HALF_WAY)))
def test_a_transfer_goes_on_in_whatever_order_its_sidecars_join(order):
    s, said = taken_over(*order)
    assert said == ["d0: pull 0-512 of L, attempt 1"]
    assert s.load() == {"p0": 1, "d0": 1}
    assert s.say("p0", m.announced(LEG, 512, 1000)) == ["d0: pull 512-1000 of L, attempt 1"]
    assert s.commands("pull_order", "d0")[-1].read_token == "secret"
    assert s.say("d0", m.arrived(LEG, 512, 1000), m.loaded(LEG)) == [
        "p0: release L",
        "g: T completed",
    ]
    record = s.record(LEG)
    assert (record.tokens_pulled, record.bytes_pulled) == (1000, 1_000_000)
    assert (record.request_id, record.duration_ms, len(record.attempts)) == ("mine", 2000, 1)


def test_what_is_held_is_renewed_until_the_gateway_has_had_time_to_join():
    s, said = taken_over("p0", "d0")
    assert said + s.wait(3.9) == []
    assert s.say("p0", Holdings(lease_ids=["L"])) == ["p0: renew L"]
    assert s.say("d0", Holdings(load_progress={"T": 1})) == ["d0: renew T"]
    assert set(s.wait(0.2)) == {"p0: release L", "d0: abandon T"}
    assert s.say("p0", Holdings(lease_ids=["L"])) == ["p0: release L"]
    assert s.join("g", **HALF_WAY["g"]) == ["g: T recomputed, stop prefill"]


def test_an_adopted_transfer_has_a_whole_deadline_and_then_stalls():
    s, _ = taken_over("g", "p0")
    s.wait(3)
    s.join("d0", kept_open=True, reports=[m.waiting(LEG), m.reserved(LEG)])
    assert s.wait(29.9) == []
    assert "g: T recomputed (stalled), stop prefill" in s.wait(0.2)


def test_an_adopted_transfer_is_retried_like_any_other():
    s, _ = taken_over("g", "p0", "d0", "p1")
    assert s.leave("p0") == ["g: r1 again, T from p1 under l1"]
    retry = s.legs["r1"]
    assert s.say("p1", m.announced(retry, 0, 1000)) == ["d0: pull 0-1000 of l1, attempt 2"]


def test_a_load_that_ended_between_leaders_frees_its_pins_at_once():
    s, _ = taken_over("g")
    s.join("d0", kept_open=True, reports=[m.waiting(LEG), m.arrived(LEG, 0, 1000), m.loaded(LEG)])
    assert s.join("p0", kept_open=True, reports=[m.announced(LEG, 0, 1000)])[-2:] == [
        "p0: release L",
        "g: T completed",
    ]
    assert s.record(LEG).bytes_pulled == 1_000_000


@pytest.mark.parametrize("told", ["on joining", "later"])
def test_a_prefill_leg_that_failed_between_leaders_is_not_waited_for(told):
    s, _ = taken_over("d0")
    failed = m.leg_ended(LEG, 500)
    if told == "later":
        s.join("g", requests=running())
        s.say("g", failed)
    else:
        s.join("g", requests=running(prefill_finished=failed))
    assert "g: T recomputed (prefill_failed)" in s.join("p0", kept_open=True)


def test_a_transfer_whose_prefill_instance_never_joins_is_computed_again():
    s, _ = taken_over("g", "d0")
    assert set(s.wait(4.1)) == {"d0: abandon T", "g: T recomputed, stop prefill"}
    assert s.state(LEG) == "recomputed (control_plane_lost)"


def test_a_transfer_whose_decode_instance_has_let_go_is_not_adopted():
    s, _ = taken_over("g", "p0")
    assert s.join("d0") == ["p0: release L", "g: T recomputed, stop prefill"]


def test_a_load_that_ended_under_the_last_leader_gets_no_answer():
    s, _ = taken_over()
    s.join("d0", kept_open=True, reports=[m.waiting(LEG), m.reserved(LEG), m.loaded(LEG)])
    assert s.wait(5) == []


def test_a_request_that_ends_before_its_transfer_is_adopted_holds_nothing():
    s, _ = taken_over("g", "p0")
    s.say("g", m.done("r1", answered=False))
    assert {"p0: release L", "d0: abandon T"} <= set(s.join("d0", **HALF_WAY["d0"]))
    assert (s.load(), s.cluster.view.live_transfers) == ({}, 0)


def test_a_transfer_that_its_gateway_has_not_kept_open_ends_without_the_wait():
    s, _ = taken_over("p0", "d0")
    [closed] = running()
    closed.ClearField("open")
    assert set(s.join("g", requests=[closed])) == {"p0: release L", "d0: abandon T"}


def test_an_instance_that_may_have_left_for_a_new_leader_keeps_its_work_and_gets_no_more():
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    assert s.hear(s.cluster.withdraw(s.now, "p0")) == []
    assert s.state(leg) == "pulling"
    assert s.say("g", m.ask("r2")) == ["g: r2 on d0 alone (no_prefill)"]


@pytest.mark.parametrize(
    ("rebalance", "role", "source"),
    [(True, ROLE_DECODE, ROLE_SOURCE_REBALANCING), (False, ROLE_PREFILL, ROLE_SOURCE_SIDECAR)],
)
def test_a_rebalanced_role_outlasts_the_leader_that_gave_it(rebalance, role, source):
    s, _ = taken_over(rebalance=rebalance)
    s.join("p0", last_role=ROLE_DECODE)
    instance = s.cluster.view.instance("p0")
    assert (instance.role, instance.role_source) == (role, source)
