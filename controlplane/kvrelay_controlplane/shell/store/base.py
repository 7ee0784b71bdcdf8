"""What every store promises. Any call may block."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Protocol, Self

import msgspec

from kvrelay_controlplane.base.policy import Policy, PolicyChanges
from kvrelay_controlplane.fleet.instance import ROLES, Decision

Rows = Iterable[tuple[str, str | bytes]]
"""Names with their values in JSON."""


class StoreError(Exception):
    """A call did not go through."""


class InDoubt(StoreError):
    """A write got no answer. If it took effect, the next renewal raises Deposed."""


class Deposed(StoreError):
    """The tenure is over, and nothing more can be written under it."""


@dataclass(frozen=True, slots=True)
class Saved:
    decisions: dict[str, Decision]
    policy: PolicyChanges
    """Only the fields that an operator has set, so the rest follow each release's defaults."""

    @classmethod
    def decode(cls, decisions: Rows, policy: Rows) -> Self:
        """Raises ValueError for anything that this release would not have written."""
        saved, defaults = cls({}, {}), asdict(Policy())
        for name, text in decisions:
            saved.decisions[name] = msgspec.json.decode(text, type=Decision)
            if saved.decisions[name].role not in (0, *ROLES):
                raise ValueError("an instance has an unknown role")
        for name, text in policy:
            if name not in defaults:
                raise ValueError(f"the policy has no field {name!r}")
            saved.policy[name] = msgspec.json.decode(text, type=type(defaults[name]))
        return saved


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


class StoreSession(Protocol):
    """One control plane's time as the leader. A save is whole and durable when it returns."""

    @property
    def term(self) -> int:
        """Higher than any before it, or 0 in a store that has only one control plane."""

    def load(self) -> Saved: ...
    def save_decision(self, instance_id: str, decision: Decision) -> None: ...
    def save_policy(self, changes: PolicyChanges) -> None: ...
    def renew(self) -> None: ...
    def resign(self) -> None: ...


class Store(Protocol):
    """Contents that cannot be trusted raise SetupError, and are left as they are."""

    def read(self) -> Saved:
        """Changes nothing, and needs no tenure."""

    def campaign(self, address: str, after: int = 0) -> StoreSession | str:
        """Lead in a term later than `after` if nobody leads, or else give the leader's address."""
