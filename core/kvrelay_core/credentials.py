"""The cluster's credentials. Secrets come from files or the environment, never from arguments."""

import hmac
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from kvrelay_core.address import Address, check_exposure
from kvrelay_core.errors import SetupError

CLUSTER_TOKEN = "KVRELAY_CLUSTER_TOKEN"
ADMIN_TOKEN = "KVRELAY_ADMIN_TOKEN"
API_KEY = "KVRELAY_API_KEY"
TLS_FILES = ("KVRELAY_TLS_CERT", "KVRELAY_TLS_KEY", "KVRELAY_TLS_CA")


def secret_from_env(name: str) -> str:
    """Read the variable `name`, or the file that `name`_FILE points to."""
    value = os.environ.get(name, "")
    if path := os.environ.get(f"{name}_FILE"):
        if value:
            raise SetupError(f"both {name} and {name}_FILE are set: choose one")
        try:
            value = Path(path).read_text("utf-8-sig", errors="replace").strip()
        except OSError as error:
            raise SetupError(f"{name}_FILE: cannot read {path}: {error.strerror}") from error
        if not value:
            raise SetupError(f"{name}_FILE: {path} is empty")
    return value


@dataclass(frozen=True, slots=True)
class Token:
    """A shared secret that stays out of reprs. An empty one guards nothing."""

    value: str = field(default="", repr=False)

    @classmethod
    def from_env(cls, name: str) -> Self:
        value = secret_from_env(name)
        if not all("!" <= character <= "~" for character in value):
            raise SetupError(f"{name} must be printable ASCII without spaces")
        return cls(value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def admits(self, offered: str) -> bool:
        offered_bytes = offered.encode(errors="replace")
        return not self or hmac.compare_digest(offered_bytes, self.value.encode())

    def admits_bearer(self, authorization: str) -> bool:
        scheme, _, offered = authorization.partition(" ")
        return self.admits(offered if scheme.lower() == "bearer" else "")

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What a gRPC call sends to present this token."""
        return (("authorization", f"Bearer {self.value}"),) if self else ()


@dataclass(frozen=True, slots=True)
class MutualTls:
    """This process's certificate, and the authority that signed its peers'."""

    cert: Path
    key: Path
    ca: Path

    @classmethod
    def from_env(cls) -> Self | None:
        missing = [name for name in TLS_FILES if not os.environ.get(name)]
        if len(missing) == len(TLS_FILES):
            return None
        if missing:
            raise SetupError(f"mutual TLS also needs {' and '.join(missing)}")
        tls = cls(*(Path(os.environ[name]) for name in TLS_FILES))
        try:
            tls.server_context()
        except OSError as error:
            raise SetupError(f"cannot load {tls.cert}, {tls.key} and {tls.ca}: {error}") from error
        return tls

    def server_context(self) -> ssl.SSLContext:
        return self._context(ssl.Purpose.CLIENT_AUTH)

    def client_context(self) -> ssl.SSLContext:
        return self._context(ssl.Purpose.SERVER_AUTH)

    def grpc_server(self) -> grpc.ServerCredentials:
        identity = (self.key.read_bytes(), self.cert.read_bytes())
        return grpc.ssl_server_credentials([identity], self.ca.read_bytes(), True)

    def grpc_client(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(
            self.ca.read_bytes(), self.key.read_bytes(), self.cert.read_bytes()
        )

    def _context(self, purpose: ssl.Purpose) -> ssl.SSLContext:
        context = ssl.create_default_context(purpose, cafile=self.ca)
        context.load_cert_chain(self.cert, self.key)
        context.verify_mode = ssl.CERT_REQUIRED
        return context


@dataclass(frozen=True, slots=True)
class ClusterCredentials:
    """What members authenticate with on the control, peer and KV connections."""

    token: Token = Token()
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
