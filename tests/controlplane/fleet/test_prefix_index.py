"""The prefix index by itself."""

import random

import pytest

from kvrelay_controlplane.fleet.prefix_index import PrefixIndex, positions, tokens_held


def test_the_index_agrees_with_plain_sets_while_its_bits_are_reused():
    rng, index = random.Random(0), PrefixIndex()
    engines, ever = {index.reset(name): set() for name in "abcde"}, set()
    for _ in range(1500):
        bit, keys = rng.choice(list(engines)), rng.sample(range(600), 12)
        match rng.randrange(3):
            case 0:
                index.store(bit, keys)
                engines[bit].update(keys)
                index.evict(bit, keys[:3])
                engines[bit].difference_update(keys[:3])
            case 1:
                (name,) = (name for name in "abcde" if index.bit(name) == bit)
                del engines[bit]
                engines[index.reset(name)] = set()
        hits = index.find(keys, range(1, 13))
        for bit, held in engines.items():
            deepest = max((n for n, key in enumerate(keys, 1) if key in held), default=0)
            assert tokens_held(hits, bit) == deepest
        ever.update(engines)
    assert len(ever) <= 5 + 257


def test_a_crowded_index_still_finds_most_of_every_prompt():
    rng, index = random.Random(0), PrefixIndex(capacity=16_384)
    bit = index.reset("p0")
    prompts = [[rng.getrandbits(63) for _ in range(50)] for _ in range(700)]
    for keys in prompts:
        index.store(bit, keys)
    found = [tokens_held(index.find(keys, range(1, 51)), bit) for keys in prompts]
    assert len(index) <= 16_384
    assert min(found) > 15 and sum(found) > 46 * len(prompts)


def test_the_keys_of_engines_that_have_restarted_do_not_crowd_the_index():
    rng, index = random.Random(0), PrefixIndex(capacity=16_384)
    for _ in range(20):
        bit, keys = index.reset("p0"), [rng.getrandbits(63) for _ in range(2000)]
        index.store(bit, keys)
    assert all(index.find([key], [64]) for key in keys)


def test_a_full_index_forgets_what_nobody_has_asked_for():
    index = PrefixIndex(capacity=2048)
    bit = index.reset("p0")
    index.store(bit, [0, 1])
    for start in range(2, 20_000, 500):
        index.store(bit, range(start, start + 500))
        assert index.find([0], [64]) == [(64, bit)]
        assert len(index) <= 2048
    assert index.find([1], [64]) == []


@pytest.mark.parametrize(("start", "order"), [(0, [5, 2, 0]), (2, [0, 5, 2]), (3, [2, 0, 5])])
def test_positions_go_round(start, order):
    assert list(positions(0b100101, start)) == order
