from collections import Counter

import pytest

from kvrelay.v1.kv_pb2 import Receipt
from kvrelay_connector.state.exports import Reading
from kvrelay_connector.state.loads import Loads
from kvrelay_connector.state.pulls import Pulls
from kvrelay_controlplane.controllers.cache_sync import Caches
from tests.simulation.loop import Violation
from tests.simulation.world import World

pytestmark = pytest.mark.slow

SEEDS = range(400)


def run_all():
    totals = Counter()
    for seed in SEEDS:
        try:
            totals += World(seed).run()
        except Exception as error:
            error.add_note(f"replay it: python -m tests.simulation --replay {seed}")
            raise
    return totals


def test_the_invariants_hold_through_every_kind_of_ending():
    totals = run_all()
    assert totals["answered"] + totals["refused or left"] == 12 * len(SEEDS)
    endings = ("completed", "recomputed", "failed", "cancelled", "retried")
    for outcome in (*endings, "cached_on_decode", "rebalanced", "handed over"):
        assert totals[outcome] >= 10, totals


def test_a_seed_replays_exactly():
    first, second = [], []
    World(7, first.append).run()
    World(7, second.append).run()
    assert first == second and len(first) > 100


def confirm_without_looking(self, now):
    return Receipt(compute_start_ago_ms=1)


def settle_without_waiting(self, pull):
    return pull.over


def match_without_an_order(self, request_id, cached_tokens, match=Loads.match):
    tokens = match(self, request_id, cached_tokens)
    if tokens is None and not (load := self._by_request[request_id]).reserved:
        return load.prompt.tokens - cached_tokens
    return tokens


@pytest.mark.parametrize(
    ("owner", "name", "bug", "caught_as"),
    [
        (Reading, "confirm", confirm_without_looking, "1: a token came from the wrong KV"),
        (Pulls, "_can_settle", settle_without_waiting, "2: a read wrote to blocks"),
        (Loads, "match", match_without_an_order, "6: decode reserved blocks before prefill"),
        (Caches, "check", lambda *_: None, "the index never learnt"),
    ],
    ids=[
        "no lease check after the read",
        "freeing before I/O stops",
        "reserving on decode first",
        "missing the last cache update",
    ],
)
def test_a_planted_bug_is_caught(monkeypatch, owner, name, bug, caught_as):
    monkeypatch.setattr(owner, name, bug)
    with pytest.raises(Violation, match=caught_as):
        run_all()
