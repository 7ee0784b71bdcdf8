"""Where one rank serves KV, and the address that it gives its peers."""

import socket

from kvrelay_core.address import Address, check_exposure, listen
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError

_WHAT = "the KV listener"


def open_listener(
    config: ConnectorConfig, credentials: ClusterCredentials, rank: int
) -> tuple[socket.socket, Address]:
    bind = _for_rank(config.kv_listen, rank)
    advertise = _for_rank(config.kv_advertise or config.kv_listen, rank)
    if advertise.is_wildcard:
        raise SetupError(f"no peer can reach {advertise}: set kv_advertise")
    check_exposure(
        _WHAT, bind, guarded=bool(credentials), insecure=config.insecure, fix=credentials.HOW_TO_SET
    )
    listener = listen(_WHAT, bind)
    return listener, Address(advertise.host, advertise.port or listener.getsockname()[1])


def _for_rank(text: str, rank: int) -> Address:
    first = Address.parse(text)
    return Address(first.host, first.port and first.port + rank)
