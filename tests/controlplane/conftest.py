import secrets

import pytest

from tests.controlplane.wire import control_plane
from tests.etcd import running_etcd


@pytest.fixture
async def plane(tmp_path):
    """A control plane that p0 and d0 have joined."""
    async with control_plane(tmp_path) as plane:
        await plane.join("p0")
        await plane.join("d0")
        yield plane


@pytest.fixture(scope="package")
def etcd(tmp_path_factory):
    with running_etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def prefix(monkeypatch):
    """A test's own part of the shared etcd, where no stall of the machine ends a lease."""
    monkeypatch.setattr("kvrelay_controlplane.shell.store.etcd.LEASE_SECONDS", 60)
    return secrets.token_hex(4)
