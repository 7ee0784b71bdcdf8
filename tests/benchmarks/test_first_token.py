"""The model of a transfer, and how the first-token benchmark judges its timings."""

import dataclasses

import pytest

from benchmarks.first_token import LENGTHS, SLOW, figures
from benchmarks.pipeline import Prefill
from benchmarks.systems import Peer, Plain, Relay, Timing

# Eight pieces of 1,000 bytes: two chunks of four layers, each computed in 100 ms.
PREFILL = Prefill(20, layers=4, token_bytes=400, block=5, chunk=10, prefill_ms=800, last_token_ms=7)


def test_a_fast_link_exposes_only_the_last_layer():
    assert PREFILL.pulled_by_layer(800_000) == pytest.approx(800 + 10 + 7)
    assert PREFILL.pulled_afterwards(800_000) == pytest.approx(800 + 80 + 7)


def test_a_slow_link_is_busy_from_the_first_layer_on():
    assert PREFILL.pulled_by_layer(8000) == pytest.approx(100 + 8000 + 7)


def test_a_busy_decode_engine_adds_its_steps_and_hides_a_read_shorter_than_one():
    assert PREFILL.pulled_by_layer(800_000, busy=True) == pytest.approx(800 + 10 + 2.5 * 7)
    assert PREFILL.pulled_afterwards(800_000, busy=True) == pytest.approx(800 + 80 + 2.5 * 7)
    assert PREFILL.pulled_afterwards(1e12, busy=True) == pytest.approx(800 + 3.5 * 7)


def test_the_last_block_moves_whole():
    shorter = dataclasses.replace(PREFILL, tokens=16)
    assert shorter.pulled_afterwards(8000) == PREFILL.pulled_afterwards(8000)


def misses(plain, ours, peer, exposed):
    """Whether each missed target fails the run. Times are in milliseconds for 1,000 tokens."""
    timings = {}
    for length in LENGTHS:
        for system, ms, hidden in ((Plain, plain, 0), (Relay, ours, exposed), (Peer, peer, 1900)):
            timing = Timing("", ms * length / 1000, plain * length / 1000, hidden)
            timings[system.name, SLOW, length] = [timing] * 3
    missed = [f for f in figures(timings) if not f.met and "1,000" in f.name]
    return {(f.table, f.name.partition(": ")[2]): f.fails for f in missed}


def test_a_hidden_transfer_meets_every_target():
    assert misses(plain=4000, ours=4100, peer=5900, exposed=30) == {}


def test_a_slow_system_misses_every_target():
    assert misses(plain=4000, ours=6000, peer=5900, exposed=2000) == {
        ("Time to first token", "kvrelay / peer"): True,
        ("Time to first token", "kvrelay / plain"): True,
        ("Exposed transfer", "kvrelay / peer"): True,
    }


@pytest.mark.parametrize(("ours", "fails"), [(1950, False), (2100, True)])
def test_where_the_link_is_slower_than_the_prefill_only_a_miss_near_the_floor_passes(ours, fails):
    assert misses(plain=1500, ours=ours, peer=3400, exposed=ours - 1550) == {
        ("Time to first token", "kvrelay / plain"): fails,
        ("Exposed transfer", "kvrelay / peer"): fails,
    }
