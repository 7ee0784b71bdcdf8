"""The prefix index is kept in step with each engine's cache."""

import pytest

from kvrelay.v1.connector_pb2 import Holdings
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario, tokens_cached

A, B, C = m.prefix(1), m.prefix(2), m.prefix(3)


def held(s, name="p0"):
    return [tokens_cached(s.cluster, name, prefix) for prefix in (A, B, C)]


def resyncs(s):
    return len(s.commands("resync", "p0"))


def test_an_engine_is_asked_for_its_cache_and_then_followed():
    s = Scenario("p0", "p1")
    assert resyncs(s) == 1
    s.say("p0", m.cache(1, C), m.cache(2, A, complete=True), m.cache(3, B))
    assert (held(s), held(s, "p1")) == ([896, 896, 0], [0, 0, 0])
    tail = m.prefix(1)
    del tail.keys[:2]
    s.say("p0", m.cache(4, evicted=tail), Holdings(cache_sequence=4))
    assert (held(s), resyncs(s)) == ([256, 896, 0], 1)


@pytest.mark.parametrize(
    "clue", [m.cache(3, B), m.cache(1, B), m.cache(99, B), Holdings(cache_sequence=2), Holdings()]
)
def test_a_missed_or_stray_update_is_made_good(clue):
    s = Scenario("p0")
    s.say("p0", m.cache(1, A, complete=True), clue, clue)
    assert (held(s)[0], resyncs(s)) == (896, 2)
    s.say("p0", m.cache(4, C, complete=True))
    assert held(s) == [0, 0, 896]


@pytest.mark.parametrize("how", ["restarts", "rejoins"])
def test_a_cache_is_not_trusted_across_a_break(how):
    s = Scenario("p0")
    s.say("p0", m.cache(7, A, complete=True))
    s.say("p0", m.status("p0", life=2)) if how == "restarts" else s.join("p0")
    assert (held(s), resyncs(s)) == ([0, 0, 0], 2)
    s.say("p0", m.cache(1, B, complete=True))
    assert held(s) == [0, 896, 0]


def test_an_engine_that_never_answers_is_asked_ever_more_rarely():
    s = Scenario("p0")
    for _ in range(100):
        s.wait(1)
        s.say("p0", Holdings())
    assert resyncs(s) == 7
