"""Reads each layer out of the source's memory, as soon as the source has computed it."""

from contextlib import nullcontext

from kvrelay_connector.layout.ranges import CacheMap, Selection
from kvrelay_connector.memory.host import Memory
from kvrelay_connector.transport.base import Transport
from kvrelay_connector.transport.connection import ProtocolError
from kvrelay_connector.transport.conversation import Conversation
from kvrelay_connector.transport.dialer import Dialer, RemoteRank
from kvrelay_connector.transport.nixl.agent import (
    NixlError,
    ReadingAgent,
    Regions,
    ServingAgent,
    nixl_bindings,
)
from kvrelay_connector.transport.nixl.pieces import Cutter, Piece
from kvrelay_connector.transport.nixl.read_window import ReadWindow
from kvrelay_connector.transport.nixl.sources import Sources
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError
from kvrelay_core.timing import seconds


class NixlTransport(Transport):
    """Has two NIXL agents, so that replacing the one that reads disturbs no peer's reads."""

    registers_memory = True

    def __init__(self, cache: CacheMap, memory: Memory, dialer: Dialer, *, loopback: bool) -> None:
        super().__init__(cache, memory, dialer, loopback=loopback)
        self._regions = regions = Regions(memory.allocations)
        try:
            self._serving = ServingAgent(regions, cache.description, loopback=loopback)
        except NixlError as error:
            raise SetupError(f"{error}: check UCX_NET_DEVICES and UCX_TLS") from error
        self.exposure = self._serving.exposure
        self._sources = Sources(dialer, lambda: ReadingAgent(regions, loopback=loopback))

    @classmethod
    def check(cls, config: ConnectorConfig, credentials: ClusterCredentials) -> None:
        if not (config.insecure or Address.parse(config.kv_listen).is_loopback):
            why = "mutual TLS does not cover it" if credentials.tls else "no token covers it"
            raise SetupError(
                f"NIXL would open this engine's memory to the network, unencrypted, and {why}: "
                "pass --insecure if only the cluster can reach that network, or use --transport tcp"
            )
        nixl_bindings()

    def move(self, conversation: Conversation) -> None:
        fetch, targets = conversation.fetch, conversation.layers
        timeout = seconds(fetch.read.silence_timeout)
        with self._sources.using(RemoteRank.of(fetch), timeout, fetch.interruptible) as source:
            conversation.ask(one_sided=True)
            layers = source.cache.locate(Selection.of(fetch.read))
            if len(layers) != len(targets):
                raise ProtocolError(f"its cache has {len(layers)} layers for {len(targets)} here")
            cutter = Cutter(source.exposure.allocations, self._regions.allocations)
            with ReadWindow(
                self._sources, source, timeout, fetch.note_progress, fetch.check
            ) as window:
                while not conversation.all_ready:
                    for index in conversation.await_layers():
                        for piece in cutter.pieces(layers[index], targets[index]):
                            fetch.check()
                            window.add(piece)
                        window.then(conversation.layer_arrived)
                    window.drain()

    def warm(self, peer: RemoteRank, timeout: float) -> None:
        """UCX finishes connecting during the first read, so this reads the probe bytes."""
        self._memory.wait_until_writable()
        with (
            self._sources.using(peer, timeout, nullcontext) as source,
            ReadWindow(self._sources, source, timeout) as window,
        ):
            window.add(Piece.whole(source.exposure.probe, self._regions.probe))
            window.drain()

    def disconnect(self, incarnation: str) -> None:
        self._sources.disconnect(incarnation)

    def close(self) -> None:
        self._sources.close()
        self._serving.close()
