"""The interface that every store implements. Any call may block, so callers use a thread."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Protocol, Self

import msgspec

from kvrelay_controlplane.base.policy import FIELDS, PolicyChanges
from kvrelay_controlplane.controllers.adapters import Adapter
from kvrelay_controlplane.fleet.instance import ROLES, Decision

Rows = Iterable[tuple[str, str | bytes]]
"""Names with their values in JSON."""


class StoreError(Exception):
    """A call to the store failed."""


class InDoubt(StoreError):
    """A write got no answer, so it may or may not have been stored.

    If it was, the next renewal raises Deposed, and the next leader loads it.
    """


class Deposed(StoreError):
    """This control plane's term is over, and its session can write nothing more."""


@dataclass(frozen=True, slots=True)
class Saved:
    """Everything that a store holds."""

    decisions: dict[str, Decision]
    """By instance id."""
    policy: PolicyChanges
    """Only the fields that an operator has set, so the rest follow each release's defaults."""
    unknown_policy: PolicyChanges = field(default_factory=dict)
    """What only a later release understands: unknown fields, and unknown values of known enums.

    They are not put in force, and they stay in the store for that release to find again. No name is
    both here and in `policy`.
    """
    adapters: list[Adapter] = field(default_factory=list)

    @property
    def whole_policy(self) -> PolicyChanges:
        return self.policy | self.unknown_policy

    @classmethod
    def decode(cls, decisions: Rows, policy: Rows, adapters: str | bytes) -> Self:
        """Raises ValueError if a row is damaged."""
        saved = cls({}, {}, adapters=msgspec.json.decode(adapters or "[]", type=list[Adapter]))
        for name, text in decisions:
            saved.decisions[name] = msgspec.json.decode(text, type=Decision)
            if saved.decisions[name].role not in (0, *ROLES):
                raise ValueError("an instance has an unknown role")
        for name, text in policy:
            known = FIELDS.get(name)
            value = msgspec.json.decode(text, type=type(known.default) if known else object)
            is_unknown = not known or (known.choices and value not in known.choices.values())
            (saved.unknown_policy if is_unknown else saved.policy)[name] = value
        return saved


def encode(value: object) -> str:
    return msgspec.json.encode(value).decode()


class StoreSession(Protocol):
    """A leader's access to the store, for one term.

    A save is atomic, is durable when it returns, and leaves every other key as it was.
    """

    @property
    def term(self) -> int:
        """Higher than every earlier term, or 0 in a store that serves only one control plane."""

    def load(self) -> Saved: ...
    def save_decision(self, instance_id: str, decision: Decision) -> None: ...
    def save_policy(self, changes: PolicyChanges) -> None: ...
    def save_adapters(self, adapters: list[Adapter]) -> None: ...
    def renew(self) -> None: ...
    def resign(self) -> None: ...

    def why_full(self) -> str:
        """Why a save would find no room, or "" if it would. This changes nothing."""


class Store(Protocol):
    """Keeps operators' decisions, and elects the leader that may write them.

    Contents that cannot be trusted raise SetupError, and are left as they are.
    """

    def read(self) -> Saved:
        """Read the store without changing it. A standby may call this too."""

    def campaign(self, address: str, after: int = 0) -> StoreSession | str:
        """Lead in a term later than `after` if nobody leads, or else give the leader's address."""
