"""Two connector workers and a real TCP connection. The prompt is 14 tokens in two chunks."""

import socket
import threading
import time

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkArrived, PullFailed
from kvrelay_connector.state.messages import Begin, Grant, Order, Progress, Revoke, Settled, Stop
from tests.connector.workers import LAYERS, chunk
from tests.kv_proxy import Cut

FIRST, SECOND = chunk(0, 8, [9, 2]), chunk(8, 14, [3, 12])
REMOTE, LOCAL = [9, 2, 3, 12], [5, 6, 1, 15]


def begin(cached=0):
    return Begin("t", "r", [types.BlockRun(block_ids=LOCAL)], cached, 14)


def test_only_the_uncached_blocks_move_over_one_connection(p, d, proxy):
    untouched = [block for block in range(16) if block not in LOCAL[1:]]
    before = d.contents(untouched)
    p.compute(FIRST, SECOND)
    d.apply([begin(cached=4), p.order(FIRST, SECOND, via=proxy.address, checksum=True)])

    assert d.next(Settled) == Settled("t", "r", 14, [])
    assert d.contents(LOCAL[1:]) == p.contents(REMOTE[1:])
    assert d.contents(untouched) == before
    first, second = d.next(ChunkArrived), d.next(ChunkArrived)
    assert (first.bytes_pulled, second.bytes_pulled) == (LAYERS * 1000, LAYERS * 2000)
    assert not first.HasField("exposed_ms") and second.exposed_ms > 0
    assert proxy.connections == 1


def test_each_layer_moves_before_the_next_is_computed(p, d):
    d.apply([begin(), p.order(FIRST)])
    p.apply([Grant("l", "secret", FIRST)])
    for index, layer in enumerate(p.memory):
        layer[:] = bytes([index]) * len(layer)
        p.publisher.layer_computed(index)
        deadline = time.monotonic() + 30
        while d.contents(LOCAL[:2])[index] != bytes([index]) * 2000:
            assert time.monotonic() < deadline
            time.sleep(0.001)
    assert len(d.next(ChunkArrived).timeline.layer_pulled_ms) == LAYERS


@pytest.mark.parametrize(
    ("overlap", "gate"), [(types.OVERLAP_CHUNK, 0), (types.OVERLAP_NONE, 1)], ids=["chunk", "none"]
)
def test_less_overlap_only_starts_later(p, d, overlap, gate):
    d.apply([begin(), p.order(FIRST, SECOND, overlap=overlap)])
    for piece in (FIRST, SECOND):
        p.apply([Grant("l", "secret", piece)])
        for layer in range(LAYERS):
            time.sleep(0.02)
            p.publisher.layer_computed(layer)
        p.publisher.finish_step()

    timelines = [d.next(ChunkArrived).timeline for _ in range(2)]
    assert timelines[0].pull_start_ms >= timelines[gate].layer_computed_ms[-1]
    assert d.contents(LOCAL) == p.contents(REMOTE)


@pytest.mark.parametrize("layer", range(LAYERS))
def test_a_cut_keeps_whole_chunks_and_the_next_attempt_brings_the_rest(p, d, worker, proxy, layer):
    def cut(passing):
        if (passing.read.chunk.start_token, passing.index) == (8, layer):
            raise Cut

    proxy.rule = cut
    p.compute(FIRST, SECOND)
    d.apply([begin(), p.order(FIRST, SECOND, via=proxy.address)])
    assert d.next(PullFailed).failure.reason == types.FAILURE_REASON_LINK_FAILED

    other, whole = worker(), chunk(0, 14, [0, 1, 2, 3])
    other.compute(whole)
    d.apply([other.order(whole, attempt=2), p.order(SECOND)])
    assert d.next(Settled).arrived_tokens == 14
    assert d.contents(LOCAL[:2]) == p.contents(REMOTE[:2])
    assert d.contents(LOCAL[2:]) == other.contents([2, 3])


def test_a_stop_interrupts_a_blocked_read_and_names_the_missing_blocks(p, d):
    p.compute(FIRST)
    p.apply([Grant("l", "secret", SECOND)])
    d.apply([begin(), p.order(FIRST, SECOND, silence_timeout=600)])
    d.next(ChunkArrived)
    d.apply([Stop("t")])
    assert d.next(Settled) == Settled("t", "r", 8, LOCAL[2:])


def test_a_lease_that_ends_before_the_last_byte_lands_voids_the_chunk(p, d, proxy):
    proxy.rule = lambda passing: passing.index == LAYERS - 1 and p.apply([Revoke("l")])
    p.compute(FIRST)
    d.apply([begin(), p.order(FIRST, via=proxy.address)])
    assert d.next(PullFailed).failure.reason == types.FAILURE_REASON_LEASE_LAPSED
    d.apply([Stop("t")])
    assert d.next(Settled).arrived_tokens == 0


def test_one_bad_instruction_does_not_lose_a_revocation(p, d):
    p.compute(FIRST)
    p.apply([Order(None, 1), Revoke("l")])
    d.apply([begin(), p.order(FIRST)])
    assert "has ended" in d.next(PullFailed).failure.detail


def test_a_checksum_catches_one_flipped_bit(p, d, proxy):
    def flip(passing):
        passing.data[77] ^= passing.index == 1

    proxy.rule = flip
    p.compute(FIRST)
    d.apply([begin(), p.order(FIRST, via=proxy.address, checksum=True)])
    assert d.next(PullFailed).failure.reason == types.FAILURE_REASON_CHECKSUM_MISMATCH


def test_a_silent_peer_fails_the_attempt(p, d, proxy):
    thaw = threading.Event()
    proxy.rule = lambda _: thaw.wait()
    p.compute(FIRST)
    d.apply([begin(), p.order(FIRST, via=proxy.address, silence_timeout=0.2)])
    assert "silent for 0.2 s" in d.next(PullFailed).failure.detail
    thaw.set()


@pytest.mark.slow
def test_a_prefill_slower_than_the_silence_timeout_lives_and_shows_progress(p, d):
    p.apply([Grant("l", "secret", FIRST)])
    d.apply([begin(), p.order(FIRST, silence_timeout=2, overlap=types.OVERLAP_CHUNK)])
    for layer in range(LAYERS - 1):
        time.sleep(1.5)
        p.publisher.layer_computed(layer)
    d.next(Progress)
    p.publisher.finish_step()
    assert d.next(ChunkArrived).timeline.end_token == 8


@pytest.mark.slow
def test_a_read_may_come_a_long_step_before_its_grant(p, d):
    d.apply([begin(), p.order(FIRST, silence_timeout=1)])
    time.sleep(2)
    p.compute(FIRST)
    assert d.next(ChunkArrived).timeline.end_token == 8


def test_a_name_that_has_only_an_ipv6_address_is_reached(worker, monkeypatch):
    p, d, look_up = worker(host="::1"), worker(), socket.getaddrinfo
    monkeypatch.setattr("socket.getaddrinfo", lambda _, *rest, **kw: look_up("::1", *rest, **kw))
    whole = chunk(0, 4, [1])
    p.compute(whole)
    order = p.order(whole)
    order.order.ranks[0].address = order.order.ranks[0].address.replace("[::1]", "localhost")
    d.apply([Begin("t", "r", [types.BlockRun(block_ids=[2])], 0, 4), order])
    assert d.next(Settled).arrived_tokens == 4
    assert d.contents([2]) == p.contents([1])


def test_more_segments_than_one_call_takes_over_ipv6(worker):
    p, d = worker(host="::1", blocks=6000, block_bytes=64), worker(blocks=6000, block_bytes=64)
    remote, local = list(range(0, 6000, 2)), list(range(5999, 0, -2))
    whole = chunk(0, 12000, remote)
    p.compute(whole)
    d.apply([Begin("t", "r", [types.BlockRun(block_ids=local)], 0, 12000), p.order(whole)])
    assert d.next(Settled).arrived_tokens == 12000
    assert d.contents(local) == p.contents(remote)
