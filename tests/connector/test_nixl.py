"""Worker halves that read each other through real NIXL, on loopback."""

import contextlib
import multiprocessing
import os
import signal
import sys
import threading
import time
from unittest import mock

import psutil
import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import ChunkArrived, Command, Disconnect, PullFailed, Warm
from kvrelay_connector.messages import Grant, Revoke, Settled, Stop
from kvrelay_connector.routes import topology_of
from kvrelay_connector.transport import offer
from kvrelay_connector.transport.messenger import Messenger
from kvrelay_connector.transport.nixl.agent import may_use_rdma
from kvrelay_core.credentials import ClusterCredentials, Token
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError
from tests.certificates import issue_certificates
from tests.connector.dense import dense_map
from tests.connector.workers import BLOCK_SIZE, LAYERS, Worker, chunk, load
from tests.engines.processes import eventually
from tests.kv_proxy import Cut, KvProxy

pytestmark = pytest.mark.slow

REMOTE, LOCAL = [9, 2, 3, 12], [5, 6, 1, 15]
FIRST, SECOND = chunk(0, 8, REMOTE[:2]), chunk(8, 16, REMOTE[2:])


@pytest.fixture(autouse=True)
def over_tcp(monkeypatch):
    """Through shared memory a read is over when its call returns, which hides every race."""
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)


@pytest.fixture
def p(worker):
    return worker(transport="nixl")


@pytest.fixture
def d(worker):
    return worker(transport="nixl")


def pull(d, p, *chunks, transfer_id="t", into=LOCAL, **fields):
    order = p.order(*chunks, transport="nixl", transfer_id=transfer_id, **fields)
    d.follow([load(into, transfer_id), order])


def sockets(status):
    return [c for c in psutil.Process().net_connections() if c.status == status]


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
    p.follow([Grant("l", "secret", FIRST)])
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
    proxy.rule = lambda passing: passing.index == LAYERS - 1 and p.follow([Revoke("l")])
    p.compute(FIRST)
    pull(d, p, FIRST, via=proxy.address)
    assert d.next(PullFailed).failure.reason == types.FAILURE_REASON_LEASE_LAPSED
    d.follow([Stop("t")])
    assert d.next(Settled).arrived_tokens == 0


def test_a_checksum_catches_a_read_from_the_wrong_place(p, d):
    allocations = p._agent.exposure.allocations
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

    d.follow([p.order(FIRST, SECOND, attempt=2, transport="tcp")])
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
    assert not stranger._reader._nixl._sources._by_peer
    assert member.next(Settled).arrived_tokens == 16
    assert member.contents(LOCAL) == p.contents(REMOTE)


def test_with_a_loopback_listener_ucx_listens_nowhere_else(worker):
    before = sockets(psutil.CONN_LISTEN)
    worker(transport="nixl")
    hosts = [c.laddr.ip for c in sockets(psutil.CONN_LISTEN) if c not in before]
    assert len(hosts) > 1 and set(hosts) <= {"127.0.0.1", "::1"}


# A source in a process of its own, which can be frozen and killed.

# A layer of these is more than the kernel's buffers hold, so a peer's answer gets stuck in them.
LARGE = {"transport": "nixl", "blocks": 4, "block_bytes": 4 << 20}
WHOLE = chunk(0, 8, [2, 0])


def serve(pipe):
    p = Worker(**LARGE)
    for layer in p.blocks:
        layer.fill_(7)
    p.compute(WHOLE)
    pipe.send(p.address)
    pipe.recv()


class Distant:
    order = Worker.order

    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=[theirs], daemon=True)
        self.process.start()
        theirs.close()
        self.proxy = KvProxy(self._pipe.recv())
        self.address = self.proxy.address

    def freeze_at_next_layer(self, reads=1):
        """The reader still hears that the layer is ready, and starts reads that cannot end."""
        frozen = threading.Event()

        def stopped():
            threads = psutil.Process(self.process.pid).threads()
            assert {psutil.Process(t.id).status() for t in threads} == {psutil.STATUS_STOPPED}

        def freeze():
            self.proxy.rule = None
            os.kill(self.process.pid, signal.SIGSTOP)
            eventually(stopped, interval=0.005)
            frozen.set()

        barrier = threading.Barrier(reads, freeze, timeout=30)
        self.proxy.rule = lambda _: barrier.wait()
        return frozen

    def close(self):
        self.process.kill()
        self.process.join()
        self.proxy.close()


@pytest.fixture
def distant():
    with contextlib.closing(Distant()) as source:
        yield source


def assert_serves(distant, d):
    for layer in d.blocks:
        layer[[0, 3]] = 0
    pull(d, distant, WHOLE, transfer_id="whole", into=[0, 3])
    assert d.next(Settled).arrived_tokens == 8
    assert all(layer[[0, 3]].eq(7).all() for layer in d.blocks)


@pytest.mark.parametrize("rdma", [False, True], ids=["parked", "destroyed"])
def test_blocks_that_were_given_back_stay_untouched_when_a_frozen_source_wakes(
    worker, distant, monkeypatch, rdma
):
    monkeypatch.setattr("kvrelay_connector.transport.nixl.agent.may_use_rdma", lambda **_: rdma)
    d, healthy = (worker(**LARGE) for _ in range(2))
    healthy.compute(WHOLE)
    assert_serves(distant, d)
    listeners = sockets(psutil.CONN_LISTEN)
    distant.freeze_at_next_layer(reads=2)
    pull(d, distant, WHOLE, into=[1, 2], silence_timeout=2)
    pull(d, distant, WHOLE, into=[1, 2], silence_timeout=600, transfer_id="patient")
    details = {f.transfer_id: f.failure.detail for f in (d.next(PullFailed), d.next(PullFailed))}
    assert "silent for 2 s" in details["t"] and "another read" in details["patient"]
    d.follow([Stop("t"), Stop("patient")])
    assert [d.next(Settled).arrived_tokens for _ in details] == [0, 0]
    assert (len(sockets(psutil.CONN_LISTEN)) < len(listeners)) == rdma

    given_back = d.contents([1, 2])
    os.kill(distant.process.pid, signal.SIGCONT)
    for _ in range(5):  # It is other reads that would let the old ones land.
        pull(d, healthy, WHOLE, into=[0, 3])
        assert d.next(Settled).arrived_tokens == 8
    assert d.contents([0, 3]) == healthy.contents([2, 0])
    assert d.contents([1, 2]) == given_back

    if not rdma:
        assert_serves(distant, d)
        assert len(sockets(psutil.CONN_LISTEN)) == len(listeners), "the old agent is still open"
        assert_serves(distant, d)
        assert d.contents([1, 2]) == given_back


def test_a_stopped_pull_keeps_its_blocks_until_its_reads_end_and_outlives_another_fence(
    worker, distant
):
    d = worker(**LARGE)
    assert_serves(distant, d)
    sources, agent = d._reader._nixl._sources, d._reader._nixl._sources.agent()

    def under_way():
        assert sources.agent()._unfinished

    frozen = distant.freeze_at_next_layer()
    pull(d, distant, WHOLE, into=[1, 2], silence_timeout=600)
    assert frozen.wait(30)
    eventually(under_way, interval=0.005)
    sources.fence(agent, culprit=mock.Mock(failures=0))  # As if another peer had stalled.
    eventually(under_way, interval=0.005)
    os.kill(distant.process.pid, signal.SIGCONT)
    assert d.next(Settled).arrived_tokens == 8
    assert all(layer[[1, 2]].eq(7).all() for layer in d.blocks)

    frozen = distant.freeze_at_next_layer()
    pull(d, distant, WHOLE, into=[1, 2], silence_timeout=600)
    assert frozen.wait(30)
    eventually(under_way, interval=0.005)
    d.follow([Stop("t")])
    time.sleep(0.2)
    assert not any(isinstance(result, Settled) for result in d.puller.take_results())
    distant.process.kill()
    assert d.next(Settled).arrived_tokens == 0


def test_a_source_that_dies_fails_its_reads_at_once_and_others_are_still_read(worker, distant):
    d, healthy = (worker(**LARGE) for _ in range(2))
    assert_serves(distant, d)
    frozen = distant.freeze_at_next_layer()
    pull(d, distant, WHOLE, into=[1, 2], silence_timeout=600)
    assert frozen.wait(30)
    time.sleep(0.05)
    distant.process.kill()
    assert d.next(PullFailed).failure.reason == types.FAILURE_REASON_LINK_FAILED

    healthy.compute(WHOLE)
    d.follow([healthy.order(WHOLE, transport="nixl", attempt=2)])
    assert d.next(Settled).arrived_tokens == 8
    assert d.contents([1, 2]) == healthy.contents([2, 0])


@pytest.mark.parametrize(
    ("means", "devices", "loopback", "expected"),
    [
        ("all", None, False, True),
        ("all", None, True, False),
        ("all", "mlx5_0:1", True, True),
        ("all", "lo", False, False),
        ("tcp,cuda", None, False, False),
        ("rc,tcp", None, False, True),
        ("^tcp", None, False, True),
    ],
)
def test_rdma_is_assumed_unless_ruled_out(
    monkeypatch, tmp_path, means, devices, loopback, expected
):
    monkeypatch.setattr("kvrelay_connector.transport.nixl.agent._RDMA_DEVICES", tmp_path)
    monkeypatch.setenv("UCX_TLS", means)
    if devices:
        monkeypatch.setenv("UCX_NET_DEVICES", devices)
    assert not may_use_rdma(loopback=loopback)
    (tmp_path / "mlx5_0").mkdir()
    assert may_use_rdma(loopback=loopback) == expected


# Warm and Disconnect, with no step to carry them.


@pytest.mark.parametrize(("transport", "connections"), [("tcp", 1), ("nixl", 2)])
def test_warming_opens_all_that_a_read_needs_and_disconnecting_drops_it(
    p, d, proxy, transport, connections
):
    topology = topology_of([dense_map(LAYERS, BLOCK_SIZE, 1000).description])
    ranks = [types.Rank(address=str(d.address))]
    engine = types.Engine(incarnation="life", ranks=ranks, topology=topology)
    ranks = [types.Rank(address=str(proxy.address))]
    warm = Warm(incarnation="life", ranks=ranks, topology=topology, transport=transport)
    p.compute(FIRST, SECOND)

    def are_open(count):
        assert len(proxy.open_connections) == count

    with contextlib.closing(Messenger(engine, ClusterCredentials())) as messenger:
        for _ in range(2):  # An incarnation comes back if its sidecar only lost touch.
            messenger.deliver(Command(warm=warm))
            eventually(lambda: are_open(connections), interval=0.01)
            warmed = {c.laddr for c in sockets(psutil.CONN_ESTABLISHED)}
            d.follow([load(LOCAL), p.order(FIRST, SECOND, via=proxy.address, transport=transport)])
            assert d.next(Settled).arrived_tokens == 16
            assert {c.laddr for c in sockets(psutil.CONN_ESTABLISHED)} <= warmed

            messenger.deliver(Command(disconnect=Disconnect(incarnation="life")))
            eventually(lambda: are_open(0), interval=0.01)
            assert transport == "tcp" or not d._reader._nixl._sources.agent()._known


# Start-up.


def test_a_missing_nixl_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl._bindings", None)
    offer.check(ConnectorConfig(), ClusterCredentials())
    with pytest.raises(SetupError, match=r"install kvrelay\[nixl\]"):
        offer.check(ConnectorConfig(transport="nixl"), ClusterCredentials())


def test_no_credential_makes_a_public_nixl_safe(tmp_path):
    public = {"transport": "nixl", "kv_listen": "0.0.0.0:0"}
    causes = {
        "no token covers it": ClusterCredentials(Token("secret")),
        "mutual TLS does not cover it": ClusterCredentials(tls=issue_certificates(tmp_path)),
    }
    for cause, credentials in causes.items():
        with pytest.raises(SetupError, match=f"{cause}: pass --insecure"):
            offer.check(ConnectorConfig(**public), credentials)
        offer.check(ConnectorConfig(**public, insecure=True), credentials)


def test_a_device_that_ucx_lacks_stops_start_up(worker, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "absent0")
    with pytest.raises(SetupError, match="check UCX_NET_DEVICES"):
        worker(transport="nixl")
