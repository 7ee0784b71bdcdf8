"""Choosing by cache and cost: the formulas, the measurements, and what follows from them."""

import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1.connector_pb2 import PoolUsage
from kvrelay.v1.types_pb2 import OVERLAP_LAYER, OVERLAP_NONE
from kvrelay_controlplane.fleet.candidates import DECODE, PREFILL, SetMember
from kvrelay_controlplane.fleet.instance import Decision, Instance
from kvrelay_controlplane.fleet.ledger import Account
from kvrelay_controlplane.fleet.profiles import EngineProfiles
from kvrelay_controlplane.fleet.tiers import Tiers
from kvrelay_controlplane.planning.pair_search import PairSearch
from kvrelay_controlplane.planning.strategies import lowest_cost as costs
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario, tokens_cached

TEXT = m.prefix(1, 4000)


def score(phase, cached, free_blocks=100, **load):
    """For a prompt of 1,000 tokens, on an instance that computes as many in a second."""
    instance = Instance(m.register("p0"), Decision(), PROTOCOL_VERSION)
    instance.take_status(m.status("p0", blocks=free_blocks, block_size=100), EngineProfiles())
    account = Account(total_blocks=100, groups=((100, float("inf")),), **load)
    speeds = SimpleNamespace(tokens_per_second=lambda _: 1000, slowdowns={})
    request = SimpleNamespace(prompt_tokens=1000, holder="", keys=[], end_tokens=[])
    hits, tiers = [(cached, 1)], Tiers(None, None, speeds)
    search = PairSearch(request, None, hits, None, speeds, costs.STRATEGY.score, None, tiers, None)
    (candidate,) = search.candidates(phase, [SetMember(instance, account, bit=1)])
    return candidate.cost


@pytest.mark.parametrize(
    ("phase", "state", "cached", "cost"),
    [
        (PREFILL, {}, 0, costs.WORK_WEIGHT),
        (PREFILL, {}, 1000, 0),
        (PREFILL, {"pending_tokens": 3000}, 500, 3 + costs.WORK_WEIGHT / 2),
        (PREFILL, {"streams": 2}, 0, costs.WORK_WEIGHT + 2),
        (DECODE, {}, 0, costs.PULL_SHARE),
        (DECODE, {"streams": 2}, 1000, 2 * costs.STREAM_TOKENS / 1000),
        (DECODE, {"pending_tokens": 500}, 1000, 0.5),
        (DECODE, {"free_blocks": 4}, 0, costs.PULL_SHARE + 0.6),
    ],
)
def test_the_score_of_a_prompt_that_takes_a_second(phase, state, cached, cost):
    assert score(phase, cached, **state) == pytest.approx(cost)


@pytest.mark.parametrize(
    ("wire", "overlap", "left"),
    [(0.9, OVERLAP_LAYER, 0), (3, OVERLAP_LAYER, 2), (3, OVERLAP_NONE, 3)],
)
def test_a_second_of_compute_hides_the_wire(wire, overlap, left):
    assert costs.exposed_seconds(1, wire, overlap) == left + costs.HANDOFF_SECONDS


def fleet(*names, holding=None, **policy):
    """Engines that report their caches. Some hold the first so many tokens of TEXT."""
    s = Scenario("g", **policy)
    for name in names:
        s.join(name, blocks=1000)
        s.say(name, m.cache(1, m.prefix(1, (holding or {}).get(name, 0)), complete=True))
    return s


def where(s, name="r", tokens=4000, **fields):
    s.say("g", m.ask(name, tokens, **fields))
    pairing = s.sent("pairing", "g")[-1]
    assert pairing.request_id == name
    return pairing.prefill.prefill or pairing.local_reason, pairing.decode


def measure(s, prefill, decode, step_tokens=1000, **times):
    """Take 1,000 tokens, of 1,000 bytes each, through two layers between these two."""
    others = [name for name in s.beating if name not in (prefill, decode)]
    leg = s.pair(f"measure {len(s.legs)}", avoid=others)
    s.say(prefill, m.announced(leg, 0, 1000, step_tokens=step_tokens))
    s.say(decode, m.waiting(leg), m.arrived(leg, 0, 1000, **times), m.loaded(leg))
    s.say("g", m.done(leg.request_id))
    s.wait(1)


def test_both_ends_go_to_the_longest_prefix_and_the_record_says_so():
    s = fleet("p0", "p1", "p2", "d0", "d1", holding={"p0": 256, "p1": 2048, "d1": 1024})
    measure(s, "p1", "d1", compute=250, wire=50)
    assert where(s, prefix=TEXT) == ("p1", "d1")
    (attempt,) = s.record(s.legs["r"]).attempts
    assert attempt.choice == (
        "lowest cost: p1 (tokens cached 2048, queued 0) and d1 (tokens cached 1024, requests 0), "
        "first token expected in 981 ms"
    )
    forecast = attempt.forecast
    assert (forecast.prefill_tokens_cached, forecast.decode_tokens_cached) == (2048, 1024)
    assert (forecast.prefill_tokens_per_second, forecast.link_bytes_per_second) == (2000, 10**7)
    assert (forecast.wait_ms, forecast.prefill_ms, forecast.exposed_ms) == (0, 976, 5)


@pytest.mark.parametrize(("queued", "chosen"), [(8000, "p0"), (80_000, "p1")])
def test_a_cached_prefix_is_worth_only_so_much_waiting(queued, chosen):
    s = fleet("p0", "p1", "d0", holding={"p0": 4000})
    where(s, "ahead", queued, avoid=["p1"])
    assert where(s, prefix=TEXT)[0] == chosen


def test_a_queue_shortens_as_its_chunks_are_computed():
    s = fleet("p0", "d0")
    leg = s.pair("ahead")
    s.say("p0", m.announced(leg, 0, 512), m.announced(leg, 512, 1000))
    assert "queued 488" in s.record(s.pair()).attempts[0].choice


def test_a_burst_lands_together_before_anything_is_cached():
    s = fleet("p0", "p1", "d0")
    assert {where(s, f"r{n}", prefix=TEXT)[0] for n in range(5)} == {"p0"}
    assert where(s, "other", prefix=m.prefix(2, 4000))[0] == "p1"
    s.say("g", *(m.done(f"r{n}", answered=False) for n in range(5)))
    assert tokens_cached(s.cluster, "p0", TEXT) == 0


def test_a_burst_spreads_over_engines_that_cache_nothing():
    s = Scenario("g", "p0", "p1", "d0")
    assert [where(s, name, prefix=TEXT)[0] for name in ("r1", "r2")] == ["p0", "p1"]


@pytest.mark.parametrize(
    ("held", "policy", "answer"),
    [
        (3840, {}, ("cached_on_decode", "d1")),
        (3712, {}, ("p0", "d1")),
        (3968, {"min_remote_tokens": 0}, ("p0", "d1")),
    ],
)
def test_a_chats_next_turn_goes_to_its_history(held, policy, answer):
    s = fleet("p0", "d0", "d1", holding={"p0": held, "d1": held}, **policy)
    where(s, "stream", 10, local_reason="echo", avoid=["d0"])
    assert where(s, prefix=TEXT) == answer


@pytest.mark.parametrize(
    ("queued", "answer"), [(0, ("cached_on_decode", "d1")), (8000, ("p0", "d0"))]
)
def test_a_chat_leaves_its_history_for_a_queue_but_not_for_a_quicker_prefill(queued, answer):
    s = fleet("p0", "p1", "p2", "d0", "d1", holding={"p0": 3840, "d1": 3840})
    for prefill, compute in (("p0", 25), ("p1", 100), ("p2", 100)):
        measure(s, prefill, "d0", compute=compute, wire=1)
    if queued:
        where(s, "ahead", queued, local_reason="echo", avoid=["d0"])
    assert where(s, prefix=TEXT) == answer


def test_a_decode_instance_computes_a_little_to_spare_prefill_a_lot():
    s = fleet("p0", "d0", holding={"d0": 3584})
    where(s, "stream", 10)
    assert where(s, prefix=TEXT) == ("faster_alone", "d0")


def test_a_request_on_one_engine_also_follows_its_prefix():
    s = fleet("d0", "d1", holding={"d1": 2048})
    assert where(s, prefix=TEXT) == ("no_prefill", "d1")


def test_a_queue_for_prefill_may_fill_an_idle_decode_instance_but_never_stalls_a_stream():
    s = fleet("p0", "d0", "d1")
    assert where(s, "ahead", 60_000) == ("p0", "d0")
    assert where(s, "r1") == ("faster_alone", "d1")
    assert where(s, "r2")[0] == "p0"


def test_a_threshold_of_zero_disaggregates_whatever_it_costs():
    s = fleet("p0", "d0", "d1", min_remote_tokens=0)
    where(s, "ahead", 60_000)
    assert where(s) == ("p0", "d1")


@pytest.mark.parametrize(
    ("p0", "chosen"),
    [
        ({"compute": 110}, {"p0", "p1"}),
        ({"compute": 400}, {"p1"}),
        ({"compute": 400, "step_tokens": 4000}, {"p0", "p1"}),
        ({"compute": 3, "step_tokens": 8}, {"p0", "p1"}),
        ({"compute": 100, "wire": 80}, {"p0", "p1"}),
        ({"compute": 100, "wire": 300}, {"p1"}),
    ],
    ids=[
        "noise",
        "slow engine",
        "shared step",
        "small step after a cache hit",
        "hidden wire",
        "slow link",
    ],
)
def test_what_is_slow_is_avoided_until_its_measurement_is_old(p0, chosen):
    def two_requests():
        prefills = set()
        for name in (f"{s.now}a", f"{s.now}b"):
            prefills.add(where(s, name)[0])
            s.say("g", m.done(name, answered=False))
        return prefills

    s = fleet("p0", "p1", "d0", min_remote_tokens=0)
    measure(s, "p0", "d0", **p0)
    measure(s, "p1", "d0", compute=100)
    assert two_requests() == chosen
    s.wait(121)
    assert two_requests() == {"p0", "p1"}


def test_a_link_far_slower_than_prefill_is_not_worth_using():
    s = fleet("p0", "d0")
    measure(s, "p0", "d0", compute=10, wire=100)
    assert where(s) == ("faster_alone", "d0")
    s.say("g", m.done("r"))
    s.wait(120)
    assert where(s, "another try") == ("p0", "d0")


def test_a_costly_probe_is_sent_once_and_hides_no_better_pair():
    s = fleet("p0", "p1", "d0", holding={"p0": 3968, "d0": 2048}, link_failure_threshold=1)
    leg = s.pair("cut", avoid=["p0"])
    s.say("p1", m.announced(leg, 0, 1000))
    s.say("d0", m.waiting(leg), m.pull_failed(leg))
    s.say("g", m.done("cut", answered=False))
    s.wait(10)
    assert [where(s, name, prefix=TEXT)[0] for name in ("r1", "r2")] == ["p1", "p0"]


def test_a_decode_instance_without_free_blocks_is_passed_over():
    s = fleet("p0", "d0", "d1")
    s.say("d0", PoolUsage(free_blocks=3))
    assert where(s) == ("p0", "d1")


def large_fleet(size, holding):
    names = [f"{role}{n}" for role in "pd" for n in range(size)]
    return fleet(*names, holding=holding(names))


def test_in_a_large_fleet_the_one_holder_is_found_and_so_is_the_last_room():
    s = large_fleet(20, lambda _: {"p17": 2048, "d11": 2048})
    assert where(s, prefix=TEXT) == ("p17", "d11")
    for n in range(19):
        where(s, f"full{n}", 127_000, local_reason="echo")
    for n in range(3):
        assert where(s, f"fits{n}", 2000, local_reason="echo") == ("echo", "d11")


def test_in_a_large_fleet_the_one_link_that_works_is_found():
    s = fleet(*(f"p{n}" for n in range(10)), "d0", link_failure_threshold=1, max_attempts=1)
    for n in range(9):
        leg = s.pulling(f"cut{n}")
        s.say("d0", m.pull_failed(leg), m.loaded(leg, 0, recomputed=1000))
    assert [where(s, name)[0] for name in ("r1", "r2")] == ["p9", "p9"]


def test_choosing_takes_no_more_calls_in_a_larger_fleet_that_all_holds_one_prefix():
    def calls(size):
        s, events = large_fleet(size, lambda names: dict.fromkeys(names, 1024)), Counter()
        s.say("g", m.ask("first", 4000, prefix=TEXT))
        question = m.envelope(m.ask("second", 4000, prefix=TEXT))
        sys.setprofile(lambda _, event, __: events.update([event]))
        try:
            s.cluster.receive(s.now, "g", question)
        finally:
            sys.setprofile(None)
        assert s.cluster.view.live_transfers == 2
        return events.total()

    assert calls(40) <= 1.1 * calls(10)
