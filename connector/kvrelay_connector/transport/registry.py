"""The transports by name, and which of them an engine offers."""

from kvrelay_connector.transport.base import Transport
from kvrelay_connector.transport.nixl.transport import NixlTransport
from kvrelay_connector.transport.tcp import TcpTransport

TCP, NIXL = "tcp", "nixl"
TRANSPORTS: dict[str, type[Transport]] = {TCP: TcpTransport, NIXL: NixlTransport}
"""Its keys are the values of `kvrelay_core.engine_config.Transport`."""


def offered(preferred: str) -> list[str]:
    """An engine's transports, best first. Every engine offers TCP, so any two can be paired."""
    return list(dict.fromkeys([preferred, TCP]))
