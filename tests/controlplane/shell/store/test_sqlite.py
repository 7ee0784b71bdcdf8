"""Old files open, and a file that cannot be trusted is left alone."""

import shutil
import sqlite3
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import pytest

from kvrelay.v1.admin_pb2 import STRATEGY_LEAST_LOADED
from kvrelay_controlplane.base.policy import Policy
from kvrelay_controlplane.shell.store import open_store
from kvrelay_controlplane.shell.store.sqlite import SqliteStore
from kvrelay_core.errors import SetupError
from tests.controlplane.shell.store.samples import IN_FORMAT_1

FORMAT_1 = Path(__file__).with_name("format-1.db")


@pytest.fixture
def path(tmp_path):
    return shutil.copyfile(FORMAT_1, tmp_path / "control.db")


def execute(*statements):
    def change(path):
        with closing(sqlite3.connect(path)) as database:
            database.executescript(";".join(statements))

    return change


def overwrite(offset, data):
    def change(path):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    return change


def test_a_file_of_the_first_format_still_opens(path):
    assert SqliteStore(path).load() == IN_FORMAT_1


def test_a_file_of_the_first_format_takes_every_field_of_todays_policy(path):
    policy = Policy(strategy=STRATEGY_LEAST_LOADED, rebalance=True, rebalance_interval=7.5)
    SqliteStore(path).save_policy(asdict(policy))
    saved = SqliteStore(path).load()
    assert (Policy().changed(saved.policy), saved.decisions) == (policy, IN_FORMAT_1.decisions)


def test_a_write_that_was_cut_short_is_rolled_back(path, tmp_path):
    crashed = tmp_path / "crashed.db"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA cache_size = 1")  # So that the half-done write reaches the file.
        rows = [(f"d{number}", "x" * 1000) for number in range(200)]
        database.executemany("REPLACE INTO decisions VALUES (?, ?)", rows)
        shutil.copyfile(path, crashed)
        shutil.copyfile(f"{path}-journal", f"{crashed}-journal")
    assert crashed.read_bytes() != FORMAT_1.read_bytes()
    assert SqliteStore(crashed).load() == IN_FORMAT_1


@pytest.mark.parametrize(
    ("spoil", "says"),
    [
        (execute("PRAGMA user_version = 2"), "has format 2"),
        (execute("PRAGMA journal_mode = WAL", "PRAGMA application_id = 0"), "not a kvrelay store"),
        (lambda path: path.write_text("my notes\n" * 100), "is damaged"),
        (lambda path: path.write_text("x"), "not a kvrelay store"),
        (lambda path: path.write_bytes(path.read_bytes()[:6000]), "is damaged"),
        (overwrite(4096, b"\xff" * 64), "is damaged"),
        (execute("DROP TABLE policy"), "is damaged"),
        (execute('UPDATE decisions SET json = \'{"hold": "maybe"}\''), "is damaged"),
        (execute("UPDATE decisions SET json = '{\"role\": 9}'"), "unknown role"),
        (execute("UPDATE policy SET json = '\"soon\"'"), "is damaged"),
        (execute("INSERT INTO policy VALUES ('colour', 'not JSON')"), "is damaged"),
        (execute("INSERT INTO policy VALUES ('strategy', '[]')"), "is damaged"),
    ],
)
def test_a_damaged_foreign_or_newer_file_is_refused_and_untouched(path, spoil, says):
    spoil(path)
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(SetupError, match=says) as refusal:
        SqliteStore(path).load()
    assert str(path) in str(refusal.value)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_the_default_is_under_the_state_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    open_store("").load()
    assert (tmp_path / "kvrelay" / "control.db").is_file()


@pytest.mark.parametrize(
    ("url", "says"),
    [
        ("control.db", "must be sqlite:///FILE"),
        ("sqlite:///", "must be sqlite:///FILE"),
        ("sqlite:///var/lib/control.db", "as in sqlite:////var/lib/control.db"),
        ("sqlite:///.", "cannot use the store"),
    ],
)
def test_a_bad_location_is_explained(url, says, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SetupError, match=says):
        open_store(url).load()
