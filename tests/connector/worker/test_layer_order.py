"""A layer that has no hook holds up no other, and earlier connectors still agree on the order."""

import queue

import pytest

from kvrelay.v1.connector_pb2 import ChunkArrived, PullFailed
from kvrelay.v1.kv_pb2 import Layer, SourceFrame
from kvrelay_connector.state.messages import Grant
from kvrelay_connector.worker.source import KvSource
from tests.connector.workers import chunk, load

REMOTE, LOCAL = [9, 2], [5, 6]
CHUNK = chunk(0, 8, REMOTE)


@pytest.fixture(params=["tcp", pytest.param("nixl", marks=pytest.mark.slow)])
def transport(request):
    return request.param


@pytest.fixture
def p(worker, transport):
    return worker(transport=transport)


@pytest.fixture
def d(worker, transport):
    return worker(transport=transport)


@pytest.fixture
def sent(p, d, proxy, transport):
    """Starts a read in a step whose first layer has no hook. It gives the layers as they pass."""

    def start():
        indices = queue.SimpleQueue()
        proxy.rule = lambda passing: indices.put(passing.index)
        p.apply([Grant("l", "secret", CHUNK)])
        for layer in (1, 2):
            p.publisher.layer_computed(layer)
        options = {"transport": transport, "checksum": True, "silence_timeout": 600}
        d.apply([load(LOCAL), p.order(CHUNK, via=proxy.address, **options)])
        return lambda count: [indices.get(timeout=30) for _ in range(count)]

    return start


def test_a_first_layer_without_a_hook_travels_last(p, d, sent):
    take = sent()
    assert take(2) == [1, 2]
    p.publisher.finish_step()
    assert take(1) == [0]

    pulled = d.next(ChunkArrived).timeline.layer_pulled_ms
    assert pulled[1] <= pulled[2] < pulled[0]
    assert d.contents(LOCAL) == p.contents(REMOTE)


def test_the_layer_order_holds_if_either_end_does_not_know_of_any_other(p, d, sent, monkeypatch):
    """An earlier reader never sets the field, and an earlier source never sees it."""
    serve = KvSource.serve

    def serve_without_the_field(source, connection, read):
        read.ClearField("any_order")
        serve(source, connection, read)

    monkeypatch.setattr(KvSource, "serve", serve_without_the_field)
    waited = queue.SimpleQueue()
    wait = p.publisher.wait_for_any
    monkeypatch.setattr(p.publisher, "wait_for_any", lambda *a: waited.put(a) or wait(*a))
    take = sent()
    waited.get(timeout=30)
    p.publisher.finish_step()

    assert take(3) == [0, 1, 2]
    d.next(ChunkArrived)
    assert d.contents(LOCAL) == p.contents(REMOTE)


@pytest.mark.parametrize("transport", ["tcp"])
@pytest.mark.parametrize("indices", [[1, 1], [3]])
def test_a_layer_that_comes_twice_or_unasked_fails_the_read(p, d, monkeypatch, indices):
    def serve(_source, connection, _read):
        for index in indices:
            frame = SourceFrame(layer=Layer(index=index, size=2000))
            connection.send(frame, [memoryview(bytes(2000))])

    monkeypatch.setattr(KvSource, "serve", serve)
    d.apply([load(LOCAL), p.order(CHUNK)])
    assert f"layer {indices[-1]} has been sent already, or" in d.next(PullFailed).failure.detail
