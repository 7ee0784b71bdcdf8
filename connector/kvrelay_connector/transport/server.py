"""A worker's KV listener: a thread per connection, for those who have the credentials."""

import contextlib
import logging
import socket
import ssl
import threading
from collections.abc import Callable

from kvrelay.v1 import PROTOCOL_VERSION
from kvrelay.v1.kv_pb2 import ReaderFrame, SourceFrame
from kvrelay.v1.types_pb2 import FAILURE_REASON_LINK_FAILED, Failure
from kvrelay_connector.errors import ReadError
from kvrelay_connector.transport.connection import Connection, ProtocolError, wrap
from kvrelay_core.credentials import ClusterCredentials

logger = logging.getLogger("vllm.kvrelay")

MAX_CONNECTIONS = 1024
_HELLO_BYTES = 4096
_HELLO_SECONDS = 5.0


class KvServer:
    def __init__(
        self,
        listener: socket.socket,
        credentials: ClusterCredentials,
        answer: Callable[[Connection, ReaderFrame], None],
    ) -> None:
        self._listener = listener
        self._answer = answer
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
                    self._answer(connection, connection.receive(ReaderFrame))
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
