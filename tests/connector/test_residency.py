from hypothesis import given
from hypothesis import strategies as st

from kvrelay_connector.state.cached_keys import CachedKeys


class Pool(dict):
    """Content by block."""

    def find(self, content):
        return next((block for block, held in self.items() if held == content), None)


def changes(residency):
    update = residency.take_update()
    return sorted(update.stored), sorted(update.evicted)


def test_a_key_is_held_while_any_block_has_its_content():
    pool = Pool({1: b"a", 2: b"a"})
    residency = CachedKeys(pool.find)
    assert residency.hold(7, b"a") and not residency.hold(8, b"b")
    assert changes(residency) == ([7], [])

    del pool[1]
    residency.review([1])
    assert not residency.has_news

    del pool[2]
    residency.review([2])
    assert changes(residency) == ([], [7])


def test_a_reset_is_noticed_without_a_step():
    pool = Pool({block: bytes([block]) for block in range(50)})
    residency = CachedKeys(pool.find)
    for block, content in pool.items():
        residency.hold(block, content)
    residency.take_update()
    pool.clear()
    residency.spot_check()
    assert changes(residency) == ([], list(range(50)))


def test_one_block_cannot_gather_keys_without_bound():
    residency = CachedKeys(Pool({1: b"a"}).find)
    for key in range(1000):
        residency.hold(key, b"a")
    assert changes(residency) == (list(range(984, 1000)), [])


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 5), st.booleans())))
def test_the_updates_add_up_to_what_the_pool_holds(steps):
    pool, told = Pool(), set()
    residency = CachedKeys(pool.find)
    for block, key, reports in [*steps, (0, 0, True)]:
        pool[block] = bytes([key])
        residency.review([block])
        residency.hold(key, pool[block])
        if reports:
            update = residency.take_update()
            assert told.isdisjoint(update.stored) and told.issuperset(update.evicted)
            told = (told | set(update.stored)) - set(update.evicted)
            assert told == {content[0] for content in pool.values()}
    assert set(residency.take_update(complete=True).stored) == told
