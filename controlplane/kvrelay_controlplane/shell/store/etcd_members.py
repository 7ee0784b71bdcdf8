"""Calls to an etcd cluster, through whichever member answers."""

import os
import ssl
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

import msgspec
import requests
from etcd3gw.client import Etcd3Client
from etcd3gw.exceptions import Etcd3Exception
from requests.adapters import HTTPAdapter
from urllib3.exceptions import ProtocolError

from kvrelay_controlplane.shell.store.base import StoreError
from kvrelay_core.address import Address
from kvrelay_core.credentials import secret_from_env
from kvrelay_core.errors import SetupError
from kvrelay_core.tls import TlsFiles

Result = TypeVar("Result")

CA, CERT, KEY, USER, PASSWORD = (
    f"KVRELAY_ETCD_{name}" for name in ("CA", "CERT", "KEY", "USER", "PASSWORD")
)
_LOG_IN_SECONDS = 2.0
"""The least timeout for logging in, since etcd hashes passwords slowly on purpose."""
_LOGGED_OUT = ("invalid auth token", "revision of auth store is old")
_REFUSED_BY_ALL = (
    *("authentication failed", "authentication is not enabled"),
    *("permission denied", "user name is empty"),
)
"""Errors that are final when one member gives them, because all members have the same users."""
_REFUSED_BY_ONE = ("CommonName", "TLS failed", "HTTP request to an HTTPS server")
"""Errors that are final only if all members give one, because each has its own certificate."""
_UNAVAILABLE = 14
"""The gRPC status code, as etcd's JSON gateway passes it on."""
_NO_GATEWAY = (
    "it hung up without an HTTP answer. If etcd has --listen-client-http-urls, give that address"
)
_SERVER_CERTIFICATE = (
    "etcd's JSON gateway cannot call etcd itself. With TLS it presents --cert-file, "
    "so that certificate needs the usage clientAuth too"
)


class CredentialsRefused(StoreError, SetupError):
    """etcd does not accept our credentials, or we do not accept its certificate. No retry helps."""


@dataclass(frozen=True, slots=True, repr=False)
class Credentials:
    """The TLS files and the user for etcd, from the KVRELAY_ETCD_* variables."""

    tls: TlsFiles | None
    user: str
    password: Callable[[], str]

    @classmethod
    def from_env(cls) -> Self:
        password = secret_from_env(PASSWORD, str.strip)
        given = {name: os.environ.get(name, "") for name in (CERT, KEY, CA, USER)}
        given[PASSWORD] = password()
        for one, needs in (CERT, KEY), (KEY, CERT), (CERT, CA), (USER, PASSWORD), (PASSWORD, USER):
            if given[one] and not given[needs]:
                raise SetupError(f"{one} also needs {needs}")
        files = TlsFiles(*(Path(given[name]) if given[name] else None for name in (CERT, KEY, CA)))
        return cls(files if files.ca else None, given[USER], password)


class _OurTls(HTTPAdapter):
    """Connects with our own context, in place of the one that urllib3 would make."""

    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__()
        self.poolmanager.connection_pool_kw["ssl_context"] = context


class Members:
    """The members of an etcd cluster. Each call starts with the member that answered last."""

    def __init__(self, addresses: Sequence[Address], credentials: Credentials) -> None:
        self._addresses = list(addresses)
        self._credentials = credentials
        self._session = requests.Session()
        self._session.trust_env = False  # No proxy, and no authority but the one given.
        if credentials.tls:
            self._session.mount("https://", _OurTls(credentials.tls.client_context()))

    def call(self, action: Callable[[Etcd3Client], Result], timeout: float) -> Result:
        """`action` may reach several members, so it must be safe to repeat."""
        addresses, problems = self._addresses, []
        for turn, address in enumerate(addresses):
            try:
                result = self._as_user(address, action, timeout)
            # etcd3gw raises KeyError for an error inside a streamed answer.
            except (Etcd3Exception, OSError, KeyError) as error:
                problems.append(f"{address}: {_explain(error)}")
            else:
                self._addresses = addresses[turn:] + addresses[:turn]
                return result
        problem = "; ".join(sorted(problems))
        if _shows(problem, _REFUSED_BY_ALL) or all(_shows(p, _REFUSED_BY_ONE) for p in problems):
            raise CredentialsRefused(
                f"cannot use etcd ({problem}). Check the KVRELAY_ETCD_* variables"
            )
        raise StoreError(f"no member of etcd gave an answer ({problem})")

    def _as_user(
        self, address: Address, action: Callable[[Etcd3Client], Result], timeout: float
    ) -> Result:
        client, user = self._client(address, timeout), self._credentials.user
        if not user:
            return action(client)
        if "Authorization" in self._session.headers:
            try:
                return action(client)
            except Etcd3Exception as error:
                if not _shows(_explain(error), _LOGGED_OUT):
                    raise
        answer = self._client(address, max(timeout, _LOG_IN_SECONDS)).post(
            client.get_url("/auth/authenticate"),
            json={"name": user, "password": self._credentials.password()},
            headers={"Authorization": None},
        )
        self._session.headers["Authorization"] = answer["token"]
        return action(client)

    def _client(self, address: Address, timeout: float) -> Etcd3Client:
        return Etcd3Client(
            address.host,
            address.port,
            protocol="https" if self._credentials.tls else "http",
            timeout=timeout,
            api_path="/v3/",
            session=self._session,
        )


def _shows(problem: str, signs: Sequence[str]) -> bool:
    return any(sign in problem for sign in signs)


def _explain(error: Exception) -> str:
    match cause := error.__context__ or error:
        case requests.Timeout():
            return "timed out"
        case requests.exceptions.SSLError():
            reason = str(getattr(cause.args[0], "reason", cause))
            # A proxy with no member behind it hangs up, where etcd would send an alert.
            return "cannot be reached" if "EOF" in reason else f"TLS failed: {reason}"
        case requests.ConnectionError() if isinstance(cause.args[0], ProtocolError):
            return _NO_GATEWAY
        case requests.ConnectionError():
            return "cannot be reached"
    text = getattr(error, "detail_text", None) or f"an unexpected answer ({error!r})"
    try:
        answer = msgspec.json.decode(text)
        message = str(answer["message"])[:200]
    except (ValueError, KeyError, TypeError):
        return " ".join(text.split())[:200]
    # The gateway's words for its own failed connection vary, but etcd signs all that it says.
    if answer.get("code") == _UNAVAILABLE and not message.startswith("etcdserver:"):
        return f"{message}: {_SERVER_CERTIFICATE}"
    return message
