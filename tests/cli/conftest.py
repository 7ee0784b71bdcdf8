import pytest

from tests.cli import samples
from tests.cli.fakes import serving


@pytest.fixture
def admin(monkeypatch):
    with serving() as admin:
        monkeypatch.setenv("KVRELAY_CONTROL", admin.address)
        monkeypatch.setenv("COLUMNS", "80")
        admin.instances = [samples.instance(f"decode-{i}") for i in range(5)]
        admin.transfers = [samples.transfer(f"t-{i}") for i in range(3)]
        yield admin
