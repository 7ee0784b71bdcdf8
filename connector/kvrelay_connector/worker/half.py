"""Puts a worker's memory, exports, pulls and transport together."""

import logging
import socket
from collections.abc import Iterable

from kvrelay_connector.layout import KvMemory
from kvrelay_connector.messages import Grant, Instruction, Revoke
from kvrelay_connector.transport.tcp_reader import TcpReader
from kvrelay_connector.transport.tcp_source import TcpSource
from kvrelay_connector.worker.exports import Exports
from kvrelay_connector.worker.publisher import Publisher
from kvrelay_connector.worker.puller import Puller
from kvrelay_connector.worker.pulls import Pulls
from kvrelay_core.credentials import ClusterCredentials

logger = logging.getLogger("vllm.kvrelay")


class WorkerHalf:
    def __init__(
        self,
        memory: KvMemory,
        listener: socket.socket,
        credentials: ClusterCredentials,
        *,
        incarnation: str,
        tp_rank: int,
        block_size: int,
    ) -> None:
        self.publisher = Publisher(Exports(incarnation, len(memory), block_size))
        self.puller = Puller(Pulls(tp_rank, block_size), TcpReader(memory, credentials))
        self._source = TcpSource(listener, memory, self.publisher, credentials)

    def follow(self, instructions: Iterable[Instruction]) -> None:
        for instruction in instructions:
            try:
                if isinstance(instruction, Grant | Revoke):
                    self.publisher.follow(instruction)
                else:
                    self.puller.follow(instruction)
            except Exception:
                # The next may be a revocation, without which reused blocks would stay readable.
                logger.exception("kvrelay could not follow a %s", type(instruction).__name__)

    def close(self) -> None:
        self.puller.close()
        self._source.close()
