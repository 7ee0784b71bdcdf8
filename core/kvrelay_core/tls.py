"""TLS from files that may be replaced while the process runs."""

import ssl
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from kvrelay_core.errors import SetupError
from kvrelay_core.reloading import Reloading

_OUT_OF_DATE = {9: "is not valid yet", 10: "has expired"}
"""By OpenSSL's codes for a certificate that fails to verify."""


@dataclass(frozen=True, slots=True)
class TlsFiles:
    """A certificate with its key, and the authorities that the other end's must come from."""

    cert: Path | None
    key: Path | None
    ca: Path | None

    @property
    def paths(self) -> list[Path]:
        return [path for path in (self.cert, self.key, self.ca) if path]

    def client_context(self) -> ssl.SSLContext:
        return self._following(partial(self._load, ssl.Purpose.SERVER_AUTH, ssl.CERT_REQUIRED))

    def server_context(
        self, clients: ssl.VerifyMode = ssl.CERT_REQUIRED, ciphers: str = ""
    ) -> ssl.SSLContext:
        return self._following(partial(self._load, ssl.Purpose.CLIENT_AUTH, clients, ciphers))

    def check_dates(self) -> None:
        """Raise SetupError if the certificate is out of date, which no peer would tell us.

        Python cannot read a certificate's dates, so this shakes hands with itself. A certificate
        may be good for only one end of a connection, so it is verified as each in turn.
        """
        for of_server, of_client in (
            (ssl.CERT_REQUIRED, ssl.CERT_NONE),
            (ssl.CERT_NONE, ssl.CERT_REQUIRED),
        ):
            client = self._load(ssl.Purpose.SERVER_AUTH, of_server)
            server = self._load(ssl.Purpose.CLIENT_AUTH, of_client)
            if problem := _OUT_OF_DATE.get(_verification_code(client, server)):
                raise SetupError(f"the certificate {self.cert}, or its authority's, {problem}")

    def _following(self, load: Callable[[], ssl.SSLContext]) -> ssl.SSLContext:
        return _LatestContext(Reloading.loaded(self.paths, load))

    def _load(
        self, purpose: ssl.Purpose, verify: ssl.VerifyMode, ciphers: str = ""
    ) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(purpose, cafile=self.ca)
            if self.cert:
                context.load_cert_chain(self.cert, self.key)
            if ciphers:
                context.set_ciphers(ciphers)
        except OSError as error:
            raise SetupError(f"cannot load {', '.join(map(str, self.paths))}: {error}") from error
        context.check_hostname &= verify == ssl.CERT_REQUIRED
        context.verify_mode = verify
        # Python 3.13 turns this on, and then refuses an authority that gRPC accepts, such as one
        # from a plain `openssl req -x509`.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        return context


class _LatestContext(ssl.SSLContext):
    """Hands each new connection to the context of the files as they are then."""

    def __new__(cls, latest: Callable[[], ssl.SSLContext]) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_CLIENT)

    def __init__(self, latest: Callable[[], ssl.SSLContext]) -> None:
        self._latest = latest

    def wrap_socket(self, *args: Any, **options: Any) -> ssl.SSLSocket:
        return self._latest().wrap_socket(*args, **options)

    def wrap_bio(self, *args: Any, **options: Any) -> ssl.SSLObject:
        return self._latest().wrap_bio(*args, **options)


def _verification_code(client: ssl.SSLContext, server: ssl.SSLContext) -> int:
    client.check_hostname = False
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up), server.wrap_bio(up, down, server_side=True)
    try:
        for end in ends * 2:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLError as error:
        return getattr(error, "verify_code", 0)
    return 0
