"""Says whose an API key is. docs/tenants.md describes the file that lists them."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Self

import msgspec
import yaml

from kvrelay.v1 import cluster_pb2
from kvrelay_core.credentials import TENANTS_FILE, Token, bearer, check_token, read_secret
from kvrelay_core.errors import SetupError
from kvrelay_core.reloading import Reloading
from kvrelay_sidecar.api.body import Body

DEFAULT = "default"
"""The tenant of any API key that is given outside the file."""
MAX_TENANTS = 1024


class _Entry(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    keys: list[Annotated[str, msgspec.Meta(min_length=1)]] = []
    weight: Annotated[float, msgspec.Meta(ge=0.001, le=1000)] = 1.0
    max_requests: Annotated[int, msgspec.Meta(ge=0, le=1_000_000)] = 0
    own_cache: bool = False


class Tenant(msgspec.Struct, frozen=True):
    """Whoever a request is from, with their settings. With no file of tenants, it has no name."""

    name: str = ""
    entry: _Entry = _Entry()

    def to_proto(self) -> cluster_pb2.Tenant | None:
        weight, limit = self.entry.weight, self.entry.max_requests
        if not self.name:
            return None
        return cluster_pb2.Tenant(name=self.name, weight=weight, max_requests=limit)

    def salted(self, body: Body) -> Body:
        """The body with this tenant's `cache_salt`. vLLM keeps different salts' caches apart.

        Every salt is hashed, lest a client that shares its cache send another tenant's as its own.
        """
        if not self.name:
            return body
        salt = body.text("cache_salt")
        is_invalid = not salt and body.get("cache_salt") is not None
        if is_invalid or not (salt or self.entry.own_cache):
            return body
        owner = self.name if self.entry.own_cache else ""
        return body.edited(cache_salt=_digest(f"{owner}\0{salt}").hex())


class _Listing(msgspec.Struct, frozen=True):
    by_key: dict[bytes, Tenant]
    """By each key's digest, so that the time of a lookup says nothing of any key."""
    default: Tenant


class Tenants:
    """The API keys that a gateway accepts, and their tenants. It is false if no key is needed."""

    def __init__(self, api_key: Token, listing: Callable[[], _Listing] | None = None) -> None:
        self._api_key = api_key
        self._listing = listing

    @classmethod
    def from_env(cls, api_key: Token) -> Self:
        if not (path := os.environ.get(TENANTS_FILE)):
            return cls(api_key)
        return cls(api_key, Reloading.loaded([Path(path)], lambda: _read(path)))

    def __bool__(self) -> bool:
        return bool(self._api_key or self._listing)

    def identify(self, authorization: str) -> Tenant | None:
        """The tenant of an Authorization header, or None if its key is wrong or missing."""
        key = bearer(authorization)
        if self._listing is None:
            return _ANYONE if self._api_key.admits(key) else None
        listing = self._listing()
        is_default = self._api_key and self._api_key.admits(key)
        return listing.by_key.get(_digest(key), listing.default if is_default else None)


_ANYONE = Tenant()


def _read(path: str) -> _Listing:
    """Parse the file of tenants. No error quotes it, since it is full of secrets."""
    where = f"{TENANTS_FILE}: {path}"
    try:
        # This loader leaves every value a string, so that a key such as 0123 stays as it is.
        entries = yaml.load(read_secret(TENANTS_FILE, path), yaml.BaseLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        raise SetupError(
            f"{where} is not YAML{f' at line {mark.line + 1}' if mark else ''}"
        ) from None
    if not (isinstance(entries, dict) and len(entries) <= MAX_TENANTS):
        raise SetupError(f"{where} must map up to {MAX_TENANTS} tenants' names to their settings")
    by_key: dict[bytes, Tenant] = {}
    default = Tenant(DEFAULT)
    for name, settings in entries.items():
        if not (0 < len(name) <= 128 and name.isprintable()):
            raise SetupError(f"{where}: a tenant's name must be 1 to 128 printable characters")
        try:
            tenant = Tenant(name, msgspec.convert(settings, _Entry, strict=False))
        except msgspec.ValidationError as error:
            raise SetupError(f"{where}: the tenant {name}: {error}") from None
        for key in tenant.entry.keys:
            check_token(f"{where}: each key of the tenant {name}", key)
            if (owner := by_key.setdefault(_digest(key), tenant)) is not tenant:
                raise SetupError(f"{where}: the tenants {owner.name} and {name} share a key")
        default = tenant if name == DEFAULT else default
    return _Listing(by_key, default)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()
