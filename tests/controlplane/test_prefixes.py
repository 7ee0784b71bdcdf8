"""The prefix index by itself, and how it is kept in step with the engines."""

import random

import pytest

from kvrelay.v1.connector_pb2 import Holdings
from kvrelay_controlplane.fleet.prefix_index import PrefixIndex, positions, tokens_held
from tests.controlplane import messages as m
from tests.controlplane.scenario import Scenario

A, B, C = m.prefix(1), m.prefix(2), m.prefix(3)


def test_the_index_agrees_with_plain_sets_while_its_bits_are_reused():
    rng, index = random.Random(0), PrefixIndex()
    engines, ever = {index.new_bit(): set() for _ in range(5)}, set()
    for _ in range(1500):
        bit, keys = rng.choice(list(engines)), rng.sample(range(600), 12)
        match rng.randrange(3):
            case 0:
                index.store(bit, keys)
                engines[bit].update(keys)
                index.evict(bit, keys[:3])
                engines[bit].difference_update(keys[:3])
            case 1:
                index.retire(bit)
                del engines[bit]
                engines[index.new_bit()] = set()
        hits = index.find(keys, range(1, 13))
        for bit, held in engines.items():
            deepest = max((n for n, key in enumerate(keys, 1) if key in held), default=0)
            assert tokens_held(hits, bit) == deepest
        ever.update(engines)
    assert len(ever) <= 5 + 257


def test_a_crowded_index_still_finds_most_of_every_prompt():
    rng, index = random.Random(0), PrefixIndex(capacity=16_384)
    bit = index.new_bit()
    prompts = [[rng.getrandbits(63) for _ in range(50)] for _ in range(700)]
    for keys in prompts:
        index.store(bit, keys)
    found = [tokens_held(index.find(keys, range(1, 51)), bit) for keys in prompts]
    assert len(index) <= 16_384
    assert min(found) > 15 and sum(found) > 46 * len(prompts)


def test_the_keys_of_engines_that_have_restarted_do_not_crowd_the_index():
    rng, index = random.Random(0), PrefixIndex(capacity=16_384)
    bit = index.new_bit()
    for _ in range(20):
        index.retire(bit)
        bit, keys = index.new_bit(), [rng.getrandbits(63) for _ in range(2000)]
        index.store(bit, keys)
    assert all(index.find([key], [64]) for key in keys)


def test_a_full_index_forgets_what_nobody_has_asked_for():
    index = PrefixIndex(capacity=2048)
    bit = index.new_bit()
    index.store(bit, [0, 1])
    for start in range(2, 20_000, 500):
        index.store(bit, range(start, start + 500))
        assert index.find([0], [64]) == [(64, bit)]
        assert len(index) <= 2048
    assert index.find([1], [64]) == []


@pytest.mark.parametrize(("start", "order"), [(0, [5, 2, 0]), (2, [0, 5, 2]), (3, [2, 0, 5])])
def test_positions_go_round(start, order):
    assert list(positions(0b100101, start)) == order


def held(s, name="p0"):
    return [s.cluster.view.tokens_cached(name, prefix) for prefix in (A, B, C)]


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
