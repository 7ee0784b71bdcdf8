"""What the KV listener refuses. After each refusal it must still serve."""

import contextlib
import socket
import struct

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvrelay.v1.connector_pb2 import PullFailed
from kvrelay.v1.kv_pb2 import Confirm, Hello, ReaderFrame, SourceFrame
from kvrelay_connector.state.messages import Begin, Grant, Revoke, Settled, Stop
from kvrelay_connector.transport.connection import KV_PROTOCOL_VERSION, encode, padding
from kvrelay_connector.transport.listener import open_listener
from kvrelay_core.credentials import ClusterCredentials, Token
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError
from tests.certificates import issue_certificates
from tests.connector.workers import chunk

MINE, THEIRS = chunk(0, 8, [1, 2]), chunk(0, 8, [3, 4])


def framed(**kind):
    return encode(ReaderFrame(**kind))


HELLO = framed(hello=Hello(protocol_version=KV_PROTOCOL_VERSION))


def grant_both(p):
    p.apply([Grant("l", "secret", MINE), Grant("other", "other secret", THEIRS)])
    p.publisher.finish_step()


def assert_serves(p, d):
    d.apply([Begin("t", "r", chunk(0, 8, [5, 6]).blocks, 0, 8), p.order(MINE)])
    assert d.next(Settled).arrived_tokens == 8
    assert d.contents([5, 6]) == p.contents([1, 2])


def refusal(d, order):
    before = d.contents([5, 6])
    d.apply([Begin("t", "r", chunk(0, 8, [5, 6]).blocks, 0, 8), order])
    detail = d.next(PullFailed).failure.detail
    d.apply([Stop("t")])
    assert d.next(Settled).arrived_tokens == 0
    assert d.contents([5, 6]) == before
    return detail


def answer(p, data):
    """All that the listener says to `data`."""
    received = b""
    with socket.create_connection((p.address.host, p.address.port), 30) as sock:
        sock.sendall(data)
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_WR)
        with contextlib.suppress(ConnectionResetError):
            while more := sock.recv(1 << 16):
                received += more
    return SourceFrame.FromString(received[4 : 4 + int.from_bytes(received[:4])])


@pytest.mark.parametrize(
    ("wanted", "fields", "cause"),
    [
        (THEIRS, {}, "does not cover those blocks"),
        (THEIRS, {"lease_id": "other"}, "not this lease's"),
        (chunk(0, 8, [1, 10**9]), {}, "does not cover those blocks"),
        (MINE, {"read_token": ""}, "no token"),
        (MINE, {"incarnation": "earlier"}, "restarted"),
        (MINE, {"lease_id": "ended"}, "has ended"),
    ],
)
def test_a_token_opens_its_own_blocks_and_no_others(p, d, wanted, fields, cause):
    grant_both(p)
    p.apply([Grant("ended", "secret", MINE), Revoke("ended")])
    assert cause in refusal(d, p.order(wanted, **fields))
    assert_serves(p, d)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GET ", "over the limit of 4096"),
        (HELLO + b"\xff\xff\xff\xff", "over the limit of 16777216"),
        (HELLO + b"\0\0\0\2\xff\xff" + bytes(58), "not valid"),
        (HELLO + framed(confirm=Confirm()), "expected read, not confirm"),
        (framed(hello=Hello(protocol_version=99)), "not 99"),
    ],
)
def test_a_bad_frame_is_refused_with_its_cause(p, d, data, cause):
    grant_both(p)
    assert cause in answer(p, data).failure.detail
    assert_serves(p, d)


@settings(
    max_examples=60,
    deadline=None,
    derandomize=True,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(greeting=st.sampled_from([b"", HELLO]), body=st.binary(max_size=64), lie=st.integers(0, 3))
def test_no_bytes_get_kv_or_stop_the_listener(p, d, greeting, body, lie):
    grant_both(p)
    header = struct.pack("!I", len(body) + 32 * lie)
    frame = answer(p, greeting + header + body + bytes(padding(len(body))))
    assert frame.WhichOneof("kind") in (None, "failure")
    assert_serves(p, d)


def test_the_hello_has_the_version_that_released_connectors_insist_on():
    assert KV_PROTOCOL_VERSION == 1


def test_a_hello_that_never_ends_loses_its_place(p, monkeypatch):
    monkeypatch.setattr("kvrelay_connector.transport.acceptor._HELLO_SECONDS", 0.05)
    with socket.create_connection((p.address.host, p.address.port), 30) as sock:
        sock.sendall(HELLO[:-1])
        assert sock.recv(1) == b""


@pytest.mark.parametrize("offered", ["", "wrong"])
def test_the_cluster_token_is_checked(worker, offered):
    credentials = ClusterCredentials(Token("right"))
    p = worker(credentials=credentials)
    grant_both(p)
    stranger = worker(credentials=ClusterCredentials(Token(offered)))
    assert "cluster token is missing or wrong" in refusal(stranger, p.order(MINE))
    assert_serves(p, worker(credentials=credentials))


def test_mutual_tls_admits_members_only(worker, tmp_path):
    ours, theirs = issue_certificates(tmp_path / "ours"), issue_certificates(tmp_path / "theirs")
    p = worker(credentials=ClusterCredentials(tls=ours))
    grant_both(p)
    for tls in (None, type(ours)(theirs.cert, theirs.key, ours.ca)):
        assert refusal(worker(credentials=ClusterCredentials(tls=tls)), p.order(MINE))
    assert_serves(p, worker(credentials=ClusterCredentials(tls=ours)))


def test_a_public_listener_needs_a_credential():
    config = ConnectorConfig(kv_listen="0.0.0.0:0", kv_advertise="localhost:0")
    with pytest.raises(SetupError, match="no credential"):
        open_listener(config, ClusterCredentials(), rank=0)


def test_a_taken_port_stops_start_up(p):
    with pytest.raises(SetupError, match=f"cannot listen on {p.address}: Address already in use"):
        open_listener(ConnectorConfig(kv_listen=str(p.address)), ClusterCredentials(), rank=0)
