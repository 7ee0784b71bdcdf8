"""A relay for KV connections that understands the frames, so a test can strike at one layer."""

import contextlib
import socket
import struct
import threading
from dataclasses import dataclass

from kvrelay.v1.kv_pb2 import Read, ReaderFrame, SourceFrame
from kvrelay_connector.transport.connection import padding
from kvrelay_core.address import Address


class Cut(ConnectionError):
    """Raised by a rule to close the connection halfway through the layer."""


@dataclass
class Passing:
    """One layer on its way to the reader. A rule may change `data`, block, or raise Cut.

    In a one-sided read only the word that the layer is ready comes this way, and `data` is empty.
    """

    read: Read
    index: int
    data: bytearray


class KvProxy:
    def __init__(self, target, port=0):
        self.rule = None
        self.connections = 0
        self.open_connections = set()
        self.waiting = threading.Event()
        self._target = target
        self._listener = socket.create_server(("127.0.0.1", port))
        self.address = Address(*self._listener.getsockname())
        _spawn(self._accept)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        while True:
            reader, _ = self._listener.accept()
            self.connections += 1
            _spawn(self._relay, reader)

    def _relay(self, reader):
        with reader, socket.create_connection((self._target.host, self._target.port)) as source:
            for sock in (reader, source):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            read = Read()
            _spawn(self._upstream, reader, source, read)
            self.open_connections.add(reader)
            try:
                self._downstream(source, reader, read)
            finally:
                self.open_connections.remove(reader)
                reader.shutdown(socket.SHUT_RDWR)

    def _upstream(self, reader, source, read):
        try:
            while True:
                raw, frame = _frame(reader, ReaderFrame)
                if frame.HasField("read"):
                    read.CopyFrom(frame.read)
                source.sendall(raw)
        finally:
            source.shutdown(socket.SHUT_RDWR)

    def _downstream(self, source, reader, read):
        while True:
            raw, frame = _frame(source, SourceFrame)
            if frame.HasField("waiting"):
                self.waiting.set()
            size = 0 if read.one_sided else frame.layer.size
            layer = Passing(read, frame.layer.index, _exactly(source, size))
            try:
                if frame.HasField("layer") and (rule := self.rule):
                    rule(layer)
            except Cut:
                reader.sendall(raw + layer.data[: len(layer.data) // 2])
                return
            reader.sendall(raw + layer.data)


def _spawn(function, *args):
    def run():
        with contextlib.suppress(OSError):
            function(*args)

    threading.Thread(target=run, daemon=True).start()


def _exactly(sock, size):
    data = bytearray(sock.recv(size, socket.MSG_WAITALL) if size else b"")
    if len(data) < size:
        raise ConnectionError
    return data


def _frame(sock, kind):
    header = _exactly(sock, 4)
    (length,) = struct.unpack("!I", header)
    rest = _exactly(sock, length + padding(length))
    return header + rest, kind.FromString(bytes(rest[:length]))
