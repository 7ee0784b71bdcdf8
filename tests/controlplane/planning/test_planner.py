"""Which instances get a request, and when it runs on one engine."""

from collections import Counter

import pytest

from kvrelay.v1.types_pb2 import ROLE_DECODE
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


@pytest.mark.parametrize("names", [("p0", "p1", "d0", "d1"), ("b0", "b1", "b2", "b3")])
def test_ties_go_round(names):
    s = Scenario("g", *names)
    ends = []
    for number in range(12):
        leg = s.pulling(f"r{number}")
        s.complete(leg)
        ends.append((leg.prefill, s.record(leg).decode))
    assert all(prefill != decode for prefill, decode in ends)
    for counts in (Counter(side) for side in zip(*ends, strict=True)):
        assert max(counts.values()) - min(counts.values()) <= 1
    assert {name for pair in ends for name in pair} == set(names)


def test_requests_stay_with_their_model_under_any_of_its_names():
    s = Scenario("p0", "d0")
    for name in ("p1", "d1"):
        s.join(name, models=("other", "adapter"))
    assert s.say("d0", m.ask("r1", model="adapter")) == ["d0: r1 on d1, t1 from p1 under l1"]
    assert s.say("d1", m.ask("r2", model="")) == ["d1: r2 on d1, t2 from p1 under l2"]
    assert s.say("d0", m.ask("r3", model="")) == ["d0: r3 on d0, t3 from p0 under l3"]
    assert s.say("d0", m.ask("r4", model="nope")) == ["d0: r4 refused (unknown_model)"]


def test_a_model_that_is_not_up_is_unavailable_rather_than_unknown():
    s = Scenario("g")
    assert s.say("g", m.ask("r1")) == ["g: r1 refused (unavailable)"]
    s.join("d0")
    assert s.say("g", m.ask("r2", model="")) == ["g: r2 on d0 alone (no_prefill)"]
    assert s.say("g", m.ask("r3", avoid=["d0"])) == ["g: r3 refused (unavailable)"]
    s.say("d0", m.status("d0", "starting"))
    assert s.say("g", m.ask("r4")) == ["g: r4 refused (unavailable)"]


@pytest.mark.parametrize(
    ("names", "question", "answer"),
    [
        (["p0", "d0"], m.ask("r", 255), "d0 alone (short_prompt)"),
        (["p0", "d0"], m.ask("r", local_reason="prompt_logprobs"), "d0 alone (prompt_logprobs)"),
        (["p0", "d0"], m.ask("r", local_reason='"}\n'), "d0 alone (other)"),
        (["d0"], m.ask("r"), "d0 alone (no_prefill)"),
        (["b0"], m.ask("r"), "b0 alone (no_prefill)"),
        (["p0"], m.ask("r"), "p0 alone (no_decode)"),
    ],
)
def test_one_engine_and_why(names, question, answer):
    s = Scenario("g", *names)
    assert s.say("g", question) == [f"g: r on {answer}"]
    assert (s.load(), s.cluster.view.live_transfers) == ({answer[:2]: 1}, 0)


def test_the_gateways_reasons_are_bounded():
    s = Scenario("g", "d0")
    for number in range(50):
        s.say("g", m.ask(f"r{number}", 1, local_reason=f"reason_{number}"))
    assert len({pairing.local_reason for pairing in s.sent("pairing", "g")}) == 32 + 1


@pytest.mark.parametrize(
    ("difference", "detail"),
    [
        ({"dtype": "bf16"}, "dtype differs: bf16 for prefill, f32 for decode"),
        ({"over": ["nixl"]}, "no common transport: nixl for prefill, tcp for decode"),
    ],
)
def test_engines_that_do_not_fit_are_never_paired(difference, detail):
    s = Scenario("g", "d0")
    s.join("p0", **difference)
    assert s.say("g", m.ask("r1")) == ["g: r1 on d0 alone (incompatible)"]
    assert [pair.detail for pair in s.cluster.view.blocked_pairs()] == [detail]
    s.join("p1")
    assert [s.pair(name).prefill for name in ("r2", "r3")] == ["p1", "p1"]


def test_a_new_role_applies_to_new_work_only():
    s = Scenario("g", "p0", "d0")
    leg = s.pulling()
    assert s.decide("p0", role=ROLE_DECODE) == []
    s.complete(leg)
    assert s.state(leg) == "completed"
    assert s.say("g", m.ask("r2")) == ["g: r2 on p0 alone (no_prefill)"]
