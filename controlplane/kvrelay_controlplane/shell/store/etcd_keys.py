"""The keys under one prefix of etcd, and leases for them."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from etcd3gw.lease import Lease

from kvrelay_controlplane.shell.store.etcd_members import Members

Json = dict[str, Any]

_QUICK_SECONDS, _SECONDS = 0.5, 2.0
"""Timeouts for one member. A call that keeps a lease alive takes the short one, to leave time for
another member before the lease lapses. A write takes the long one, because it waits for disks."""


class Keys:
    """Reads and writes in etcd transactions. Names are relative to the prefix."""

    def __init__(self, members: Members, prefix: str) -> None:
        self._members = members
        self._prefix = prefix

    def read(self, *names: str, quickly: bool = False) -> dict[str, bytes]:
        """Read one snapshot. A name that ends in a slash stands for every key under it."""
        request = {"success": [self._get(name) for name in names]}
        return self._found(self._transact(request, _QUICK_SECONDS if quickly else _SECONDS))

    def write(
        self,
        values: Mapping[str, bytes],
        *,
        leased: tuple[str, bytes, int],
        expecting: Mapping[str, bytes | None],
    ) -> bool:
        """Write all or nothing, as long as the keys in `expecting` have those values or none.

        `leased` is a further name, value and lease. That value must be unique. When an answer is
        lost and the write is repeated, finding the value shows that the first try succeeded.
        """
        name, value, _ = leased
        request = {
            "compare": [self._holds(*expected) for expected in expecting.items()],
            "success": [self._put(*leased), *(self._put(*entry) for entry in values.items())],
            "failure": [self._get(name)],
        }
        answer = self._transact(request, _SECONDS)
        return answer.get("succeeded", False) or self._found(answer).get(name) == value

    def write_nothing(self) -> None:
        """A write whose condition never holds. A full etcd refuses it all the same."""
        never = {"compare": [self._holds("format", b"")], "success": [self._put("format", b"")]}
        self._transact(never, _SECONDS)

    def grant(self, seconds: int) -> int:
        return self._members.call(lambda client: client.lease(seconds), _SECONDS).id

    def keep_alive(self, lease: int) -> bool:
        return self._members.call(lambda client: Lease(lease, client).refresh(), _QUICK_SECONDS) > 0

    def revoke(self, lease: int) -> None:
        self._members.call(lambda client: Lease(lease, client).revoke(), _QUICK_SECONDS)

    def _transact(self, request: Json, timeout: float) -> Json:
        return dict(self._members.call(lambda client: client.transaction(request), timeout))

    def _found(self, answer: Json) -> dict[str, bytes]:
        entries = [
            kv
            for step in answer.get("responses", ())
            for kv in step["response_range"].get("kvs", ())
        ]
        names = [b64decode(kv["key"]).decode(errors="replace") for kv in entries]
        values = [b64decode(kv.get("value", "")) for kv in entries]
        return {n.removeprefix(self._prefix): value for n, value in zip(names, values, strict=True)}

    def _get(self, name: str) -> Json:
        # "0" is the character after the slash.
        under = {"range_end": self._key(name[:-1] + "0")} if name.endswith("/") else {}
        return {"request_range": {"key": self._key(name), **under}}

    def _put(self, name: str, value: bytes, lease: int = 0) -> Json:
        return {"request_put": {"key": self._key(name), "value": _text(value), "lease": lease}}

    def _holds(self, name: str, value: bytes | None) -> Json:
        if value is None:
            return {"key": self._key(name), "target": "CREATE", "create_revision": 0}
        return {"key": self._key(name), "target": "VALUE", "value": _text(value)}

    def _key(self, name: str) -> str:
        return _text((self._prefix + name).encode())


def _text(data: bytes) -> str:
    return b64encode(data).decode()
