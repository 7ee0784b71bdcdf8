"""A sidecar's configuration."""

from dataclasses import dataclass, field
from pathlib import Path

from kvrelay.v1.types_pb2 import Role
from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import Transport
from kvrelay_core.experts_config import ExpertsConfig

DEFAULT_MAX_BODY_BYTES = 64 << 20
DEFAULT_WRITE_TIMEOUT = 60.0
DEFAULT_IDLE_TIMEOUT = 30.0
DEFAULT_DRAIN_TIMEOUT = 300.0
DEFAULT_NODE_PORT = 7073


@dataclass(frozen=True, slots=True, kw_only=True)
class SidecarConfig:
    """The options of `kvrelay sidecar`, whose help explains each."""

    role: Role.ValueType
    control: tuple[Address, ...]
    listen: Address
    peer_listen: Address
    kv_listen: Address
    engine_command: tuple[str, ...] = field(default=(), repr=False)
    engine_url: str = ""
    engine_log: Path | None = None
    instance_id: str = ""
    advertise: str = ""
    kv_advertise: Address | None = None
    connector_listen: str = ""
    node_port: int = DEFAULT_NODE_PORT
    start_locks: tuple[Path, ...] = ()
    ranks: int | None = None
    transport: Transport = "tcp"
    experts: ExpertsConfig | None = None
    drain_timeout: float = DEFAULT_DRAIN_TIMEOUT
    max_body_bytes: int = DEFAULT_MAX_BODY_BYTES
    max_held_bytes: int | None = None
    write_timeout: float = DEFAULT_WRITE_TIMEOUT
    idle_timeout: float = DEFAULT_IDLE_TIMEOUT
    has_connector: bool = True
    insecure: bool = False
    credentials: ClusterCredentials = field(default_factory=ClusterCredentials)

    @property
    def room_for_bodies(self) -> int:
        return self.max_held_bytes or 8 * max(self.max_body_bytes, DEFAULT_MAX_BODY_BYTES)
