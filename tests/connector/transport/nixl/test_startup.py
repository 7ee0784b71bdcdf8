"""Where NIXL listens, and when an engine may not start with it."""

import sys

import psutil
import pytest

from kvrelay_connector.transport.nixl.transport import NixlTransport
from kvrelay_connector.transport.tcp import TcpTransport
from kvrelay_core.credentials import ClusterCredentials, Token
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError
from tests.certificates import issue_certificates
from tests.connector.transport.nixl.reads import sockets

pytestmark = pytest.mark.slow


def test_with_a_loopback_listener_ucx_listens_nowhere_else(worker):
    before = sockets(psutil.CONN_LISTEN)
    worker(transport="nixl")
    hosts = [c.laddr.ip for c in sockets(psutil.CONN_LISTEN) if c not in before]
    assert len(hosts) > 1 and set(hosts) <= {"127.0.0.1", "::1"}


def test_a_missing_nixl_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "nixl._bindings", None)
    TcpTransport.check(ConnectorConfig(), ClusterCredentials())
    with pytest.raises(SetupError, match=r"install kvrelay\[nixl\]"):
        NixlTransport.check(ConnectorConfig(transport="nixl"), ClusterCredentials())


def test_no_credential_makes_a_public_nixl_safe(tmp_path):
    public = {"transport": "nixl", "kv_listen": "0.0.0.0:0"}
    causes = {
        "no token covers it": ClusterCredentials(Token("secret")),
        "mutual TLS does not cover it": ClusterCredentials(tls=issue_certificates(tmp_path)),
    }
    for cause, credentials in causes.items():
        with pytest.raises(SetupError, match=f"{cause}: pass --insecure"):
            NixlTransport.check(ConnectorConfig(**public), credentials)
        NixlTransport.check(ConnectorConfig(**public, insecure=True), credentials)


def test_a_device_that_ucx_lacks_stops_start_up(worker, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "absent0")
    with pytest.raises(SetupError, match="check UCX_NET_DEVICES"):
        worker(transport="nixl")
