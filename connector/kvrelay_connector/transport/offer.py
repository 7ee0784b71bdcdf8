"""Which transports an engine offers, and whether it may."""

import importlib
from types import ModuleType

from kvrelay_core.address import Address
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError

TCP, NIXL = "tcp", "nixl"


def offered(config: ConnectorConfig) -> list[str]:
    """The favourite comes first. TCP is what any two engines have in common."""
    return [NIXL, TCP] if config.transport == NIXL else [TCP]


def check(config: ConnectorConfig, credentials: ClusterCredentials) -> None:
    """Refuse a transport that is missing, or that would open what the operator has locked."""
    if config.transport != NIXL:
        return
    if not (config.insecure or Address.parse(config.kv_listen).is_loopback):
        unkept = "mutual TLS does not cover it" if credentials.tls else "no token covers it"
        raise SetupError(
            f"NIXL would open this engine's memory to the network, unencrypted, and {unkept}: "
            "pass --insecure if only the cluster can reach that network, or use --transport tcp"
        )
    nixl_bindings()


def nixl_bindings() -> ModuleType:
    """NIXL's own wrapper of these fixes its thread's poll timeout at 0, which spins a core."""
    try:
        return importlib.import_module("nixl._bindings")
    except ImportError as error:
        raise SetupError(
            f"--transport nixl needs NIXL in the engine's environment ({error}): "
            "install kvrelay[nixl]"
        ) from error
