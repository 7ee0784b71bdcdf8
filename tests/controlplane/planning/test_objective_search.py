"""Plans under objectives. The cases are clear-cut, so that no weight decides them."""

import random

import pytest

from kvrelay.v1.connector_pb2 import Holdings
from kvrelay.v1.types_pb2 import FEATURE_LOANS, StepTimes
from kvrelay_controlplane.base.effects import FirstTokenTimed
from kvrelay_core.timing import seconds
from tests.controlplane import messages as m
from tests.controlplane.objectives import ENGINE, LOOSE, Paced
from tests.controlplane.scenario import Scenario


def forecast(s):
    """That of the latest request, which this ends."""
    s.finish(first_token=1.0, tokens=200)
    return next(e for e in reversed(s.effects) if isinstance(e, FirstTokenTimed)).forecast


def test_a_tight_gap_keeps_the_prefill_instance_free_of_streams():
    s = Paced("p0", "d0")
    s.stream("d0")
    assert s.ask() == "p0 d0"


def test_a_decode_instance_computes_between_its_tokens_once_prefill_has_a_queue():
    s = Paced("p0", "d0", first_token=60)
    s.stream("d0")
    plans = [s.ask() for _ in range(4)]
    assert plans[:2] == ["p0 d0"] * 2 and "d0" in plans
    assert "paced" in [pairing.local_reason for pairing in s.sent("pairing", "g")]


def test_with_a_loose_gap_the_engines_are_replicas():
    s = Paced("p0", "d0", gap=LOOSE)
    assert sorted(s.ask() for _ in range(6)) == ["d0"] * 3 + ["p0"] * 3
    assert "spare_prefill" in [pairing.local_reason for pairing in s.sent("pairing", "g")]


def with_full_caches(s, **idle_seconds):
    for name, idle in idle_seconds.items():
        s.say(name, Holdings(usage={"free_blocks": 9000}, idle_seconds=[idle] * 16))


@pytest.mark.parametrize(("on_prefill", "on_decode"), [(5, 5), (5, 600), (600, 5)])
def test_full_caches_do_not_send_every_answer_to_one_role(on_prefill, on_decode):
    s = Paced("p0", "d0", gap=LOOSE)
    with_full_caches(s, p0=on_prefill, d0=on_decode)
    assert sorted(s.ask().split()[-1] for _ in range(6)) == ["d0"] * 3 + ["p0"] * 3


def test_full_caches_do_not_magnify_a_prefill_instances_slowness():
    def answering(**idle_seconds):
        s = Paced("p0", "d0", first_token=600, gap=LOOSE)
        s.say("p0", StepTimes(fixed=0.04, per_token=0.002, margin=1, step_margin=1))
        with_full_caches(s, **idle_seconds)
        return [s.ask().split()[-1] for _ in range(10)]

    assert "p0" in answering()
    assert "p0" in answering(p0=5, d0=5)


def test_full_caches_do_not_make_prefill_instances_prefill_for_each_other():
    s = Paced("p0", "p1", "d0", gap=LOOSE)
    with_full_caches(s, p0=600, p1=600, d0=5)
    assert sorted(s.ask() for _ in range(3)) == ["d0", "p0", "p1"]


def test_the_older_cache_is_evicted_first_only_while_prompts_may_come_back():
    s = Paced("b0", "b1", gap=LOOSE)

    def answering():
        with_full_caches(s, b0=5, b1=600)
        plans = [s.ask() for _ in range(4)]
        for name in s.asked[-4:]:
            s.finish(name)
        return sorted(plans)

    assert answering() == ["b1"] * 4
    for _ in range(50):
        answering()
    assert answering() == ["b0", "b0", "b1", "b1"]


def test_a_prefill_instance_answers_when_the_decode_instance_is_full_of_streams():
    s = Paced("p0", "d0", first_token=2)
    s.finish(s.stream("d0"), first_token=0.1, tokens=2000)
    s.stream("d0", 4)
    assert s.ask() == "p0 d0"
    assert s.ask(200) == "p0"


def test_streams_spill_over_before_the_decode_instance_is_full():
    s = Paced("p0", "d0", gap=0.06)
    s.finish(s.stream("d0"), first_token=0.1, tokens=2000)
    s.stream("d0", 4)
    assert s.ask(200).endswith("d0")
    s.stream("d0", ENGINE["slots"] - 7)
    assert s.ask(200) == "p0"


def test_instances_of_both_roles_pack_their_streams_to_leave_others_for_full_steps():
    s = Paced("b0", "b1", "b2")
    s.stream("b1", 2)
    assert [s.ask().split()[1:] for _ in range(2)] == [["b1"]] * 2


def test_in_a_large_fleet_spare_streams_go_to_one_prefill_instance():
    s = Paced(*(f"p{n}" for n in range(12)), first_token=5)
    s.finish(s.stream("p5"), first_token=0.1, tokens=2000)
    s.stream("p5")
    assert s.ask(100) == "p5"


def with_a_tail(**policy):
    s = Paced("p0", "d0", **policy)
    s.stream("d0")
    assert s.ask(3000) == s.ask(3000) == "p0 d0"
    return s, s.pairing.prefill


def test_a_sink_that_is_too_slow_for_the_whole_prompt_takes_its_tail():
    s, leg = with_a_tail()
    assert 0 < leg.tail_tokens < 1000 and leg.alignment == m.BLOCK
    head = 3000 - leg.tail_tokens
    announced = m.announced(leg, 0, head, of=3000)
    announced.end_token = head
    s.say("p0", announced)
    s.say("d0", m.waiting(leg, 3000), m.reserved(leg), m.arrived(leg, 0, head))
    (order,) = s.commands("pull_order", "d0")
    assert (order.end_token, order.is_head) == (head, True)
    s.say("d0", m.loaded(leg, head, of=3000))
    record = s.record(leg)
    assert (s.state(leg), record.end_token, record.tokens_recomputed) == ("completed", head, 0)
    assert record.decode_tokens.computed == leg.tail_tokens
    assert record.attempts[0].forecast.first_token_ms < 9000


def test_a_head_that_fails_is_left_to_its_sink_and_only_the_head_counts_as_recomputed():
    s, leg = with_a_tail()
    s.join("p1")
    assert "d0: abandon t2" in s.say("g", m.leg_ended(leg, 500))
    s.say("d0", m.loaded(leg, 0, recomputed=3000))
    assert s.record(leg).tokens_recomputed == 3000 - leg.tail_tokens


def test_min_remote_tokens_holds_until_it_would_make_a_request_late():
    s = Paced("p0", "d0", gap=LOOSE, min_remote_tokens=0)
    assert " " in s.ask()
    s = Paced("p0", "d0", min_remote_tokens=100_000)
    assert " " not in s.ask()


def test_a_released_engine_leaves_its_model_to_the_strategy():
    s = Paced("p0", "d0", gap=LOOSE)
    s.join("d1", features=[FEATURE_LOANS])
    assert s.ask().startswith("p0 d")


def test_the_first_forecast_comes_from_the_engines_own_times_even_without_objectives():
    s = Paced("p0", "d0", first_token=0, gap=0)
    assert s.ask(2000) == "p0 d0"
    assert forecast(s) == pytest.approx(2, rel=0.05)


def test_a_forecast_follows_the_progress_that_an_engine_reports():
    s = Paced("d0", gap=LOOSE)
    s.ask(4000)
    assert s.pairing.reports_progress
    s.wait(30)  # The engine has said nothing, so it has taken one step at most.
    s.ask()
    assert 4 < forecast(s) < 5
    s.progress("d0", 500, "r0")
    s.ask()
    assert forecast(s) == pytest.approx(1.5, rel=0.1)


@pytest.mark.parametrize("first_token", [0, 60])
def test_a_forecast_counts_the_wait_for_a_slot(first_token):
    s = Paced("d0", first_token=first_token, gap=0)
    s.finish(s.stream("d0"), first_token=0.15, tokens=200)
    s.stream("d0", 15)
    s.wait(3)
    s.ask(100)
    assert forecast(s) < 0.5
    s.stream("d0")
    s.ask(100)
    assert forecast(s) > 5


def test_overload_is_refused_at_once_with_a_time_to_come_back():
    s = Paced("p0", "d0", first_token=5, gap=LOOSE)
    plans = [s.ask() for _ in range(20)]
    assert all(plans[:8]) and not any(plans[10:]) and not s.cluster.view.queued_requests
    refusal = s.sent("refusal", "g")[-1]
    assert "of the 5 s allowed" in refusal.detail and seconds(refusal.retry_after) >= 1
    assert s.ask(committed=True)


def test_without_a_first_token_objective_the_queue_timeout_bounds_the_wait():
    s = Paced("d0", first_token=0, gap=LOOSE, queue_timeout=5)
    assert [bool(s.ask(2000)) for _ in range(4)] == [True, True, False, False]


def test_a_prompt_that_no_engine_could_compute_in_time_is_served_if_there_is_no_queue():
    s = Paced("p0", "d0", first_token=1)
    assert s.ask(30_000)


def test_slow_first_tokens_in_the_past_never_shut_an_idle_cluster():
    s = Paced("d0", first_token=2)
    for _ in range(40):
        assert s.ask()
        s.finish(first_token=500.0)


def test_under_overload_long_prompts_are_admitted_about_as_often_as_short_ones():
    s, rng = Paced("d0", first_token=8, gap=LOOSE, silence_timeout=60), random.Random(0)
    admitted, running = {200: [], 1800: []}, []
    for _ in range(900):  # Three times what the engine computes.
        plan = s.ask(tokens := rng.choice([200, 1800]))
        admitted[tokens].append(bool(plan))
        running += [[s.asked[-1], tokens]] if plan else []
        s.wait(1 / 3)
        done = 333
        while running and done >= running[0][1]:
            name, left = running.pop(0)
            done -= left
            s.finish(name)
        if running:
            running[0][1] -= done
            s.progress("d0", running[0][1], running[0][0])
    short, long = (sum(its) / len(its) for its in admitted.values())
    assert 0.25 < long < 0.45 and long > 0.7 * short


def test_a_request_that_waits_for_blocks_is_refused_when_its_first_token_is_due():
    s = Paced(first_token=3)
    s.join("d0", blocks=10)
    assert s.ask() and not s.ask()
    assert s.wait(2.9) == [] and s.wait(0.2) == ["g: r1 refused (overloaded)"]


def test_no_objective_refuses_nothing_early():
    s = Scenario("g", "p0", "d0")
    assert not s.cluster.policy.objectives(["m"])
    s.say("g", m.ask("r1", prefix=m.prefix(1)))
    assert not s.sent("pairing", "g")[0].reports_progress
    assert not list(s.cluster.view.attainments())


def test_an_engine_that_can_barely_keep_the_gap_still_serves():
    s = Paced("d0", gap=0.0225)
    s.say(
        "d0", StepTimes(fixed=0.02, per_stream=0.002, per_token=0.001, margin=1.3, step_margin=1.3)
    )
    s.stream("d0")
    s.wait(3)
    assert s.ask(100)


def test_an_idle_prefill_instance_answers_rather_than_let_a_request_be_refused():
    s = Paced("p0", "d0", first_token=1)
    s.finish(s.stream("d0"), first_token=0.15, tokens=500)
    s.stream("d0", 5)
    s.wait(13)  # The first of these streams will soon end, but not soon enough.
    assert s.ask(200) == "p0"


def test_a_long_context_waits_for_the_room_of_several_streams():
    s = Paced("d0", first_token=0, gap=0.1)
    s.say("d0", StepTimes(fixed=0.02, per_context=1e-6, per_token=1e-5, margin=1, step_margin=1))
    s.finish(s.stream("d0"), first_token=0.15, tokens=200)
    s.ask(30_000)
    s.progress("d0", 0)
    s.ask(20_000)
    assert forecast(s) < 3
    s.ask(70_000)
    assert forecast(s) > 20
