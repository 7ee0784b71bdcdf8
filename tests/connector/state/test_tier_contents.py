"""A key follows its block from the pool down through the tiers, and back."""

from kvrelay.v1.connector_pb2 import MEDIUM_DISK, MEDIUM_HOST
from kvrelay_connector.state import tier_contents
from kvrelay_connector.state.cached_keys import CachedKeys
from kvrelay_connector.state.tier_contents import TierContents, digest_of

CONTENT = bytes(range(32))
DIGEST = digest_of(CONTENT)


def news(keys):
    update = keys.take_update()
    return update.stored, update.evicted, {tier.medium: tier.keys for tier in update.only_in}


def test_a_key_is_held_until_its_last_tier_loses_it():
    pool = {CONTENT: 3}
    keys = CachedKeys(pool.get)
    keys.hold(7, CONTENT)
    for medium in (MEDIUM_HOST, MEDIUM_DISK):
        keys.review_tiers(keys.tiers.store(medium, 0, [DIGEST]))
    assert news(keys) == ([7], [], {})

    pool.clear()
    keys.review([3])
    assert news(keys) == ([7], [], {MEDIUM_HOST: [7]})
    keys.tiers.remove(MEDIUM_HOST, 0, [DIGEST])
    keys.review_tiers([DIGEST])
    assert news(keys) == ([7], [], {MEDIUM_DISK: [7]})

    # Back to the pool and out of everything, between two updates.
    pool[CONTENT] = 4
    assert keys.hold(7, CONTENT)
    pool.clear()
    keys.review([4])
    assert not keys.has_news
    keys.review_tiers(keys.tiers.clear())
    assert news(keys) == ([], [7], {})


def test_a_recurrent_model_needs_a_block_in_every_group():
    either, both = TierContents([0, 1]), TierContents([0, 1], needs_all_groups=True)
    for tiers in (either, both):
        tiers.store(MEDIUM_HOST, None, [1, 2])
        tiers.remove(MEDIUM_HOST, 0, [1])
    assert [either.medium(1), both.medium(1), both.medium(2)] == [MEDIUM_HOST, None, MEDIUM_HOST]


def test_a_disk_that_reports_no_deletions_is_remembered_only_so_far(monkeypatch):
    monkeypatch.setattr(tier_contents, "MAX_BLOCKS", 32)
    tiers = TierContents()
    tiers.store(MEDIUM_DISK, 0, list(range(32)))
    assert tiers.store(MEDIUM_DISK, 0, [32]) == [32, 0, 1]
    assert [tiers.medium(n) for n in (1, 2, 32)] == [None, MEDIUM_DISK, MEDIUM_DISK]
