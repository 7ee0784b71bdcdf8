from collections import Counter

from kvrelay.v1.admin_pb2 import RequestFilter
from kvrelay.v1.cluster_pb2 import RequestFinished, RunningRequest, Tenant
from tests.controlplane import messages as m
from tests.controlplane.objectives import Paced
from tests.controlplane.scenario import Scenario

HEAVY, LIGHT = Tenant(name="heavy", weight=1), Tenant(name="light", weight=1)


def alone(slots=64, **policy):
    """One engine, with blocks for any number of prompts."""
    s = Scenario("g", **policy)
    s.join("d0", blocks=100_000, slots=slots)
    return s


def ask(s, tenant, *numbers, tokens=1, **fields):
    asks = (m.ask(f"{tenant.name}{n}", tokens, tenant=tenant, **fields) for n in numbers)
    return s.say("g", *asks)


def admitted(s):
    return [pairing.request_id for pairing in s.sent("pairing", "g")]


def test_a_burst_waits_in_our_queue_where_another_tenant_goes_before_it():
    s = Scenario("g")
    for name in ("p0", "d0"):
        s.join(name, blocks=100_000)
    ask(s, HEAVY, *range(24), tokens=8000)
    ask(s, LIGHT, 0, tokens=8000)
    assert admitted(s) == ["heavy0"]
    while len(admitted(s)) < 3:
        s.wait(0.02)
    assert admitted(s) == ["heavy0", "light0", "heavy1"]


def test_under_objectives_a_burst_neither_fills_the_engines_nor_gets_another_tenant_refused():
    s = Paced("p0", "d0")
    ask(s, HEAVY, *range(200), tokens=1000)
    before = len(admitted(s))
    ask(s, LIGHT, 0, tokens=1000)
    for _ in range(150):
        s.wait(0.02)
    assert before <= 2 and "light0" in admitted(s)[: before + 1]


def test_the_later_prompts_of_a_list_are_held_and_a_continued_stream_is_not():
    s = alone(slots=2)
    ask(s, HEAVY, *range(4), committed=True)
    ask(s, HEAVY, 9, committed=True, continues=True)
    assert admitted(s) == ["heavy0", "heavy9"]


def test_a_spare_slot_goes_to_a_waiting_tenant_that_may_take_it_even_out_of_turn():
    s = alone(slots=4)
    ask(s, HEAVY, *range(9))
    ask(s, LIGHT, 0, 1)
    s.say("g", RequestFinished(request_id="light0", answered=True, tokens=1000))
    assert admitted(s)[3:] == ["light0", "light1"]


def test_without_tenants_nothing_is_held():
    s = alone(slots=2)
    s.say("g", *(m.ask(f"r{n}", 8000) for n in range(24)))
    assert len(admitted(s)) == 24


def test_a_held_prompt_does_not_hold_up_one_that_needs_another_engine():
    s = Scenario("g")
    for name in ("p0", "d0"):
        s.join(name, blocks=100_000)
    ask(s, HEAVY, 0, 1, tokens=8000)
    ask(s, HEAVY, 2, tokens=10)
    assert admitted(s) == ["heavy0", "heavy2"]


def test_the_last_slots_are_kept_for_a_tenant_that_has_none():
    s = alone(slots=4)
    ask(s, HEAVY, *range(9))
    ask(s, LIGHT, 0, 1)
    assert admitted(s) == ["heavy0", "heavy1", "heavy2", "light0"]


def test_tenants_that_wait_are_served_tokens_by_their_weights_whatever_their_priorities():
    s = alone(slots=1)
    ask(s, Tenant(name="a", weight=3), *range(200), tokens=10)
    ask(s, Tenant(name="b", weight=1), *range(200), tokens=10, priority=-5)
    ask(s, Tenant(name="c", weight=1), *range(200), tokens=5)
    for _ in range(119):
        s.say("g", m.done(admitted(s)[-1]))
    counts = Counter(name[0] for name in admitted(s))
    assert all(abs(counts[name] - fair) <= 1 for name, fair in {"a": 60, "b": 20, "c": 40}.items())


def test_an_idle_tenant_saves_up_no_turns():
    s = alone(slots=1)
    ask(s, HEAVY, *range(60))
    for _ in range(40):
        s.say("g", m.done(admitted(s)[-1]))
    ask(s, LIGHT, *range(20))
    for _ in range(10):
        s.say("g", m.done(admitted(s)[-1]))
    assert Counter(name[0] for name in admitted(s)[-10:]) == {"h": 5, "l": 5}


def test_a_full_queue_turns_away_the_tenant_that_fills_it():
    s = alone(slots=1, max_queued=3)
    ask(s, HEAVY, *range(4))
    assert ask(s, LIGHT, 0) == ["g: heavy3 refused (overloaded)"]


def test_a_limit_counts_what_runs_and_waits_and_survives_a_rejoin():
    s, limited = alone(), Tenant(name="t", weight=1, max_requests=2)
    assert ask(s, limited, 0, 1, 2)[-1] == "g: t2 refused (overloaded)"
    assert "at its limit of 2" in s.sent("refusal", "g")[0].detail
    running = [RunningRequest(request_id=f"t{n}", decode="d0", tenant=limited) for n in (0, 1)]
    s.join("g", requests=running)
    assert ask(s, limited, 3) == ["g: t3 refused (overloaded)"]
    s.say("g", m.done("t0"))
    ask(s, limited, 4)
    ask(s, limited, 5, committed=True)
    assert admitted(s) == ["t0", "t1", "t4", "t5"]
    assert len(s.cluster.view.requests(s.now, RequestFilter(tenant="t"), 100)) == 6
