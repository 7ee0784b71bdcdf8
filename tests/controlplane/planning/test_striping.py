"""Which prompts are striped, and what follows when a stripe is lost."""

import pytest

from kvrelay.v1 import admin_pb2 as admin
from kvrelay.v1 import types_pb2 as types
from kvrelay_controlplane.planning.stripe_times import MAX_STRIPES, cut
from tests.controlplane import messages as m
from tests.controlplane.lending import Lending

STEP, LONG = 512, 4096
TIMES = types.StepTimes(fixed=0.01, per_token=0.001, margin=1, step_margin=1)
FAST, SLOW = 5, 600
"""The milliseconds that half of a step's KV takes on the wire. Its step takes 522."""


class Ring(Lending):
    def __init__(self, *names, wire=FAST, engine=None, **policy):
        self._engine = engine or {"stripe_tokens": STEP}
        super().__init__(*names, **{"min_remote_tokens": 0} | policy)
        if wire:
            self._measure(wire)

    def join(self, name, *state, **fields):
        topology = m.topology()
        topology.layers[:], topology.stage_layers[:] = [0] * 32, [32]
        engine = self._engine | {"step_tokens": STEP, "topology": topology}
        super().join(name, *state, **engine | fields)
        self.say(name, TIMES)

    def _measure(self, wire):
        first = next(name for name in self.beating if name[0] in "pb")
        others = [name for name in self.beating if name[0] == "p" and name != first]
        leg = self.pair("measured", tokens=STEP, avoid=others)
        decode = self.record(leg).decode
        self.say(leg.prefill, m.announced(leg, 0, STEP, STEP))
        self.say(decode, m.waiting(leg, STEP), m.arrived(leg, 0, STEP, compute=261, wire=wire))
        self.say(decode, m.loaded(leg, STEP))
        self.say("g", m.done("measured"))

    def ask(self, request_id="r1", tokens=LONG, **fields):
        super().ask(request_id, tokens, **fields)
        return self.sources()

    def ring(self):
        return {leg.prefill for leg in self.sources() if leg.stripe.count and not leg.cached_only}

    def why(self, request_id="r1"):
        assert not self.ring()
        return self.request(request_id).why_not_striped

    def request(self, request_id="r1"):
        return self.cluster.view.request(self.now, f"client-{request_id}")


def test_idle_engines_take_turns_and_each_claims_room_once():
    s = Ring("p0", "p1", "d0")
    legs = s.ask()
    assert s.chain() == "p1 p0 " * 4 + "d0"
    assert [(leg.stripe.index, leg.stripe.count, leg.stripe.tokens) for leg in legs] == [
        (n, 8, STEP) for n in range(8)
    ]
    assert [leg.load_transfer_id for leg in legs] == ["", *(leg.transfer_id for leg in legs[:-1])]
    assert all(LONG <= s.claimed(name) <= LONG + 3 * m.BLOCK for name in ("p0", "p1"))
    assert [s.cluster._ledger[name].pending_tokens for name in ("p0", "p1")] == [LONG // 2] * 2
    assert {leg.kind for leg in s.request().legs[:-1]} == {admin.LEG_KIND_STRIPE}
    assert 2088 < s.record(legs[-1]).attempts[0].forecast.first_token_ms < 2200
    s.say("g", m.done("r1", answered=False))
    assert not s.load()


@pytest.mark.parametrize("most", [1, 2, 3, 4])
def test_max_stripes_bounds_the_engines(most):
    s = Ring("p0", "p1", "p2", "p3", "p4", "d0", max_stripes=most)
    s.ask(tokens=3 * LONG)
    assert len(s.ring()) == (most if most > 1 else 0) and not s.request().why_not_striped


def test_engines_of_both_roles_stripe_for_a_third():
    s = Ring("b0", "b1", "b2")
    s.ask()
    assert s.ring() == {"b0", "b1", "b2"} - {s.chain().split()[-1]}


def test_under_objectives_too():
    features = [types.FEATURE_LOANS, types.FEATURE_PACING]
    engine = {"stripe_tokens": STEP, "features": features}
    s = Ring("p0", "p1", "d0", engine=engine, first_token_objective=30)
    s.ask()
    assert len(s.ring()) == 2


def test_only_what_the_lender_lacks_is_cut_into_stripes():
    s = Ring("p0", "p1", "d0")
    s.holds("d0", LONG)
    loan, *stripes = s.ask(tokens=LONG + 4 * STEP)
    assert (loan.prefill, loan.cached_only, len(stripes)) == ("d0", True, 4)
    assert loan.stripe == stripes[0].stripe and stripes[0].load_transfer_id == loan.transfer_id


def test_a_short_prompt_needs_no_reason():
    s = Ring("p0", "p1", "d0")
    s.ask(tokens=190)
    assert s.why() == ""


def test_no_prompt_is_striped_while_an_engine_has_work():
    s = Ring("p0", "p1", "d0")
    s.ask("earlier", 200)
    s.ask()
    assert s.why() == "fewer than two prefill engines were idle"


@pytest.mark.parametrize(
    ("options", "request_fields", "why"),
    [
        ({"wire": SLOW}, {}, "too little sooner than"),
        ({"min_stripe_gain": 3}, {}, "too little sooner than"),
        ({"wire": 0}, {}, "no transfer has measured the links"),
        ({"overlap": types.OVERLAP_CHUNK}, {}, "not by layer"),
        ({"engine": {"stripe_obstacle": "of X"}}, {}, "computes no stripes, because of X"),
        ({"engine": {"stripe_tokens": 0}}, {}, "of an earlier release"),
        ({}, {"has_media": True}, "has media"),
        ({}, {"lost_engines": 1}, "has lost an engine"),
    ],
)
def test_the_record_says_why_not(options, request_fields, why):
    s = Ring("p0", "p1", "d0", **options)
    s.ask(**request_fields)
    assert why in s.why()


def test_a_measurement_from_before_a_quiet_spell_still_counts():
    s = Ring("p0", "p1", "d0")
    s.wait(300)
    s.ask()
    assert len(s.ring()) == 2


def test_no_step_is_planned_to_wait_until_near_its_deadline():
    s = Ring("p0", "p1", "d0", wire=50)
    s.holds("p0", 16 * LONG)
    s.ask(tokens=24 * LONG)
    assert "a step would wait" in s.why()


@pytest.mark.parametrize("lost", ["p0", "p1"])
def test_the_other_engine_of_the_ring_takes_over(lost):
    s = Ring("p0", "p1", "p2", "d0")
    *earlier, last = s.ask(avoid=["p2"])
    s.leave(lost)
    [again] = s.sent("prefill_leg", "g")
    assert again.transfer_id == last.transfer_id and {again.prefill, lost} == {"p0", "p1"}
    assert not (again.HasField("stripe") or again.load_transfer_id)
    assert all(s.record(leg).state > types.TRANSFER_STATE_RECOMPUTED for leg in earlier)
    assert s.load() == {again.prefill: 1, "d0": 1}


def test_a_broken_link_between_stripes_counts_against_that_link_alone():
    s = Ring("p0", "p1", "d0", link_failure_threshold=1)
    first, second, *_ = s.ask()
    s.say(second.prefill, m.pull_failed(first))
    assert [leg.prefill for leg in s.sent("prefill_leg", "g")] == [second.prefill]
    assert list(s.cluster.view._links.down()) == [(first.prefill, second.prefill)]


def test_a_declined_stripe_never_fails_a_request():
    s = Ring("p0", "p1", "d0", max_attempts=1, on_failure=admin.ON_FAILURE_FAIL)
    first, *_, last = s.ask()
    s.say(first.prefill, m.lease_ended(first, "not_transferable"))
    ended = s.sent("transfer_ended", "g")
    assert not any(it.fail_request for it in ended)
    assert {it.transfer_id: it.state for it in ended}[last.transfer_id] == (
        types.TRANSFER_STATE_RECOMPUTED
    )


def test_a_prompt_has_a_bounded_number_of_legs():
    assert len(cut(1_000_000, 4, STEP, m.BLOCK)) == MAX_STRIPES
    assert cut(m.BLOCK, 2, STEP, m.BLOCK) == []


def test_a_stripe_that_its_engine_rejects_leaves_the_error_to_the_decode_engine():
    s = Ring("p0", "p1", "d0", max_attempts=1, on_failure=admin.ON_FAILURE_FAIL)
    first, *_, last = s.ask()
    s.say("g", m.leg_ended(first, 400))
    assert not any(it.fail_request for it in s.sent("transfer_ended", "g"))
    assert [it.transfer_id for it in s.commands("abandon", "d0")] == [last.transfer_id]


def test_a_long_first_stripe_keeps_every_later_one_alive():
    s = Ring("p0", "p1", "d0", queue_timeout=10)
    first, *later = s.ask()
    for start in range(0, 4 * STEP, STEP):
        announced = m.announced(first, start, start + STEP, 2 * LONG)
        announced.end_token = 5 * STEP
        s.say(first.prefill, announced)
        s.wait(6)
    assert not any(s.record(leg).HasField("failure") for leg in (first, *later))


def test_the_decode_engine_may_hear_of_a_lost_stripe_before_the_control_plane_does():
    s = Ring("p0", "p1", "d0")
    first, second, *_, last = s.ask()
    s.say("d0", m.pull_failed(last, "lease_lapsed"))
    s.say(second.prefill, m.pull_failed(first), m.lease_ended(last, "prefill_failed"))
    assert [leg.prefill for leg in s.sent("prefill_leg", "g")] == [second.prefill]


def test_a_prompt_that_loses_its_heir_too_waits_briefly_for_word_of_the_other_engine():
    s = Ring("p0", "p1", "d0")
    first, second, *_ = s.ask(lost_engines=0)
    s.say(second.prefill, m.pull_failed(first))
    s.say("g", m.leg_ended(s.sent("prefill_leg", "g")[0], 0))
    s.wait(7)
    assert len(s.sent("prefill_leg", "g")) == 1
    s.wait(2)
    assert [leg.prefill for leg in s.sent("prefill_leg", "g")] == [second.prefill, first.prefill]


def test_the_engine_that_has_the_prefix_comes_first_even_if_it_is_slower():
    s = Ring("p0", "p1", "d0", share_caches=False)
    s.holds("p0", STEP)
    s.cluster._speeds.slowdowns[s.cluster._registry.get("p0")] = 2.0
    assert s.ask()[0].prefill == "p0"
