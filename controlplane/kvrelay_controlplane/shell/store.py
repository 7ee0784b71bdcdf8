"""Where operators' decisions outlive the control plane. All else is rebuilt from the sidecars."""

import os
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from kvrelay_controlplane.instance import ROLES, Decision
from kvrelay_controlplane.policy import Policy, PolicyChanges
from kvrelay_core.errors import SetupError

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"kvrl")
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    CREATE TABLE decisions (instance TEXT PRIMARY KEY NOT NULL, json TEXT NOT NULL);
    CREATE TABLE policy (field TEXT PRIMARY KEY NOT NULL, json TEXT NOT NULL);
    COMMIT;
"""


class StoreError(Exception):
    """A write did not happen."""


@dataclass(frozen=True, slots=True)
class Saved:
    decisions: dict[str, Decision]
    policy: PolicyChanges
    """Only the fields that an operator has set, so the rest follow each release's defaults."""


class Store(Protocol):
    """A save is whole and durable when it returns, or raises StoreError. Calls may block."""

    def load(self) -> Saved: ...
    def save_decision(self, instance_id: str, decision: Decision) -> None: ...
    def save_policy(self, changes: PolicyChanges) -> None: ...


def open_store(url: str) -> Store:
    if not url:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        return SqliteStore(Path(state) / "kvrelay" / "control.db")
    name = url.removeprefix("sqlite:///")
    if name in (url, ""):
        raise SetupError("--store must be sqlite:///FILE, as in sqlite:////var/lib/control.db")
    path = Path(name)
    if not (path.is_absolute() or path.parent.is_dir()):
        raise SetupError(
            f"--store: there is no folder {path.absolute().parent}. "
            f"An absolute path brings its own slash, as in sqlite:////{name}"
        )
    return SqliteStore(path.absolute())


class SqliteStore:
    """Writes are rare, so each opens the file for itself and nothing stays locked."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def load(self) -> Saved:
        """Read the store, or make an empty one. A file that is refused is never opened to write."""
        try:
            if self._path.exists() and (saved := self._read_a_copy()):
                return saved
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with _connect(self._path) as database:
                database.executescript(_SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot use the store {self._path}: {error}") from error
        return Saved({}, {})

    def save_decision(self, instance_id: str, decision: Decision) -> None:
        with self._transaction() as database:
            row = instance_id, msgspec.json.encode(decision).decode()
            database.execute("REPLACE INTO decisions VALUES (?, ?)", row)

    def save_policy(self, changes: PolicyChanges) -> None:
        with self._transaction() as database:
            rows = [(name, msgspec.json.encode(value).decode()) for name, value in changes.items()]
            database.executemany("REPLACE INTO policy VALUES (?, ?)", rows)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with _connect(self._path) as database, database:
                yield database
        except sqlite3.Error as error:
            raise StoreError(f"cannot write to the store {self._path}: {error}") from error

    def _read_a_copy(self) -> Saved | None:
        # Even a reader rolls back a crashed write, and so changes a file that we may yet refuse.
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder) / "store"
            shutil.copyfile(self._path, copy)
            for suffix in ("-journal", "-wal"):
                if (log := Path(f"{self._path.resolve()}{suffix}")).exists():
                    shutil.copyfile(log, f"{copy}{suffix}")
            try:
                with _connect(copy) as database:
                    return self._read(database)
            except (sqlite3.DatabaseError, ValueError, TypeError) as error:
                raise self._refusal(f"is damaged ({error})") from error

    def _read(self, database: sqlite3.Connection) -> Saved | None:
        def pragma(name: str) -> int | str:
            value: int | str = database.execute(f"PRAGMA {name}").fetchone()[0]
            return value

        if pragma("page_count") == 0 and self._path.stat().st_size != 1:
            return None  # Its making was cut short. SQLite also takes any one byte for empty.
        if pragma("application_id") != _APPLICATION_ID:
            raise self._refusal("is not a kvrelay store")
        if (found := pragma("user_version")) != FORMAT:
            raise self._refusal(f"has format {found}, and this kvrelay reads format {FORMAT}")
        if (verdict := pragma("integrity_check")) != "ok":
            raise ValueError(verdict)
        decisions = {
            name: msgspec.json.decode(text, type=Decision)
            for name, text in database.execute("SELECT instance, json FROM decisions")
        }
        if any(stored.role not in (0, *ROLES) for stored in decisions.values()):
            raise ValueError("an instance has an unknown role")
        policy, defaults = {}, asdict(Policy())
        for name, text in database.execute("SELECT field, json FROM policy"):
            if name not in defaults:
                raise ValueError(f"the policy has no field {name!r}")
            policy[name] = msgspec.json.decode(text, type=type(defaults[name]))
        return Saved(decisions, policy)

    def _refusal(self, why: str) -> SetupError:
        return SetupError(
            f"the store {self._path} {why}. It was left untouched: "
            "move it away to start afresh, or name another with --store"
        )


def _connect(path: Path) -> closing[sqlite3.Connection]:
    database = sqlite3.connect(path)
    # A commit is the journal's deletion, and only this level waits for that to reach the disk.
    database.execute("PRAGMA synchronous = EXTRA")
    return closing(database)
