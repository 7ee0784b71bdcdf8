"""Choosing by load alone."""

from kvrelay.v1.admin_pb2 import STRATEGY_LEAST_LOADED
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario


def test_the_least_loaded_win_and_a_newcomer_gets_work():
    s = Scenario("g", "p0", "p1", "d0", strategy=STRATEGY_LEAST_LOADED)
    s.pair("long", tokens=5000)
    assert [s.pair(name).prefill for name in ("r1", "r2")] == ["p1", "p1"]
    s.join("d1")
    record = s.record(s.pair("r3"))
    assert record.decode == "d1"
    assert "d1 (requests 0, blocks 0, candidates 2)" in record.attempts[0].choice


def test_caches_are_ignored():
    s = Scenario("g", strategy=STRATEGY_LEAST_LOADED)
    for name, held in (("p0", 0), ("p1", 4000), ("d0", 4000)):
        s.join(name, blocks=1000)
        s.say(name, m.cache(1, m.prefix(1, held), complete=True))
    record = s.record(s.pair(tokens=4000, prefix=m.prefix(1, 4000)))
    assert (record.prefill, record.decode) == ("p0", "d0")
    assert not record.attempts[0].HasField("forecast")
