"""A link that keeps failing is taken out of use, and probed until it works."""

import pytest

from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


def cut(s, *names, reason="link_failed"):
    for name in names:
        leg = s.pulling(name)
        s.say("d0", m.pull_failed(leg, reason), m.loaded(leg, 0, recomputed=1000))
        s.say("g", m.done(name))


def is_avoided(s, name):
    return s.say("g", m.ask(name)) == [f"g: {name} on d0 alone (link_down)"]


@pytest.mark.parametrize("reason", ["link_failed", "stalled", "checksum_mismatch"])
def test_a_failing_link_rests_until_a_probe_gets_through(reason):
    s = Scenario("g", "p0", "d0")
    cut(s, "r1", "r2", "r3", reason=reason)
    assert is_avoided(s, "r4")
    (blocked,) = s.cluster.view.blocked_pairs()
    assert blocked.detail == f"3 failures in a row, the last {reason}"

    s.wait(10)
    cut(s, "failed probe")
    assert is_avoided(s, "r5")

    s.wait(10)
    s.say("d0", m.loaded(s.pair("empty probe"), 0, cached=1000))
    probe = s.pulling("probe")
    assert is_avoided(s, "r6")
    s.complete(probe)
    assert not is_avoided(s, "r7")
    assert not is_avoided(s, "r8")


def test_only_the_links_own_failures_in_a_row_count():
    s = Scenario("g", "p0", "d0")
    cut(s, "r1", "r2")
    s.complete(s.pulling("r3"))
    cut(s, "r4", "r5")
    cut(s, "r6", "r7", "r8", reason="prompt_mismatch")
    assert s.cluster.view.links_down == 0


def test_a_new_incarnation_starts_with_a_clean_record():
    s = Scenario("g", "p0", "d0")
    cut(s, "r1", "r2", "r3")
    s.say("p0", m.status("p0", life=2))
    assert not is_avoided(s, "r4")


def test_a_link_is_probed_even_when_others_would_do():
    s = Scenario("g", "p0", "d0")
    cut(s, "r1", "r2", "r3")
    s.join("p1")
    s.join("p2")
    assert s.pair("r4").prefill == "p1"
    s.wait(10)
    assert s.record(s.pair("r5")).attempts[0].choice.startswith("a probe of their link: p0")
