"""What a heartbeat says of the order in which vLLM will evict blocks."""

import math

import pytest

from tests.connector.families import BLOCK
from tests.connector.transfers import fresh, warm

pytestmark = [pytest.mark.slow, pytest.mark.every_release]


def test_idle_times_follow_vllms_own_use_and_eviction(clock, start):
    engine = start(pool=16)  # So each part of the pool is one block.
    began, first, second = clock.now, fresh(4 * BLOCK), fresh(6 * BLOCK)

    def idle_at(seconds):
        clock.now = began + seconds
        return list(engine.link.heartbeat().idle_seconds)

    assert idle_at(0) == [math.inf] * 16
    warm(engine, first)
    idle_at(10)
    warm(engine, second)
    assert idle_at(30) == [math.inf] * 6 + [30] * 4 + [20] * 6

    warm(engine, first)
    assert idle_at(31) == [math.inf] * 6 + [21] * 6 + [1] * 4

    # This takes the empty blocks and then three of the oldest, for as long as it runs.
    engine.add("running", fresh(8 * BLOCK + 1), max_tokens=BLOCK - 2)
    for _ in range(8):
        engine.step()
    assert idle_at(40) == [30] * 3 + [10] * 4 + [0] * 9
