"""Pairing knows which tier holds a prefix, and what loading it costs."""

import pytest

from kvrelay.v1.connector_pb2 import MEDIUM_DISK, MEDIUM_HOST, Holdings, LegCounted, TierKeys
from kvrelay.v1.types_pb2 import FEATURE_LOANS, TokenCounts
from kvrelay_controlplane.fleet.speeds import FRESH_SECONDS, UNMEASURED_TOKENS_PER_SECOND
from kvrelay_core.timing import duration
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario, tokens_cached

TEXT = m.prefix(1, 4096)
HELD = TEXT.end_tokens[-1]


def report(s, name, sequence=1, complete=True, **first_piece):
    """The engine holds all of TEXT, and from these pieces on only in `host` or on `disk`."""
    update = m.cache(sequence, TEXT, complete=complete)
    disk = first_piece.get("disk", len(TEXT.keys))
    host = TierKeys(medium=MEDIUM_HOST, keys=TEXT.keys[first_piece.get("host", disk) : disk])
    update.only_in.extend([host, TierKeys(medium=MEDIUM_DISK, keys=TEXT.keys[disk:])])
    s.say(name, update)


def fleet(*names):
    s = Scenario("g")
    for name in names:
        registration = m.register(name, blocks=1000)
        registration.status.engine.features[:] = [FEATURE_LOANS]
        s.hear(s.cluster.join(s.now, registration))
        s.beating.append(name)
        s.say(name, m.cache(1, complete=True))
    return s


def measure(s, name, medium, tokens_per_second):
    tokens, took = TokenCounts(loaded=tokens_per_second), duration(1)
    s.say(name, LegCounted(tokens=tokens, load_medium=medium, load_time=took))


def load(s, name):
    instance = s.cluster._registry.get(name)
    return s.cluster._tiers.load(instance, TEXT.keys, TEXT.end_tokens, HELD)


def plan(s, tokens=HELD + 1000):
    """The instances of a plan for TEXT and more, in chain order."""
    s.say("g", m.ask(name := f"r{len(s.effects)}", tokens, prefix=TEXT))
    pairing = s.sent("pairing", "g")[-1]
    s.say("g", m.done(name, answered=False))
    legs = [leg.prefill for leg in (*pairing.earlier_legs, pairing.prefill) if leg.prefill]
    return [*legs, pairing.decode]


def test_each_medium_costs_its_default_until_it_is_measured():
    s = fleet("p0")
    report(s, "p0", 2, host=4, disk=12)
    host, disk = TEXT.end_tokens[11] - TEXT.end_tokens[3], HELD - TEXT.end_tokens[11]
    default = (host / 16 + disk / 4) / UNMEASURED_TOKENS_PER_SECOND
    assert tokens_cached(s.cluster, "p0", TEXT) == HELD
    assert load(s, "p0") == (host + disk, pytest.approx(default))

    measure(s, "p0", MEDIUM_HOST, 1000)
    measure(s, "p0", MEDIUM_DISK, 100)
    assert load(s, "p0").seconds == pytest.approx(host / 1000 + disk / 100)
    s.wait(FRESH_SECONDS)
    assert load(s, "p0").seconds == pytest.approx(default)


@pytest.mark.parametrize("complete", [False, True])
def test_a_key_that_is_stored_again_is_back_in_the_pool(complete):
    s = fleet("p0")
    report(s, "p0", 2, host=0)
    assert load(s, "p0").tokens == HELD
    s.say("p0", m.cache(3, TEXT, complete=complete))
    assert load(s, "p0") == (0, 0)


def test_keys_beyond_the_limit_count_as_in_the_pool_until_an_engine_leaves():
    s = fleet("p0", "p1")
    s.cluster._tiers._room = len(TEXT.keys)
    for name in ("p0", "p1"):
        report(s, name, 2, host=0)
    assert (load(s, "p0").tokens, load(s, "p1").tokens) == (HELD, 0)
    s.leave("p0")
    report(s, "p1", 3, host=0)
    assert load(s, "p1").tokens == HELD


def test_a_pool_beats_host_memory_which_beats_a_disk_which_beats_computing():
    s = fleet("p0", "p1", "p2", "p3", "d0")
    for name, place in (("p2", {"disk": 0}), ("p1", {"host": 0}), ("p3", {})):
        report(s, name, 2, **place)
        assert [plan(s) for _ in range(3)] == [[name, "d0"]] * 3


def test_a_tier_that_is_slower_than_computing_loses_its_requests():
    s = fleet("p0", "p1", "d0")
    report(s, "p1", 2, disk=0)
    measure(s, "p1", MEDIUM_DISK, 100)
    assert [plan(s) for _ in range(3)] == [["p0", "d0"]] * 3


def test_a_short_turn_stays_with_the_tier_that_has_its_history():
    s = fleet("p0", "d0", "d1")
    report(s, "d1", 2, host=0)
    assert plan(s, HELD + 50) == ["d1"]

    # Even if only its pool is full of blocks that were just used, since the tier keeps those too.
    for name, idle in (("d0", 3600), ("d1", 0)):
        usage = {"free_blocks": 1000}
        s.say(name, Holdings(cache_sequence=1 + (name == "d1"), usage=usage, idle_seconds=[idle]))
    assert plan(s, HELD + 50) == ["d1"]


def test_a_lender_is_charged_its_load_and_then_answers_from_what_it_has_loaded():
    s = fleet("p0", "d0", "d1")
    report(s, "d0", 2, disk=0)
    assert [plan(s) for _ in range(3)] == [["d0", "p0", "d0"]] * 3
    report(s, "d1", 2, host=0)
    assert [plan(s) for _ in range(3)] == [["d1", "p0", "d1"]] * 3


def test_a_sink_pulls_what_only_its_tier_has_so_one_with_less_in_its_pool_wins():
    s = fleet("p0", "d0", "d1")
    report(s, "p0", 2)
    report(s, "d0", 2, host=0)
    s.say("d1", m.cache(2, m.prefix(1, 1024)))
    assert [plan(s) for _ in range(3)] == [["p0", "d1"]] * 3


def test_the_record_counts_what_a_sink_has_loaded_instead_of_pulling():
    s = Scenario("g", "p0", "d0")
    leg = s.pair()
    finished = m.loaded(leg)
    finished.tokens_cached, finished.tokens_loaded, finished.tokens_pulled = 128, 768, 0
    s.say("d0", m.waiting(leg), finished)
    assert s.state(leg) == "completed"
    assert s.record(leg).decode_tokens == TokenCounts(found=128, loaded=768, computed=104)
