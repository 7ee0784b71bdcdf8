"""Puts a worker's memory, exports, pulls and transports together."""

import logging
import socket
from collections.abc import Iterable

from kvrelay.v1.connector_pb2 import Warm
from kvrelay.v1.kv_pb2 import Errand, ReaderFrame, SourceFrame
from kvrelay.v1.types_pb2 import Topology
from kvrelay_connector.layout import read_plan
from kvrelay_connector.memory.device import CudaDevice
from kvrelay_connector.memory.host import HostMemory, Memory
from kvrelay_connector.memory.staging import StagedMemory
from kvrelay_connector.memory.tensors import KvCache
from kvrelay_connector.state.errors import ReadError
from kvrelay_connector.state.exports import Exports
from kvrelay_connector.state.messages import Begin, Copy, Grant, Instruction, Revoke, Vouch
from kvrelay_connector.state.pulls import Pulls
from kvrelay_connector.transport.connection import Connection, ProtocolError
from kvrelay_connector.transport.dialer import Dialer, RemoteRank
from kvrelay_connector.transport.reader import KvReader
from kvrelay_connector.transport.registry import NIXL, TCP
from kvrelay_connector.transport.server import KvServer
from kvrelay_connector.worker.copier import Copier
from kvrelay_connector.worker.publisher import Publisher
from kvrelay_connector.worker.puller import Puller
from kvrelay_connector.worker.source import KvSource
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.errors import SetupError

logger = logging.getLogger("vllm.kvrelay")

_WARM_SECONDS = 4.0


class ConnectorWorker:
    """One rank's end of all transfers. As a source it publishes layers and serves reads, and as a
    sink it pulls. The engine's thread drives it through `apply`, `publisher`, `puller` and
    `copier`."""

    def __init__(
        self,
        cache: KvCache,
        listener: socket.socket,
        credentials: ClusterCredentials,
        *,
        incarnation: str,
        tp_rank: int,
        transport: str = TCP,
        memory: Memory | None = None,
    ) -> None:
        self._incarnation = incarnation
        self._tp_rank = tp_rank
        self._memory = memory = memory or _memory_of(cache)
        loopback = Address(*listener.getsockname()[:2]).is_loopback
        self._reader = KvReader(
            cache.map, memory, Dialer(credentials), transport, loopback=loopback
        )
        self.publisher = Publisher(Exports(incarnation, cache.map), len(cache.map), memory)
        self.puller = Puller(Pulls(cache.map, tp_rank), self._reader)
        self.copier = Copier(cache)
        self._source = KvSource(cache.map, memory, self.publisher)
        self._server = KvServer(listener, credentials, self._answer)

    def apply(self, instructions: Iterable[Instruction]) -> None:
        for instruction in instructions:
            try:
                if isinstance(instruction, Grant | Vouch | Revoke):
                    self.publisher.apply(instruction)
                elif isinstance(instruction, Copy):
                    self.copier.apply(instruction)
                else:
                    if isinstance(instruction, Begin):
                        self._memory.note_reserved()
                    self.puller.apply(instruction)
            except Exception:
                # Go on: the next may be a revocation, without which reused blocks stay readable.
                logger.exception("kvrelay could not apply a %s", type(instruction).__name__)

    def finish_step(self) -> None:
        self.puller.finish_step()
        self.publisher.finish_step()

    def close(self) -> None:
        self._server.close()
        self.puller.close()
        self._memory.close()

    # On the KV listener's threads.

    def _answer(self, connection: Connection, frame: ReaderFrame) -> None:
        match frame.WhichOneof("kind"):
            case "read":
                self._source.serve(connection, frame.read)
            case "describe":
                self._check_incarnation(frame.describe.incarnation)
                connection.send(SourceFrame(exposure=self._reader.transport(NIXL).exposure))
            case "errand":
                self._check_incarnation(frame.errand.incarnation)
                self._handle_command(frame.errand)
            case kind:
                raise ProtocolError(f"expected read, not {kind}")

    def _check_incarnation(self, incarnation: str) -> None:
        if incarnation != self._incarnation:
            raise ProtocolError("the engine has restarted since the announcement")

    def _handle_command(self, errand: Errand) -> None:
        """Carry out a command that this engine's `CommandSender` has sent ahead of any step."""
        match errand.WhichOneof("kind"):
            case "pull_order":
                self.puller.extend(errand.pull_order)
            case "disconnect":
                self._reader.disconnect(errand.disconnect.incarnation)
            case "warm":
                try:
                    self._warm(errand.warm, errand.topology)
                except (OSError, ReadError, SetupError, ValueError) as error:
                    logger.warning("Cannot connect ahead over %s: %s", errand.warm.transport, error)

    def _warm(self, warm: Warm, own: Topology) -> None:
        places = read_plan.sources(warm.topology, own, self._tp_rank)
        for rank in warm.ranks:
            if (rank.pp, rank.tp) in places:
                peer = RemoteRank(rank.address, warm.incarnation)
                self._reader.warm(peer, warm.transport, _WARM_SECONDS)


def _memory_of(cache: KvCache) -> Memory:
    device = cache.allocations[0].device
    if device.type == "cuda":
        return StagedMemory(cache.allocations, CudaDevice(device))
    return HostMemory(cache.allocations)
