"""The cluster's credentials. Secrets come from files or the environment, never from arguments.

A file is read again when it changes. Connections that are open stay so.
"""

import hmac
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self, TypeVar

import grpc

from kvrelay_core.address import Address, check_exposure
from kvrelay_core.errors import SetupError
from kvrelay_core.reloading import Reloading
from kvrelay_core.tls import TlsFiles

CLUSTER_TOKEN = "KVRELAY_CLUSTER_TOKEN"
ADMIN_TOKEN = "KVRELAY_ADMIN_TOKEN"
API_KEY = "KVRELAY_API_KEY"
TENANTS_FILE = "KVRELAY_TENANTS_FILE"
TLS_FILES = ("KVRELAY_TLS_CERT", "KVRELAY_TLS_KEY", "KVRELAY_TLS_CA")

T = TypeVar("T")


def secret_from_env(name: str, parse: Callable[[str], T]) -> Callable[[], T]:
    """A function that gives the variable `name`, or the file that `name`_FILE points to."""
    value, path = os.environ.get(name, ""), os.environ.get(f"{name}_FILE")
    if not path:
        parsed = parse(value)
        return lambda: parsed
    if value:
        raise SetupError(f"both {name} and {name}_FILE are set: choose one")
    return Reloading.loaded([Path(path)], lambda: parse(read_secret(f"{name}_FILE", path)))


def read_secret(variable: str, path: str) -> str:
    try:
        text = Path(path).read_text("utf-8-sig", errors="replace")
    except OSError as error:
        raise SetupError(f"{variable}: cannot read {path}: {error.strerror}") from error
    if not text.strip():
        raise SetupError(f"{variable}: {path} is empty")
    return text


def check_token(what: str, value: str) -> None:
    if not all("!" <= character <= "~" for character in value):
        raise SetupError(f"{what} must be printable ASCII without spaces")


class Token:
    """A shared secret that stays out of reprs. An empty one guards nothing.

    It may have several values, so that an old and a new one can overlap. All are admitted, and the
    first is presented.
    """

    def __init__(self, *values: str) -> None:
        self._values: Callable[[], list[str]] = lambda: [value for value in values if value]

    @classmethod
    def from_env(cls, name: str) -> Self:
        """Read the variable `name` or its file, in which each line is a value."""

        def parse(text: str) -> list[str]:
            values = [line.strip() for line in text.splitlines() if line.strip()]
            check_token(name, "".join(values) or text)
            return values

        token = cls()
        token._values = secret_from_env(name, parse)
        return token

    def __bool__(self) -> bool:
        return bool(self._values())

    @property
    def value(self) -> str:
        return next(iter(self._values()), "")

    def overlaps(self, other: "Token") -> bool:
        return not set(self._values()).isdisjoint(other._values())

    def admits(self, offered: str) -> bool:
        values, given = self._values(), offered.encode(errors="replace")
        return not values or any(hmac.compare_digest(given, value.encode()) for value in values)

    def admits_bearer(self, authorization: str) -> bool:
        return self.admits(bearer(authorization))

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What a gRPC call sends to present this token."""
        return (("authorization", f"Bearer {value}"),) if (value := self.value) else ()


def bearer(authorization: str) -> str:
    scheme, _, offered = authorization.partition(" ")
    return offered if scheme.lower() == "bearer" else ""


@dataclass(frozen=True, slots=True)
class MutualTls(TlsFiles):
    """This process's certificate, and the authorities that signed its peers'."""

    cert: Path
    key: Path
    ca: Path
    _pems: Callable[[], tuple[bytes, bytes, bytes]] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_pems", Reloading(self.paths, self._read))

    @classmethod
    def from_env(cls) -> Self | None:
        missing = [name for name in TLS_FILES if not os.environ.get(name)]
        if len(missing) == len(TLS_FILES):
            return None
        if missing:
            raise SetupError(f"mutual TLS also needs {' and '.join(missing)}")
        tls = cls(*(Path(os.environ[name]) for name in TLS_FILES))
        tls._pems()
        return tls

    def grpc_server(self) -> grpc.ServerCredentials:
        served = self._pems()

        def configuration() -> grpc.ServerCertificateConfiguration:
            ca, key, cert = served
            return grpc.ssl_server_certificate_configuration([(key, cert)], ca)

        def if_changed() -> grpc.ServerCertificateConfiguration | None:
            nonlocal served
            before, served = served, self._pems()
            return None if served is before else configuration()

        return grpc.dynamic_ssl_server_credentials(configuration(), if_changed, True)  # type: ignore[arg-type]

    def grpc_client(self) -> grpc.ChannelCredentials:
        """Unlike a server, a channel keeps what it was opened with."""
        return grpc.ssl_channel_credentials(*self._pems())

    def _read(self) -> tuple[bytes, bytes, bytes]:
        self.check_dates()
        return self.ca.read_bytes(), self.key.read_bytes(), self.cert.read_bytes()


@dataclass(frozen=True, slots=True)
class ClusterCredentials:
    """What members authenticate with on the control, peer and KV connections."""

    token: Token = field(default_factory=Token)
    tls: MutualTls | None = None

    HOW_TO_SET = f"set {CLUSTER_TOKEN} or {', '.join(TLS_FILES)}"

    @classmethod
    def from_env(cls) -> Self:
        return cls(Token.from_env(CLUSTER_TOKEN), MutualTls.from_env())

    def __bool__(self) -> bool:
        return bool(self.token or self.tls)

    def check_exposure(self, what: str, address: Address, *, insecure: bool) -> None:
        """Refuse a listener for members that other hosts could use without a credential."""
        check_exposure(what, address, guarded=bool(self), insecure=insecure, fix=self.HOW_TO_SET)
