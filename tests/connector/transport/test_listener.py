"""Where the ranks of an engine that spans hosts listen, and what they tell their peers."""

import pytest

from kvrelay_connector.transport.listener import Host, open_listener
from kvrelay_core.credentials import ClusterCredentials, Token
from kvrelay_core.engine_config import ConnectorConfig
from kvrelay_core.errors import SetupError
from tests.hosts import Network

HEAD, OTHER = "192.0.2.1", "192.0.2.2"


@pytest.fixture(scope="module")
def network():
    with Network("head", "other") as network:
        yield network


@pytest.mark.parametrize("other", [("b", 0), ("a", 1)], ids=["placed by Ray", "node 1"])
@pytest.mark.parametrize(
    ("listen", "advertise", "bound"),
    [(f"{HEAD}:8100", "", OTHER), ("0.0.0.0:8100", f"{HEAD}:8100", "0.0.0.0")],
)
def test_a_rank_given_the_heads_address_uses_its_own(network, other, listen, advertise, bound):
    config = ConnectorConfig(kv_listen=listen, kv_advertise=advertise)
    first = Host("a", 0, config)
    assert first.own_config(first) == config
    with network["other"].entered():
        own = Host(*other, config).own_config(first)
        listener, address = open_listener(own, ClusterCredentials(Token("sesame")), rank=1)
    with listener, network["head"].connect(address.host, address.port):
        assert listener.getsockname() == (bound, 8101)
        assert str(address) == f"{OTHER}:8101"


def test_a_rank_keeps_an_address_that_was_meant_for_it():
    first = Host("a", 0, ConnectorConfig(kv_listen="0.0.0.0:8100", kv_advertise="127.0.0.1:9000"))
    config = ConnectorConfig(kv_listen="0.0.0.0:8100", kv_advertise="127.0.0.1:9008")
    assert Host("a", 1, config).own_config(first) == config


def test_a_forwarded_port_on_the_heads_address_is_kept(network):
    first = Host("a", 0, ConnectorConfig(kv_listen="0.0.0.0:8100", kv_advertise=f"{HEAD}:9000"))
    config = ConnectorConfig(kv_listen="0.0.0.0:8100", kv_advertise=f"{HEAD}:9008")
    with network["other"].entered():
        assert Host("b", 1, config).own_config(first) == config


def test_ranks_on_two_hosts_cannot_share_loopback():
    with pytest.raises(SetupError, match=r"ranks on a and b.* on 127\.0\.0\.1"):
        Host("b", 0, ConnectorConfig()).own_config(Host("a", 0, ConnectorConfig()))
