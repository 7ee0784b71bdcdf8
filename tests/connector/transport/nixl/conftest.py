import pytest


@pytest.fixture(autouse=True)
def over_tcp(monkeypatch):
    """Through shared memory a read is over when its call returns, which hides every race."""
    monkeypatch.setenv("UCX_TLS", "tcp")
    monkeypatch.delenv("UCX_NET_DEVICES", raising=False)


@pytest.fixture
def p(worker):
    return worker(transport="nixl")


@pytest.fixture
def d(worker):
    return worker(transport="nixl")
