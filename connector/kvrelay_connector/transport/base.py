"""The interface of a transport, which `registry.py` lists by name."""

from kvrelay.v1.kv_pb2 import Exposure
from kvrelay_connector.layout.ranges import CacheMap
from kvrelay_connector.memory.host import Memory
from kvrelay_connector.transport.conversation import Conversation
from kvrelay_connector.transport.dialer import Dialer, RemoteRank
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import ConnectorConfig


class Transport:
    """One way to move a read's bytes. Each worker has one instance, which many threads share.

    The request, the news that a layer is ready, and the receipt always travel on the KV connection.
    So a transport deals with no leases or checksums, and only has to implement `move`.
    """

    registers_memory = False
    """Whether a library or a device accesses the KV cache directly, which vLLM must be told."""
    exposure: Exposure | None = None
    """What a sink must know to read this worker's memory by itself, if the transport does that."""

    def __init__(self, cache: CacheMap, memory: Memory, dialer: Dialer, *, loopback: bool) -> None:
        """With `loopback`, the transport must not listen on any other interface."""
        self._memory = memory

    @classmethod
    def check(cls, config: ConnectorConfig, credentials: ClusterCredentials) -> None:
        """Raise SetupError if the transport is not installed, or is unsafe with these settings."""

    def move(self, conversation: Conversation) -> None:
        """Ask for the read and bring each of its layers into memory, or raise OSError or ReadError.

        However this ends, nothing may write to the read's blocks afterwards.
        """
        raise NotImplementedError

    def warm(self, peer: RemoteRank, timeout: float) -> None:
        """Open what the first read from `peer` would, apart from the KV connection."""

    def disconnect(self, incarnation: str) -> None:
        """Drop whatever is kept for an engine that has left."""

    def close(self) -> None:
        pass
