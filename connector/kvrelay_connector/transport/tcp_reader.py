"""The decode worker's end of the TCP transport."""

import select
import socket
import threading
import time

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1.kv_pb2 import Confirm, Hello, ReaderFrame, SourceFrame
from kvrelay.v1.types_pb2 import FAILURE_REASON_CHECKSUM_MISMATCH, FAILURE_REASON_LINK_FAILED
from kvrelay_connector.errors import ReadError
from kvrelay_connector.layout import KvMemory, segments_by_layer
from kvrelay_connector.transport import checksum
from kvrelay_connector.transport.base import Delivery, Fetch
from kvrelay_connector.transport.connection import Connection, ProtocolError, wrap
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.timing import seconds

_IDLE_PER_PEER = 16


class TcpReader:
    def __init__(self, memory: KvMemory, credentials: ClusterCredentials) -> None:
        self._memory = memory
        self._hello = Hello(
            protocol_version=PROTOCOL_VERSION, cluster_token=credentials.token.value
        )
        self._tls = credentials.tls.client_context() if credentials.tls else None
        self._idle = _IdleConnections()

    def read(self, fetch: Fetch) -> Delivery:
        connection = None
        try:
            connection = self._idle.take(fetch) or self._connect(fetch)
            connection.set_silence_timeout(seconds(fetch.read.silence_timeout))
            with fetch.interruptible(connection.interrupt):
                delivery = self._read(connection, fetch)
            if not fetch.cancelled:
                self._idle.put(fetch, connection)
                connection = None
            return delivery
        except OSError as error:
            detail = f"{fetch.address}: {error.strerror or error}"
            raise ReadError(FAILURE_REASON_LINK_FAILED, detail) from error
        finally:
            if connection:
                connection.close()

    def close(self) -> None:
        self._idle.close()

    def _connect(self, fetch: Fetch) -> Connection:
        peer = Address.parse(fetch.address)
        sock = socket.socket(peer.family)
        if self._tls:
            sock = self._tls.wrap_socket(sock, server_hostname=peer.host)
        connection = wrap(sock)
        try:
            sock.settimeout(seconds(fetch.read.silence_timeout))
            with fetch.interruptible(connection.interrupt):
                sock.connect((peer.host, peer.port))
                connection.send(ReaderFrame(hello=self._hello))
        except OSError:
            connection.close()
            raise
        return connection

    def _read(self, connection: Connection, fetch: Fetch) -> Delivery:
        connection.send(ReaderFrame(read=fetch.read))
        total, crc = 0, 0
        began: list[float] = []
        arrived: list[float] = []
        for index, segments in enumerate(segments_by_layer(self._memory, fetch.block_ids)):
            size = sum(map(len, segments))
            header = _expect(connection, fetch, "layer").layer
            if (header.index, header.size) != (index, size):
                raise ProtocolError(
                    f"expected {size} bytes of layer {index}, "
                    f"not {header.size} of layer {header.index}"
                )
            began.append(time.monotonic())
            connection.receive_into(segments, fetch.note_progress)
            arrived.append(time.monotonic())
            total += size
            if fetch.read.checksum:
                crc = checksum.extend(crc, segments)

        confirmed = time.monotonic()
        connection.send(ReaderFrame(confirm=Confirm()))
        receipt = _expect(connection, fetch, "receipt").receipt
        if receipt.crc32 != crc:
            detail = f"{fetch.address} sent CRC {receipt.crc32:08x}, and {crc:08x} arrived"
            raise ReadError(FAILURE_REASON_CHECKSUM_MISMATCH, detail)
        return Delivery(total, began[0], arrived, confirmed, receipt)


def _expect(connection: Connection, fetch: Fetch, kind: str) -> SourceFrame:
    layers_computed = None
    while (frame := connection.receive(SourceFrame)).HasField("waiting"):
        if layers_computed not in (None, frame.waiting.layers_computed):
            fetch.note_progress()
        layers_computed = frame.waiting.layers_computed
    if frame.HasField("failure"):
        raise ReadError(frame.failure.reason, f"{fetch.address}: {frame.failure.detail}")
    if frame.WhichOneof("kind") != kind:
        raise ProtocolError(f"expected {kind}, not {frame.WhichOneof('kind')}")
    return frame


class _IdleConnections:
    """Connections between reads, by peer. A restarted peer never gets its former life's."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_peer: dict[tuple[str, str], list[Connection]] = {}

    def take(self, fetch: Fetch) -> Connection | None:
        with self._lock:
            idle = self._by_peer.get(self._peer(fetch), [])
            _drop_dead(idle)
            if idle:
                return idle.pop()
            # Dialling is rare, and the moment to let go of peers that have gone.
            for connections in self._by_peer.values():
                _drop_dead(connections)
            self._by_peer = {peer: idle for peer, idle in self._by_peer.items() if idle}
            return None

    def put(self, fetch: Fetch, connection: Connection) -> None:
        with self._lock:
            idle = self._by_peer.setdefault(self._peer(fetch), [])
            idle.append(connection)
            if len(idle) > _IDLE_PER_PEER:
                idle.pop(0).close()

    def close(self) -> None:
        with self._lock:
            while self._by_peer:
                for connection in self._by_peer.popitem()[1]:
                    connection.close()

    @staticmethod
    def _peer(fetch: Fetch) -> tuple[str, str]:
        return fetch.address, fetch.read.incarnation


def _drop_dead(idle: list[Connection]) -> None:
    """A source says nothing between reads, so a readable connection is one that it has closed."""
    poll = select.poll()
    for connection in idle:
        poll.register(connection.socket, select.POLLIN)
    readable = {descriptor for descriptor, _ in poll.poll(0)}
    for connection in [c for c in idle if c.socket.fileno() in readable]:
        idle.remove(connection)
        connection.close()
