"""Network addresses, and the rule for listening on them."""

import ipaddress
import re
import socket
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from kvrelay_core.errors import SetupError

_AROUND = re.compile(r"^(https?|grpcs?|tcp)://|/$", re.IGNORECASE)
_HOST = re.compile(r"[^\s/@]+")


@dataclass(frozen=True, slots=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `HOST:PORT`, where an IPv6 literal is in brackets. A scheme is ignored."""
        host, _, port = _without_scheme(text).rpartition(":")
        if host.startswith("[") and host.endswith("]"):
            host = host[1:-1]
        elif ":" in host and "/" not in host:
            raise SetupError(f"{text!r} needs brackets around its IPv6 host, as in [::1]:7070")
        if not (_HOST.fullmatch(host) and re.fullmatch("[0-9]{1,5}", port) and int(port) <= 65535):
            raise SetupError(f"{text!r} is not HOST:PORT with a port from 0 to 65535")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.host else socket.AF_INET

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")


def parse_host(text: str) -> str:
    """Read a host that is given without a port, as `Address.parse` would."""
    host = _without_scheme(text)
    if host.count(":") == 1 or "]:" in host:
        raise SetupError(f"{text!r} must be a host alone: each listener adds its own port")
    if not _HOST.fullmatch(host):
        raise SetupError(f"{text!r} is not a host")
    return host.strip("[]")


def _without_scheme(text: str) -> str:
    return _AROUND.sub("", text.strip())


def advertised(bound: Address, name: str, *, towards: Sequence[Address] = ()) -> Address:
    """Where others reach a listener: at `name`, or else where it is bound.

    A wildcard host becomes this host's address on the route to one of `towards`. If there is no
    such route but loopback, it becomes the host's name.
    """
    if name:
        return Address(parse_host(name), bound.port)
    return Address(_own_host(bound, towards), bound.port) if bound.is_wildcard else bound


def _own_host(wildcard: Address, towards: Sequence[Address]) -> str:
    for other in towards:
        try:
            with socket.socket(wildcard.family, socket.SOCK_DGRAM) as probe:
                # Connecting a datagram socket looks up a route, and sends nothing.
                probe.connect((other.host, other.port))
                own = Address(probe.getsockname()[0], 0)
        except OSError:
            continue
        if not own.is_loopback:
            return own.host
    return socket.gethostname()


def check_exposure(what: str, address: Address, *, guarded: bool, insecure: bool, fix: str) -> None:
    """Refuse a listener that other hosts could use without a credential."""
    if not (address.is_loopback or guarded or insecure):
        raise SetupError(
            f"{what} would listen on {address} with no credential: {fix}, or pass --insecure"
        )


def listen(what: str, address: Address) -> socket.socket:
    """Open a listening socket, or say what could not listen where."""
    try:
        return socket.create_server(
            (address.host, address.port), family=address.family, backlog=1024
        )
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while attempting")[0]
        raise SetupError(f"{what} cannot listen on {address}: {cause}") from error
