"""Where one rank serves KV, and the address that it gives its peers."""

import importlib
import socket
from dataclasses import dataclass

import msgspec

from kvrelay_core.address import Address, advertised, listen
from kvrelay_core.credentials import ClusterCredentials
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError

_WHAT = "the KV listener"
_ANY_PORT = 9
"""Looking up a route takes a port, though nothing is sent to it."""


def host_name(*, on_ray: bool) -> str:
    """A name that tells this host from the engine's others. Under Ray, all workers have node rank 0
    and containers may share a host name, so this asks Ray for the node's address."""
    if on_ray:
        return str(importlib.import_module("ray.util").get_node_ip_address())
    return socket.gethostname()


@dataclass(frozen=True, slots=True)
class Host:
    """Where a rank of an engine that may span hosts runs, and the settings that it was given."""

    name: str
    node_rank: int
    config: ConnectorConfig

    def own_config(self, first: "Host") -> ConnectorConfig:
        """These settings, with any address copied from the `first` host replaced by this host's.

        Ray hands every worker the first host's settings, and operators copy them between nodes.
        """
        if (self.name, self.node_rank) == (first.name, first.node_rank):
            return self.config
        theirs = Address.parse(first.config.kv_advertise or first.config.kv_listen)
        if theirs.is_loopback:
            if self.name == first.name:
                return self.config
            raise SetupError(
                f"the engine has ranks on {first.name} and {self.name}, and the former serves KV "
                f"on {theirs.host}: give it a KV listener that other hosts can reach"
            )
        # The address that this host uses towards the first is on the network that KV travels on.
        wildcard = Address("::" if ":" in theirs.host else "0.0.0.0", 0)
        own = advertised(wildcard, "", towards=[Address(theirs.host, _ANY_PORT)]).host

        def moved(text: str, on_first_host: str) -> str:
            if not text or text != on_first_host or (address := Address.parse(text)).is_wildcard:
                return text
            return str(Address(own, address.port))

        return msgspec.structs.replace(
            self.config,
            kv_listen=moved(self.config.kv_listen, first.config.kv_listen),
            kv_advertise=moved(self.config.kv_advertise, first.config.kv_advertise),
        )


def open_listener(
    config: ConnectorConfig, credentials: ClusterCredentials, rank: int
) -> tuple[socket.socket, Address]:
    """Listen, and return the address for peers. `rank` counts the server's workers on this host,
    each of which takes the next port."""
    bind = _for_rank(config.kv_listen, rank)
    advertise = _for_rank(config.kv_advertise or config.kv_listen, rank)
    if advertise.is_wildcard:
        raise SetupError(f"no peer can reach {advertise}: set kv_advertise")
    credentials.check_exposure(_WHAT, bind, insecure=config.insecure)
    listener = listen(_WHAT, bind)
    return listener, Address(advertise.host, advertise.port or listener.getsockname()[1])


def _for_rank(text: str, rank: int) -> Address:
    first = Address.parse(text)
    return Address(first.host, first.port and first.port + rank)
