"""A store in etcd, which also elects the leader. Its keys, under /PREFIX/:

    format          1
    term            the latest term
    leader          the leader's address and term. The key is deleted when its lease lapses
    decisions/ID    an operator's decision about an instance, in JSON
    policy/FIELD    a policy field that an operator has set, in JSON
    adapters        the list of adapters, in JSON

Each write is a transaction that goes through only if `leader` is exactly as its writer left it, and
that changes `leader` too. So a deposed leader writes nothing. Nor can a write that was stuck in a
frozen member undo a later one when that member wakes.
"""

import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress

import msgspec

from kvrelay_controlplane.base.policy import PolicyChanges
from kvrelay_controlplane.controllers.adapters import Adapter
from kvrelay_controlplane.fleet.instance import Decision
from kvrelay_controlplane.shell.store.base import Deposed, InDoubt, Saved, StoreError, encode
from kvrelay_controlplane.shell.store.etcd_keys import Keys
from kvrelay_controlplane.shell.store.etcd_members import (
    PASSWORD,
    USER,
    Credentials,
    CredentialsRefused,
    Members,
)
from kvrelay_core.address import Address
from kvrelay_core.errors import SetupError

FORMAT = b"1"
LEASE_SECONDS = 2
"""The shortest lease that etcd grants with its default election timeout. With a longer election
timeout, etcd lengthens the lease."""


class _Leader(msgspec.Struct, frozen=True):
    """The value of the `leader` key."""

    address: str
    term: int
    write: str = msgspec.field(default_factory=lambda: secrets.token_hex(8))
    """A nonce, which makes the value differ after every write."""

    @property
    def value(self) -> bytes:
        return msgspec.json.encode(self)


class EtcdStore:
    """The `Store` that several control planes share."""

    def __init__(self, url: str) -> None:
        if "@" in url:
            raise SetupError(f"a store's URL takes no credentials: set {USER} and {PASSWORD}")
        hosts, _, prefix = url.removeprefix("etcd://").partition("/")
        members = Members(
            [Address.parse(host) for host in hosts.split(",")], Credentials.from_env()
        )
        self._keys = Keys(members, f"/{prefix.strip('/') or 'kvrelay'}/")
        self._url = url

    def read(self) -> Saved:
        found = self._checked(self._keys.read("format", "decisions/", "policy/", "adapters"))
        try:
            decisions, policy = _under("decisions/", found), _under("policy/", found)
            return Saved.decode(decisions, policy, found.get("adapters", ""))
        except ValueError as error:
            raise self._refusal(f"is damaged ({error})") from error

    def campaign(self, address: str, after: int = 0) -> "EtcdSession | str":
        found = self._checked(self._keys.read("format", "term", "leader", quickly=True))
        try:
            if "leader" in found:
                return msgspec.json.decode(found["leader"], type=_Leader).address
            leader = _Leader(address, max(int(found.get("term", 0)), after) + 1)
        except ValueError as error:
            raise self._refusal(f"is damaged ({error})") from error
        self.read()  # Refuse a damaged store before writing anything to it.
        lease = self._keys.grant(LEASE_SECONDS)
        won = self._keys.write(
            {"format": FORMAT, "term": b"%d" % leader.term},
            leased=("leader", leader.value, lease),
            expecting={"leader": None, "term": found.get("term")},
        )
        return EtcdSession(self, self._keys, leader, lease) if won else ""

    def _checked(self, found: dict[str, bytes]) -> dict[str, bytes]:
        if (version := found.get("format", FORMAT)) != FORMAT:
            shown = version[:20].decode(errors="replace")
            raise self._refusal(f"has format {shown}, and this kvrelay reads format {int(FORMAT)}")
        return found

    def _refusal(self, why: str) -> SetupError:
        return SetupError(
            f"the store {self._url} {why}. It was left untouched: another prefix starts afresh"
        )


class EtcdSession:
    """A leader's `StoreSession`. One thread may renew it while another saves."""

    def __init__(self, store: EtcdStore, keys: Keys, leader: _Leader, lease: int) -> None:
        self.term = leader.term
        self._store = store
        self._keys = keys
        self._leader = leader
        self._lease = lease
        self._writing = threading.Lock()

    def load(self) -> Saved:
        return self._store.read()

    def save_decision(self, instance_id: str, decision: Decision) -> None:
        self._save({f"decisions/{instance_id}": decision})

    def save_policy(self, changes: PolicyChanges) -> None:
        self._save({f"policy/{name}": value for name, value in changes.items()})

    def save_adapters(self, adapters: list[Adapter]) -> None:
        self._save({"adapters": adapters})

    def renew(self) -> None:
        if not self._keys.keep_alive(self._lease):
            raise Deposed("its lease has lapsed")
        if self._writing.acquire(blocking=False):  # A write in progress makes the same check.
            try:
                if self._keys.read("leader", quickly=True).get("leader") != self._leader.value:
                    raise self._overtaken()
            finally:
                self._writing.release()

    def why_full(self) -> str:
        try:
            self._keys.write_nothing()
        except StoreError as error:  # Any other failure also shows in the next renewal.
            return f"etcd is full: {error}" if "space exceeded" in str(error) else ""
        return ""

    def resign(self) -> None:
        with suppress(StoreError):  # An unrevoked lease lapses by itself.
            self._keys.revoke(self._lease)

    def _save(self, values: Mapping[str, object]) -> None:
        with self._writing:
            leader = _Leader(self._leader.address, self.term)
            try:
                written = self._keys.write(
                    {name: encode(value).encode() for name, value in values.items()},
                    leased=("leader", leader.value, self._lease),
                    expecting={"leader": self._leader.value},
                )
            except CredentialsRefused:
                raise
            except StoreError as error:
                raise InDoubt(str(error)) from error
            if not written:
                raise self._overtaken()
            self._leader = leader

    def _overtaken(self) -> Deposed:
        return Deposed(f"the store no longer stands as term {self.term} left it")


def _under(folder: str, found: Mapping[str, bytes]) -> list[tuple[str, bytes]]:
    return [(k.removeprefix(folder), value) for k, value in found.items() if k.startswith(folder)]
