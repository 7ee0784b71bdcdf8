"""The prefill worker's end of the TCP transport: a thread per reader, asleep between layers."""

import contextlib
import logging
import socket
import ssl
import threading
import time

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1.kv_pb2 import Layer, Read, ReaderFrame, SourceFrame, Waiting
from kvrelay.v1.types_pb2 import FAILURE_REASON_LEASE_LAPSED, FAILURE_REASON_LINK_FAILED, Failure
from kvrelay_connector.errors import ReadError
from kvrelay_connector.layout import KvMemory, segments_by_layer
from kvrelay_connector.transport import checksum
from kvrelay_connector.transport.connection import Connection, ProtocolError, wrap
from kvrelay_connector.worker.exports import Reading
from kvrelay_connector.worker.publisher import Publisher
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.timing import seconds

logger = logging.getLogger("vllm.kvrelay")

MAX_CONNECTIONS = 1024
_HELLO_BYTES = 4096
_HELLO_SECONDS = 5.0


class TcpSource:
    def __init__(
        self,
        listener: socket.socket,
        memory: KvMemory,
        publisher: Publisher,
        credentials: ClusterCredentials,
    ) -> None:
        self._listener = listener
        self._memory = memory
        self._publisher = publisher
        self._token = credentials.token
        self._tls = credentials.tls.server_context() if credentials.tls else None
        self._connections: set[Connection] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="kvrelay-accept", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for connection in self._connections.copy():
            connection.interrupt()

    def _accept(self) -> None:
        while not self._closed.is_set():
            try:
                self._start(self._listener.accept()[0])
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads.
                if not self._closed.wait(0.1):
                    logger.warning("Cannot accept a KV connection: %s", error)

    def _start(self, sock: socket.socket) -> None:
        if len(self._connections) >= MAX_CONNECTIONS:
            sock.close()
            return
        if self._tls:
            sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        connection = wrap(sock)
        self._connections.add(connection)
        try:
            threading.Thread(
                target=self._serve, args=[connection], name="kvrelay-source", daemon=True
            ).start()
        except RuntimeError:
            self._drop(connection)
            raise

    def _serve(self, connection: Connection) -> None:
        # After the hello it is the reader that keeps time and reports failures. On a slow link
        # it may be silent for long, draining what this end has already sent.
        with contextlib.suppress(OSError, RuntimeError):
            try:
                self._greet(connection)
                while True:
                    self._send_chunk(connection, _expect(connection, "read").read)
            except ReadError as error:
                connection.send(SourceFrame(failure=error.failure))
            except ProtocolError as error:
                logger.warning("Refused a KV connection: %s", error)
                failure = Failure(reason=FAILURE_REASON_LINK_FAILED, detail=str(error))
                connection.send(SourceFrame(failure=failure))
        self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        self._connections.discard(connection)
        connection.close()

    def _greet(self, connection: Connection) -> None:
        # In all, and not per byte: a stranger must not keep its place by trickling.
        deadline = threading.Timer(_HELLO_SECONDS, connection.interrupt)
        deadline.start()
        try:
            if isinstance(connection.socket, ssl.SSLSocket):
                connection.socket.do_handshake()
            frame = connection.receive(ReaderFrame, _HELLO_BYTES)
        finally:
            deadline.cancel()
        if (version := frame.hello.protocol_version) != PROTOCOL_VERSION:
            raise ProtocolError(f"expected a hello of protocol {PROTOCOL_VERSION}, not {version}")
        if not self._token.admits(frame.hello.cluster_token):
            raise ProtocolError("the cluster token is missing or wrong")

    def _send_chunk(self, connection: Connection, read: Read) -> None:
        patience = min(max(seconds(read.silence_timeout), 0.1), 60)
        reading = self._open(connection, read, patience)
        crc = 0
        for index, segments in enumerate(segments_by_layer(self._memory, reading.block_ids)):
            while not self._publisher.wait_for_layer(reading, index, patience / 4):
                self._keep_alive(connection)
            size = sum(map(len, segments))
            connection.send(SourceFrame(layer=Layer(index=index, size=size)), segments)
            if read.checksum:
                crc = checksum.extend(crc, segments)
        _expect(connection, "confirm")
        receipt = self._publisher.confirm(reading)
        receipt.crc32 = crc
        connection.send(SourceFrame(receipt=receipt))

    def _open(self, connection: Connection, read: Read, patience: float) -> Reading:
        """An announcement leaves the scheduler before its step reaches this worker."""
        deadline = time.monotonic() + patience
        while (reading := self._publisher.open(read, patience / 4)) is None:
            if time.monotonic() > deadline:
                raise ReadError(FAILURE_REASON_LEASE_LAPSED, "no lease covers that chunk")
            self._keep_alive(connection)
        return reading

    def _keep_alive(self, connection: Connection) -> None:
        waiting = Waiting(layers_computed=self._publisher.layers_computed)
        connection.send(SourceFrame(waiting=waiting))


def _expect(connection: Connection, kind: str) -> ReaderFrame:
    frame = connection.receive(ReaderFrame)
    if frame.WhichOneof("kind") != kind:
        raise ProtocolError(f"expected {kind}, not {frame.WhichOneof('kind')}")
    return frame
