"""A store in one file, for one control plane."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self

from kvrelay_controlplane.base.policy import PolicyChanges
from kvrelay_controlplane.controllers.adapters import Adapter
from kvrelay_controlplane.fleet.instance import Decision
from kvrelay_controlplane.shell.store.base import Saved, StoreError, encode
from kvrelay_core.errors import SetupError

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"kvrl")
_JOURNAL_BYTES = 32 << 10
"""About the room that a save needs."""
_SCHEMA = f"""
    BEGIN;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT};
    CREATE TABLE decisions (instance TEXT PRIMARY KEY NOT NULL, json TEXT NOT NULL);
    CREATE TABLE policy (field TEXT PRIMARY KEY NOT NULL, json TEXT NOT NULL);
    COMMIT;
"""


class SqliteStore:
    """Both a `Store` and its `StoreSession`: with one control plane, the term never ends.

    Writes are rare, so each opens the file for itself and nothing stays locked.
    """

    term = 0

    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> Saved:
        with self._opening():
            return self._read_a_copy() or Saved({}, {})

    def campaign(self, address: str, after: int = 0) -> Self:
        return self

    def load(self) -> Saved:
        """Read the store, or make an empty one. A file that is refused is never opened to write."""
        with self._opening():
            if saved := self._read_a_copy():
                return saved
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with _connect(self._path) as database:
                database.executescript(_SCHEMA)
        return Saved({}, {})

    def save_decision(self, instance_id: str, decision: Decision) -> None:
        with self._transaction() as database:
            database.execute(
                "REPLACE INTO decisions VALUES (?, ?)", (instance_id, encode(decision))
            )

    def save_policy(self, changes: PolicyChanges) -> None:
        with self._transaction() as database:
            rows = [(name, encode(value)) for name, value in changes.items()]
            database.executemany("REPLACE INTO policy VALUES (?, ?)", rows)

    def save_adapters(self, adapters: list[Adapter]) -> None:
        """The list is one row of a table that the first save adds, and that a release which knows
        of no adapters ignores. So it needs no new format."""
        with self._transaction() as database:
            database.execute("CREATE TABLE IF NOT EXISTS adapters (id INTEGER PRIMARY KEY, json)")
            database.execute("REPLACE INTO adapters VALUES (0, ?)", (encode(adapters),))

    def renew(self) -> None:
        pass

    def why_full(self) -> str:
        try:
            with tempfile.TemporaryFile(dir=self._path.parent) as journal:
                journal.write(bytes(_JOURNAL_BYTES))
        except OSError as error:
            return f"cannot write beside the store {self._path}: {error.strerror}"
        return ""

    def resign(self) -> None:
        pass

    @contextmanager
    def _opening(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot use the store {self._path}: {error}") from error

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with _connect(self._path) as database, database:
                yield database
        except sqlite3.Error as error:
            raise StoreError(f"cannot write to the store {self._path}: {error}") from error

    def _read_a_copy(self) -> Saved | None:
        """The store's contents, or None if it has not been created.

        Even a reader rolls back a crashed write, which would change a file that may yet be refused.
        """
        if not self._path.exists():
            return None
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
            return None  # Creation was cut short. SQLite calls a one-byte file empty too.
        if pragma("application_id") != _APPLICATION_ID:
            raise self._refusal("is not a kvrelay store")
        if (found := pragma("user_version")) != FORMAT:
            raise self._refusal(f"has format {found}, and this kvrelay reads format {FORMAT}")
        if (verdict := pragma("integrity_check")) != "ok":
            raise ValueError(verdict)
        has_adapters = database.execute("PRAGMA table_info(adapters)").fetchall()
        adapters = database.execute("SELECT json FROM adapters") if has_adapters else ()
        return Saved.decode(
            database.execute("SELECT instance, json FROM decisions"),
            database.execute("SELECT field, json FROM policy"),
            "".join(text for (text,) in adapters),
        )

    def _refusal(self, why: str) -> SetupError:
        return SetupError(
            f"the store {self._path} {why}. It was left untouched: "
            "move it away to start afresh, or name another with --store"
        )


def _connect(path: Path) -> closing[sqlite3.Connection]:
    database = sqlite3.connect(path)
    # SQLite commits by deleting its journal, and only EXTRA waits until that is on the disk.
    database.execute("PRAGMA synchronous = EXTRA")
    return closing(database)
