"""NIXL cannot cancel a read, and yet none may write to blocks that were given back."""

import contextlib
import os
import signal
import threading
import time
from unittest import mock

import psutil
import pytest

from kvrelay.v1 import types_pb2 as types
from kvrelay.v1.connector_pb2 import PullFailed
from kvrelay_connector.state.messages import Progress, Settled, Stop
from kvrelay_connector.transport.nixl.agent import may_use_rdma
from tests.connector.transport.nixl.distant import LARGE, WHOLE, Distant
from tests.connector.transport.nixl.reads import pull, sockets
from tests.engines.processes import eventually

pytestmark = pytest.mark.slow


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
    d.apply([Stop("t"), Stop("patient")])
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


def wait_for_reads(d):
    def under_way():
        assert d._reader.transport("nixl")._sources.agent()._unfinished

    eventually(under_way, interval=0.005)


def test_a_stopped_pull_keeps_its_blocks_until_its_reads_end_and_outlives_another_fence(
    worker, distant
):
    d = worker(**LARGE)
    assert_serves(distant, d)
    sources, agent = (
        d._reader.transport("nixl")._sources,
        d._reader.transport("nixl")._sources.agent(),
    )

    frozen = distant.freeze_at_next_layer()
    pull(d, distant, WHOLE, into=[1, 2], silence_timeout=600)
    assert frozen.wait(30)
    wait_for_reads(d)
    sources.fence(agent, culprit=mock.Mock(failures=0))  # As if another peer had stalled.
    wait_for_reads(d)
    os.kill(distant.process.pid, signal.SIGCONT)
    assert d.next(Settled).arrived_tokens == 8
    assert all(layer[[1, 2]].eq(7).all() for layer in d.blocks)

    frozen = distant.freeze_at_next_layer()
    pull(d, distant, WHOLE, into=[1, 2], silence_timeout=600)
    assert frozen.wait(30)
    wait_for_reads(d)
    d.apply([Stop("t")])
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
    wait_for_reads(d)
    distant.process.kill()
    assert d.next(PullFailed).failure.reason == types.FAILURE_REASON_LINK_FAILED

    healthy.compute(WHOLE)
    d.apply([healthy.order(WHOLE, transport="nixl", attempt=2)])
    assert d.next(Settled).arrived_tokens == 8
    assert d.contents([1, 2]) == healthy.contents([2, 0])


@pytest.fixture
def registration(d, monkeypatch):
    """Holds up the making of `d`'s agents until its `over` is set, as a large cache would."""
    sources, over = d._reader.transport("nixl")._sources, threading.Event()
    make = sources._new_agent
    slow = mock.Mock(side_effect=lambda: over.wait(60) and make(), over=over)
    monkeypatch.setattr(sources, "_new_agent", slow)
    yield slow
    over.set()


def test_reads_that_wait_for_a_slow_registration_show_progress_and_can_be_stopped(
    p, d, registration
):
    p.compute(WHOLE)
    pull(d, p, WHOLE, into=[1, 2], transfer_id="kept")
    pull(d, p, WHOLE, into=[3, 4], transfer_id="stopped")
    moving = set()
    while len(moving) < 2:
        moving.add(d.next(Progress).transfer_id)
    d.apply([Stop("stopped")])
    assert d.next(Settled).transfer_id == "stopped"

    registration.over.set()
    assert d.next(Settled).arrived_tokens == 8
    assert d.contents([1, 2]) == p.contents([2, 0])
    assert registration.call_count == 1


def test_a_read_that_gives_up_on_a_registration_does_not_start_it_again(
    p, d, registration, monkeypatch
):
    p.compute(WHOLE)
    with monkeypatch.context() as patch:
        patch.setattr("kvrelay_connector.transport.nixl.sources._REGISTRATION_SECONDS", 0)
        pull(d, p, WHOLE, into=[1, 2])
        assert "registering the KV cache takes over" in d.next(PullFailed).failure.detail

    d.apply([p.order(WHOLE, transport="nixl", attempt=2)])
    registration.over.set()
    assert d.next(Settled).arrived_tokens == 8
    assert registration.call_count == 1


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
