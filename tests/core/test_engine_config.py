import json

import pytest

from kvrelay_core.engine_config import ConnectorConfig, Ticket
from kvrelay_core.errors import SetupError


def test_the_connector_reads_what_the_sidecar_writes():
    config = ConnectorConfig(sidecar="unix:/run/a b.sock", kv_listen="[::1]:0", insecure=True)
    written = json.loads(config.kv_transfer_config())
    assert ConnectorConfig.parse(written["kv_connector_extra_config"]) == config


def test_the_role_that_a_released_sidecar_sends_is_accepted():
    sent = {"transport": "nixl", "role": "decode"}
    assert ConnectorConfig.parse(sent) == ConnectorConfig(transport="nixl")


def test_a_misspelt_setting_is_named():
    with pytest.raises(SetupError, match="kv_lisen"):
        ConnectorConfig.parse({"kv_lisen": "127.0.0.1:0"})


def test_a_ticket_survives_json():
    ticket = Ticket("prefill", "t", "lease", "token")
    assert Ticket.from_params(json.loads(json.dumps(ticket.to_params()))) == ticket


@pytest.mark.parametrize(
    "params",
    [None, 3, "kvrelay", {}, {"kvrelay": 1}, {"kvrelay": {"leg": "x", "transfer_id": "t"}}],
)
def test_anything_else_is_no_ticket(params):
    assert Ticket.from_params(params) is None
