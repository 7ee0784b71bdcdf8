"""Workers that read each other through real NIXL, on loopback."""

import contextlib
import time

import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkArrived, PullFailed
from kvrelay_connector.state.messages import Grant, Revoke, Settled, Stop
from kvrelay_core.credentials import ClusterCredentials, Token
from tests.certificates import issue_certificates
from tests.connector.transport.nixl.reads import FIRST, LOCAL, REMOTE, SECOND, pull
from tests.connector.workers import LAYERS
from tests.engines.processes import eventually
from tests.kv_proxy import Cut, KvProxy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("means", ["tcp", "sm,tcp"])
def test_only_the_named_blocks_move_and_not_over_the_kv_connection(worker, monkeypatch, means):
    monkeypatch.setenv("UCX_TLS", means)
    # Pieces then end both within blocks and between them.
    monkeypatch.setattr("kvrelay_connector.transport.nixl.pieces.PIECE_BYTES", 700)
    p, d = worker(transport="nixl"), worker(transport="nixl", blocks=20)
    untouched = [block for block in range(20) if block not in LOCAL]
    before, passed = d.contents(untouched), []
    p.compute(FIRST, SECOND)
    with contextlib.closing(KvProxy(p.address)) as proxy:
        proxy.rule = lambda passing: passed.append(passing.data)
        pull(d, p, FIRST, SECOND, via=proxy.address, checksum=True)
        assert d.next(Settled).arrived_tokens == 16

    assert d.contents(LOCAL) == p.contents(REMOTE)
    assert d.contents(untouched) == before
    assert d.next(ChunkArrived).bytes_pulled == LAYERS * 2000
    assert passed == [b""] * (2 * LAYERS)


def test_each_layer_moves_once_it_is_computed_and_before_the_next_is(p, d):
    p.apply([Grant("l", "secret", FIRST)])
    pull(d, p, FIRST, into=LOCAL[:2])
    for index, layer in enumerate(p.blocks):
        time.sleep(0.02)
        layer.fill_(index)
        p.publisher.layer_computed(index)

        def arrived(index=index):
            assert d.contents(LOCAL[:2])[index] == bytes([index]) * 2000

        eventually(arrived, interval=0.005)
    assert len(d.next(ChunkArrived).timeline.layer_pulled_ms) == LAYERS


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"read_token": "guess"}, "not this lease's"), ({"incarnation": "earlier"}, "restarted")],
)
def test_a_refused_read_writes_nothing(p, d, fields, cause):
    before = d.contents(LOCAL)
    p.compute(FIRST)
    pull(d, p, FIRST, **fields)
    assert cause in d.next(PullFailed).failure.detail
    assert d.contents(LOCAL) == before


def test_a_lease_that_ends_before_the_last_byte_lands_voids_the_chunk(p, d, proxy):
    proxy.rule = lambda passing: passing.index == LAYERS - 1 and p.apply([Revoke("l")])
    p.compute(FIRST)
    pull(d, p, FIRST, via=proxy.address)
    assert d.next(PullFailed).failure.reason == types.FAILURE_REASON_LEASE_LAPSED
    d.apply([Stop("t")])
    assert d.next(Settled).arrived_tokens == 0


def test_a_checksum_catches_a_read_from_the_wrong_place(p, d):
    allocations = p._reader.transport("nixl").exposure.allocations
    allocations[1].CopyFrom(allocations[0])
    p.compute(FIRST)
    pull(d, p, FIRST, checksum=True)
    assert d.next(PullFailed).failure.reason == types.FAILURE_REASON_CHECKSUM_MISMATCH


def test_a_cut_keeps_whole_chunks_and_tcp_can_bring_the_rest(p, d, proxy):
    def cut(passing):
        if (passing.read.chunk.start_token, passing.index) == (8, 1):
            raise Cut

    proxy.rule = cut
    p.compute(FIRST, SECOND)
    pull(d, p, FIRST, SECOND, via=proxy.address)
    assert d.next(PullFailed).failure.reason == types.FAILURE_REASON_LINK_FAILED
    assert d.next(ChunkArrived).timeline.end_token == 8

    d.apply([p.order(FIRST, SECOND, attempt=2, transport="tcp")])
    assert d.next(ChunkArrived).timeline.start_token == 8
    assert d.contents(LOCAL) == p.contents(REMOTE)


def test_an_end_without_nixl_says_so(p, d, worker):
    for reader, source in [(d, worker()), (worker(), p)]:
        source.compute(FIRST)
        pull(reader, source, FIRST)
        assert "does not offer the transport 'nixl'" in reader.next(PullFailed).failure.detail


def test_where_the_memory_is_goes_only_to_members_and_works_under_tls(worker, tmp_path):
    tls = issue_certificates(tmp_path)
    p, member, stranger = (
        worker(transport="nixl", credentials=ClusterCredentials(Token(token), tls))
        for token in ("right", "right", "wrong")
    )
    p.compute(FIRST, SECOND)
    for d in (stranger, member):
        pull(d, p, FIRST, SECOND)
    stranger.next(PullFailed)
    assert not stranger._reader.transport("nixl")._sources._by_peer
    assert member.next(Settled).arrived_tokens == 16
    assert member.contents(LOCAL) == p.contents(REMOTE)
