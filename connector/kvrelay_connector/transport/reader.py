"""The sink's side of a read, whichever transport moves its bytes."""

from kvrelay.v1.types_pb2 import FAILURE_REASON_LINK_FAILED
from kvrelay_connector.layout.ranges import CacheMap, Selection
from kvrelay_connector.memory.host import Memory, Segments
from kvrelay_connector.state.errors import ReadError
from kvrelay_connector.state.fetch import Delivery, Fetch
from kvrelay_connector.transport.base import Transport
from kvrelay_connector.transport.connection import ProtocolError
from kvrelay_connector.transport.conversation import Conversation
from kvrelay_connector.transport.dialer import Dialer, RemoteRank
from kvrelay_connector.transport.registry import TCP, TRANSPORTS, offered


class KvReader:
    """Runs fetches for one worker, and owns that worker's transports and outgoing connections."""

    def __init__(
        self, cache: CacheMap, memory: Memory, dialer: Dialer, preferred: str, *, loopback: bool
    ) -> None:
        self._cache = cache
        self._memory = memory
        self._dialer = dialer
        self._transports = {
            name: TRANSPORTS[name](cache, memory, dialer, loopback=loopback)
            for name in offered(preferred)
        }

    def transport(self, name: str) -> Transport:
        if transport := self._transports.get(name or TCP):
            return transport
        raise ProtocolError(f"this engine does not offer the transport {name!r}")

    def read(self, fetch: Fetch) -> Delivery:
        """Block until the chunk is in local memory and has a receipt, or raise ReadError.

        However this ends, nothing writes to the fetch's blocks afterwards.
        """
        layers = self._cache.locate(fetch.target)
        self._memory.wait_until_writable()
        try:
            for blank in self._cache.locate(Selection(fetch.target.blocks, fetch.target.blanks)):
                self._memory.write(blank, _zero, fetch.check)
            transport = self.transport(fetch.transport)
            with self._dialer.borrow(fetch) as connection:
                conversation = Conversation(connection, fetch, self._memory, layers)
                transport.move(conversation)
                return conversation.confirm()
        except OSError as error:
            detail = f"{fetch.address}: {error.strerror or error}"
            raise ReadError(FAILURE_REASON_LINK_FAILED, detail) from error

    def warm(self, peer: RemoteRank, transport: str, timeout: float) -> None:
        """Open what the first read from `peer` would, or raise OSError or ReadError."""
        self.transport(transport).warm(peer, timeout)
        self._dialer.warm(peer, timeout)

    def disconnect(self, incarnation: str) -> None:
        self._dialer.disconnect(incarnation)
        for transport in self._transports.values():
            transport.disconnect(incarnation)

    def close(self) -> None:
        self._dialer.close()
        for transport in self._transports.values():
            transport.close()


def _zero(segments: Segments) -> None:
    for segment in segments:
        segment[:] = bytes(len(segment))
