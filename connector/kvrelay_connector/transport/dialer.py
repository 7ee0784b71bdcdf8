"""A sink's connections to the KV listeners of sources."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from kvrelay.v1.kv_pb2 import Hello, ReaderFrame
from kvrelay_connector.state.fetch import Fetch
from kvrelay_connector.transport.connection import KV_PROTOCOL_VERSION, Connection, wrap
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.timing import seconds

_IDLE_PER_PEER = 16

Interruptible = Callable[[Callable[[], None]], AbstractContextManager[object]]
"""`Fetch.interruptible`, or `nullcontext` for I/O that nothing can cancel."""


class RemoteRank(NamedTuple):
    """One rank of one incarnation of an engine. No connection is reused across a restart."""

    address: str
    incarnation: str

    @classmethod
    def of(cls, fetch: Fetch) -> "RemoteRank":
        return cls(fetch.address, fetch.read.incarnation)


class Dialer:
    """Opens authenticated connections, and keeps idle ones for later reads."""

    def __init__(self, credentials: ClusterCredentials) -> None:
        self._token = credentials.token
        self._tls = credentials.tls.client_context() if credentials.tls else None
        self._lock = threading.Lock()
        self._idle: dict[RemoteRank, list[Connection]] = {}

    def dial(
        self, address: str, timeout: float, interruptible: Interruptible = nullcontext
    ) -> Connection:
        """A new connection, which is the caller's to close."""
        target = Address.parse(address)
        found = socket.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM)
        # A listener on a name binds its IPv4 address, so IPv6 is for names that have no other.
        family, *_, place = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        sock = socket.socket(family)
        if self._tls:
            sock = self._tls.wrap_socket(sock, server_hostname=target.host)
        connection = wrap(sock)
        with connection.closed_on_error():
            sock.settimeout(timeout)
            with interruptible(connection.interrupt):
                sock.connect(place)
                hello = Hello(protocol_version=KV_PROTOCOL_VERSION, cluster_token=self._token.value)
                connection.send(ReaderFrame(hello=hello))
            connection.set_silence_timeout(timeout)
        return connection

    @contextmanager
    def borrow(self, fetch: Fetch) -> Iterator[Connection]:
        """A connection for one fetch, which cancelling the fetch interrupts. It is kept for reuse
        only if the fetch succeeds."""
        peer, timeout = RemoteRank.of(fetch), seconds(fetch.read.silence_timeout)
        connection = self._take(peer) or self.dial(peer.address, timeout, fetch.interruptible)
        reusable = False
        try:
            connection.set_silence_timeout(timeout)
            with fetch.interruptible(connection.interrupt):
                yield connection
            reusable = not fetch.cancelled
        finally:
            if reusable:
                self._keep(peer, connection)
            else:
                connection.close()

    def warm(self, peer: RemoteRank, timeout: float) -> None:
        self._keep(peer, self._take(peer) or self.dial(peer.address, timeout))

    def disconnect(self, incarnation: str) -> None:
        with self._lock:
            for peer in [peer for peer in self._idle if peer.incarnation == incarnation]:
                for connection in self._idle.pop(peer):
                    connection.close()

    def close(self) -> None:
        with self._lock:
            while self._idle:
                for connection in self._idle.popitem()[1]:
                    connection.close()

    def _take(self, peer: RemoteRank) -> Connection | None:
        with self._lock:
            idle = self._idle.get(peer, [])
            _drop_dead(idle)
            if idle:
                return idle.pop()
            # The caller is about to dial, which is rare, so drop all other dead connections too.
            for connections in self._idle.values():
                _drop_dead(connections)
            self._idle = {peer: idle for peer, idle in self._idle.items() if idle}
            return None

    def _keep(self, peer: RemoteRank, connection: Connection) -> None:
        with self._lock:
            idle = self._idle.setdefault(peer, [])
            idle.append(connection)
            if len(idle) > _IDLE_PER_PEER:
                idle.pop(0).close()


def _drop_dead(idle: list[Connection]) -> None:
    for connection in [c for c in idle if c.has_ended()]:
        idle.remove(connection)
        connection.close()
