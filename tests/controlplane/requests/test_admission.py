"""Both pools are accounted for, and what does not fit waits in a bounded queue."""

from kvrelay_core.timing import seconds
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


def pools(prefill, decode, **policy):
    """A prompt of 1,000 tokens takes 8 blocks."""
    s = Scenario("g", **policy)
    s.join("p0", blocks=prefill)
    s.join("d0", blocks=decode)
    return s


def test_the_prefill_pool_is_held_until_the_lease_is_released():
    s = pools(15, 100)
    leg = s.pair()
    assert s.say("g", m.ask("r2")) == []
    s.wait(2)
    assert s.say("d0", m.loaded(leg)) == [
        "p0: release l1",
        "g: t1 completed, stop prefill",
        "g: r2 on d0, t2 from p0 under l2",
    ]
    assert s.record(s.legs["r2"]).queued_ms == 2000


def test_the_decode_pool_is_held_until_the_request_finishes():
    s = pools(100, 15)
    s.say("d0", m.loaded(s.pair()))
    assert s.say("g", m.ask("r2")) == []
    assert s.say("g", m.done("r1")) == ["g: r2 on d0, t2 from p0 under l2"]


def test_an_idle_instance_takes_any_one_request_and_the_engine_corrects_the_estimate():
    s = pools(16, 16)
    leg = s.pair(tokens=10**6)
    assert s.say("g", m.ask("r2")) == []
    assert s.say("d0", m.waiting(leg, 1000)) == ["g: r2 on d0, t2 from p0 under l2"]


def test_a_low_estimate_is_corrected_too():
    s = pools(16, 100)
    s.say("p0", m.announced(s.pair(), 0, 512, of=2000))
    assert s.say("g", m.ask("r2")) == []


def test_priority_goes_first_and_nobody_slips_past_a_long_prompt():
    s = pools(100, 10)
    s.pair()
    assert s.say("g", m.ask("long"), m.ask("tiny", 10), m.ask("urgent", priority=-1)) == []
    assert s.say("g", m.done("r1", answered=False))[-1].startswith("g: urgent on")
    assert s.cluster.view.queued_requests == 2
    assert s.say("g", m.done("urgent", answered=False))[-2:] == [
        "g: long on d0, t3 from p0 under l3",
        "g: tiny on d0 alone (short_prompt)",
    ]


def test_when_the_head_of_the_line_leaves_the_next_may_fit():
    s = pools(100, 10)
    s.pair()
    s.say("g", m.ask("long"), m.ask("tiny", 10))
    assert s.say("g", m.done("long", answered=False)) == ["g: tiny on d0 alone (short_prompt)"]


def test_a_full_queue_refuses_the_least_urgent():
    s = pools(8, 8, max_queued=2)
    s.pair()
    assert s.say("g", m.ask("r2"), m.ask("r3")) == []
    s.wait(5)
    assert s.say("g", m.ask("r4")) == ["g: r4 refused (overloaded)"]
    assert s.say("g", m.ask("r5", priority=-1)) == ["g: r3 refused (overloaded)"]
    assert seconds(s.sent("refusal", "g")[0].retry_after) == 5
    assert s.cluster.view.queued_requests == 2


def test_one_models_backlog_does_not_block_anothers():
    s = pools(8, 8, max_queued=3)
    s.join("d1", models=["other"], blocks=8)
    s.say("g", *(m.ask(f"r{number}") for number in range(4)))
    assert s.say("g", m.ask("o1", model="other")) == ["g: o1 on d1 alone (no_prefill)"]
    assert s.say("g", m.ask("o2", model="other")) == ["g: r3 refused (overloaded)"]
    assert s.say("g", m.done("o1")) == ["g: o2 on d1 alone (no_prefill)"]


def test_the_wait_is_bounded():
    s = pools(8, 8, queue_timeout=10)
    s.say("g", m.ask("r1", local_reason="echo"), m.ask("r2"))
    assert s.wait(9) == []
    assert s.wait(1) == ["g: r2 refused (overloaded)"]


def test_the_queue_follows_the_clusters_members():
    s = pools(100, 8)
    s.say("g", *(m.ask(name, local_reason="echo") for name in ("r1", "r2", "r3")))
    assert s.join("d1", blocks=8) == ["g: r2 on d1 alone (echo)"]
    s.leave("p0")
    s.leave("d0")
    assert s.leave("d1") == ["g: r3 refused (unavailable)"]
