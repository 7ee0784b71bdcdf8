import pytest

from tests.compatibility.cluster import Version
from tests.project.tools import ROOT
from tests.released import unpack


@pytest.fixture(scope="session")
def today():
    return Version(ROOT)


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    unpack(folder := tmp_path_factory.mktemp("released"))
    return Version(folder)
