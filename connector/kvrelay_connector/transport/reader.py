"""The decode worker's end of every transport."""

import functools

from kvrelay.v1.types_pb2 import FAILURE_REASON_LINK_FAILED
from kvrelay_connector.layout.ranges import CacheMap, Selection
from kvrelay_connector.memory.host import Memory, Segments
from kvrelay_connector.state.errors import ReadError
from kvrelay_connector.state.fetch import Delivery, Fetch
from kvrelay_connector.transport.connection import Connection, ProtocolError
from kvrelay_connector.transport.conversation import Conversation
from kvrelay_connector.transport.dialer import Dialer, RemoteRank
from kvrelay_connector.transport.nixl.reader import NixlReader
from kvrelay_connector.transport.offer import NIXL, TCP


class KvReader:
    def __init__(
        self, cache: CacheMap, memory: Memory, dialer: Dialer, nixl: NixlReader | None = None
    ) -> None:
        self._cache = cache
        self._memory = memory
        self._dialer = dialer
        self._nixl = nixl

    def read(self, fetch: Fetch) -> Delivery:
        layers = self._cache.locate(fetch.target)
        self._memory.wait_until_writable()
        try:
            for blank in self._cache.locate(Selection(fetch.target.blocks, fetch.target.blanks)):
                self._memory.write(blank, _zero, fetch.check)
            nixl = self._nixl_for(fetch.transport)
            with self._dialer.lend(fetch) as connection:
                conversation = Conversation(connection, fetch, self._memory, layers)
                if nixl:
                    nixl.move(conversation)
                else:
                    self._receive(conversation, connection)
                return conversation.confirm()
        except OSError as error:
            detail = f"{fetch.address}: {error.strerror or error}"
            raise ReadError(FAILURE_REASON_LINK_FAILED, detail) from error

    def warm(self, peer: RemoteRank, transport: str, timeout: float) -> None:
        """Open what the first read from `peer` would, or raise OSError or ReadError."""
        if nixl := self._nixl_for(transport):
            self._memory.wait_until_writable()
            nixl.warm(peer, timeout)
        self._dialer.warm(peer, timeout)

    def disconnect(self, incarnation: str) -> None:
        self._dialer.disconnect(incarnation)
        if self._nixl:
            self._nixl.disconnect(incarnation)

    def close(self) -> None:
        self._dialer.close()
        if self._nixl:
            self._nixl.close()

    def _nixl_for(self, transport: str) -> NixlReader | None:
        if transport in ("", TCP):
            return None
        if transport == NIXL and self._nixl:
            return self._nixl
        raise ProtocolError(f"this engine does not offer the transport {transport!r}")

    def _receive(self, conversation: Conversation, connection: Connection) -> None:
        fetch = conversation.fetch
        fill = functools.partial(connection.receive_into, on_progress=fetch.note_progress)
        conversation.ask(one_sided=False)
        while not conversation.all_announced:
            layer = conversation.layers[conversation.await_layer()]
            self._memory.write(layer, fill, fetch.check)
            conversation.layer_arrived()


def _zero(segments: Segments) -> None:
    for segment in segments:
        segment[:] = bytes(len(segment))
