"""Reads each layer out of the source's memory, as soon as the source announces it."""

from contextlib import nullcontext

from kvrelay_connector.layout.ranges import Selection
from kvrelay_connector.transport.connection import ProtocolError
from kvrelay_connector.transport.conversation import Conversation
from kvrelay_connector.transport.dialer import Dialer, RemoteRank
from kvrelay_connector.transport.nixl.agent import ReadingAgent, Regions
from kvrelay_connector.transport.nixl.flight import Flight
from kvrelay_connector.transport.nixl.pieces import Cutter, Piece
from kvrelay_connector.transport.nixl.sources import Sources
from kvrelay_core.timing import seconds


class NixlReader:
    def __init__(self, regions: Regions, dialer: Dialer, *, loopback: bool) -> None:
        self._regions = regions
        self._sources = Sources(dialer, lambda: ReadingAgent(regions, loopback=loopback))

    def move(self, conversation: Conversation) -> None:
        """Bring every layer of a read. However this ends, nothing writes afterwards."""
        fetch, targets = conversation.fetch, conversation.layers
        timeout = seconds(fetch.read.silence_timeout)
        with self._sources.using(RemoteRank.of(fetch), timeout, fetch.interruptible) as source:
            conversation.ask(one_sided=True)
            layers = source.cache.locate(Selection.of(fetch.read))
            if len(layers) != len(targets):
                raise ProtocolError(f"its cache has {len(layers)} layers for {len(targets)} here")
            cutter = Cutter(source.exposure.allocations, self._regions.allocations)
            with Flight(self._sources, source, timeout, fetch.note_progress, fetch.check) as flight:
                while not conversation.all_announced:
                    for index in conversation.await_layers():
                        for piece in cutter.pieces(layers[index], targets[index]):
                            fetch.check()
                            flight.add(piece)
                        flight.then(conversation.layer_arrived)
                    flight.land()

    def warm(self, peer: RemoteRank, timeout: float) -> None:
        """UCX finishes connecting during the first read, so this makes one."""
        with (
            self._sources.using(peer, timeout, nullcontext) as source,
            Flight(self._sources, source, timeout) as flight,
        ):
            flight.add(Piece.whole(source.exposure.probe, self._regions.probe))
            flight.land()

    def disconnect(self, incarnation: str) -> None:
        self._sources.disconnect(incarnation)

    def close(self) -> None:
        self._sources.close()
