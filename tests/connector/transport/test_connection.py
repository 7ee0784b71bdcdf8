"""Large payloads, which are sent by reference and received with a low-water mark."""

import contextlib
import fcntl
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.v1.kv_pb2 import Layer
from kvrelay_connector.transport.connection import Connection

KIB = 1 << 10


@pytest.fixture
def ends():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        near = Connection(socket.create_connection(listener.getsockname()))
        far = Connection(listener.accept()[0])
    with contextlib.closing(near), contextlib.closing(far):
        far.set_silence_timeout(30)
        yield near, far


def scattered(sizes):
    """Views of one buffer that start on no page."""
    memory, start, views = memoryview(bytearray(random.randbytes(sum(sizes) * 2))), 0, []
    for size in sizes:
        views.append(memory[start + 3 : start + 3 + size])
        start += 2 * size
    return views


def without_large_pipes(*_):
    raise PermissionError


@pytest.mark.parametrize("pipes", [True, False])
@pytest.mark.parametrize("sizes", [[3000 * KIB], [17 * KIB + 1] * 130, [5, 1024 * KIB, 700 * KIB]])
def test_every_byte_arrives_in_its_place(ends, monkeypatch, sizes, pipes):
    sender, receiver = ends
    if not pipes:
        monkeypatch.setattr(fcntl, "fcntl", without_large_pipes)
    payload, target = scattered(sizes), scattered(sizes[::-1])
    with ThreadPoolExecutor(1) as thread:
        sent = thread.submit(sender.send_zero_copy, Layer(index=1), payload)
        assert receiver.receive(Layer).index == 1
        receiver.receive_into(target)
        sent.result()

    assert b"".join(target) == b"".join(payload)
    assert bool(sender._splicer) == pipes
    # With the mark left up, the next frame would wait for bytes that never come.
    assert receiver.socket.getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT) == 1


def test_a_zero_copy_send_to_a_peer_that_leaves_fails(ends):
    sender, receiver = ends
    with ThreadPoolExecutor(1) as thread:
        sent = thread.submit(
            sender.send_zero_copy, Layer(), [memoryview(bytearray(1024 * KIB))] * 256
        )
        receiver.receive(Layer)
        receiver.close()
        with pytest.raises(ConnectionError):
            sent.result()
