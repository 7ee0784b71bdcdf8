"""Serves a listener with a thread per connection, up to a limit."""

import contextlib
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Iterator

from kvrelay_connector.transport.connection import Connection, wrap
from kvrelay_core.credentials import MutualTls

_HELLO_SECONDS = 5.0


class Acceptor:
    """Accepts up to `limit` connections at a time, and runs `serve` for each on its own thread."""

    def __init__(
        self,
        listener: socket.socket,
        tls: MutualTls | None,
        limit: int,
        serve: Callable[[Connection], None],
        log: logging.Logger,
    ) -> None:
        """A connection is closed when `serve` returns, or raises OSError."""
        self._listener = listener
        self._tls = tls.server_context() if tls else None
        self._limit = limit
        self._serve = serve
        self._log = log
        self._connections: set[Connection] = set()
        self._closed = threading.Event()
        threading.Thread(target=self._accept, name="kvrelay-accept", daemon=True).start()

    @property
    def connections(self) -> int:
        return len(self._connections)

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
                    self._log.warning("Cannot accept a connection: %s", error)

    def _start(self, sock: socket.socket) -> None:
        if self.connections >= self._limit:
            sock.close()
            return
        if self._tls:
            sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        connection = wrap(sock)
        self._connections.add(connection)
        try:
            threading.Thread(
                target=self._run, args=[connection], name="kvrelay-serve", daemon=True
            ).start()
        except RuntimeError:
            self._drop(connection)
            raise

    def _run(self, connection: Connection) -> None:
        try:
            with contextlib.suppress(OSError):
                self._serve(connection)
        finally:
            self._drop(connection)

    def _drop(self, connection: Connection) -> None:
        self._connections.discard(connection)
        connection.close()


@contextlib.contextmanager
def greeting(connection: Connection) -> Iterator[None]:
    """Do the TLS handshake, and limit the time for that and for the block that reads the hello."""
    # The limit is on the total time, so a peer cannot hold a connection by sending slowly.
    deadline = threading.Timer(_HELLO_SECONDS, connection.interrupt)
    deadline.start()
    try:
        if isinstance(connection.socket, ssl.SSLSocket):
            connection.socket.do_handshake()
        yield
    finally:
        deadline.cancel()
