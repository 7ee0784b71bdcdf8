from hypothesis import given
from hypothesis import strategies as st

from kvrelay_connector.state.cached_keys import CachedKeys


class Pool(dict):
    """Content by block."""

    def find(self, content):
        return next((block for block, held in self.items() if held == content), None)


def changes(cached_keys):
    update = cached_keys.take_update()
    return sorted(update.stored), sorted(update.evicted)


def test_a_key_is_held_while_any_block_has_its_content():
    pool = Pool({1: b"a", 2: b"a"})
    cached_keys = CachedKeys(pool.find)
    assert cached_keys.hold(7, b"a") and not cached_keys.hold(8, b"b")
    assert changes(cached_keys) == ([7], [])

    del pool[1]
    cached_keys.review([1])
    assert not cached_keys.has_news

    del pool[2]
    cached_keys.review([2])
    assert changes(cached_keys) == ([], [7])


def test_a_reset_is_noticed_without_a_step():
    pool = Pool({block: bytes([block]) for block in range(50)})
    cached_keys = CachedKeys(pool.find)
    for block, content in pool.items():
        cached_keys.hold(block, content)
    cached_keys.take_update()
    pool.clear()
    cached_keys.spot_check()
    assert changes(cached_keys) == ([], list(range(50)))


def test_one_block_cannot_gather_keys_without_bound():
    cached_keys = CachedKeys(Pool({1: b"a"}).find)
    for key in range(1000):
        cached_keys.hold(key, b"a")
    assert changes(cached_keys) == (list(range(952, 1000)), [])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5), st.booleans())))
def test_the_updates_add_up_to_what_the_pool_holds(steps):
    pool, told = Pool(), set()
    cached_keys = CachedKeys(pool.find)
    for block, key, reports in [*steps, (0, 0, True)]:
        pool[block] = bytes([key])
        cached_keys.review([block])
        cached_keys.hold(key, pool[block])
        if reports:
            update = cached_keys.take_update()
            assert told.isdisjoint(update.stored) and told.issuperset(update.evicted)
            told = (told | set(update.stored)) - set(update.evicted)
            assert told == {content[0] for content in pool.values()}
    assert set(cached_keys.take_update(complete=True).stored) == told
