"""Stores for operators' decisions, which must outlive a control plane.

All other state is rebuilt from what the sidecars report when they join.
"""

import os
from importlib.util import find_spec
from pathlib import Path

from kvrelay_controlplane.shell.store.base import Store
from kvrelay_controlplane.shell.store.sqlite import SqliteStore
from kvrelay_core.errors import SetupError


def open_store(url: str) -> Store:
    """Check the URL and return its store, without opening any file or connection yet."""
    if not url:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
        return SqliteStore(Path(state) / "kvrelay" / "control.db")
    if url.startswith("etcd://"):
        if not find_spec("etcd3gw"):
            raise SetupError("a store in etcd needs kvrelay's etcd extra: pip install '.[etcd]'")
        from kvrelay_controlplane.shell.store.etcd import EtcdStore

        return EtcdStore(url)
    name = url.removeprefix("sqlite:///")
    if name in (url, ""):
        raise SetupError(
            "a store must be sqlite:///FILE, as in sqlite:////var/lib/control.db, "
            "or etcd://HOST:PORT[,...][/PREFIX]"
        )
    path = Path(name)
    if not (path.is_absolute() or path.parent.is_dir()):
        raise SetupError(
            f"there is no folder {path.absolute().parent} for the store. "
            f"An absolute path brings its own slash, as in sqlite:////{name}"
        )
    return SqliteStore(path.absolute())
