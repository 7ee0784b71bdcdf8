"""What a sidecar tells its connector through vLLM: once at start-up, and with each leg."""

from typing import Any, Literal, Self

import msgspec

from kvrelay_core.errors import SetupError

DEFAULT_CONNECTOR_ADDRESS = "127.0.0.1:7072"


class ConnectorConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The `kv_connector_extra_config`. Credentials reach the engine in its environment."""

    sidecar: str = DEFAULT_CONNECTOR_ADDRESS
    """The sidecar's ConnectorService: `unix:PATH`, or a loopback `HOST:PORT`."""
    kv_listen: str = "127.0.0.1:0"
    """Where rank 0 serves KV. Later ranks count up from its port, unless that is 0."""
    kv_advertise: str = ""
    """Where peers reach that listener, if elsewhere. Port 0 stands for the bound port."""
    insecure: bool = False

    @classmethod
    def parse(cls, extra_config: dict[str, Any]) -> Self:
        try:
            return msgspec.convert(extra_config, cls)
        except msgspec.ValidationError as error:
            raise SetupError(f"kv_connector_extra_config: {error}") from error

    def kv_transfer_config(self) -> str:
        """The value of vLLM's `--kv-transfer-config`."""
        config = {
            "kv_connector": "KvRelayConnector",
            "kv_connector_module_path": "kvrelay_connector.connector",
            # Any engine can do either job, so a role changes without a reload.
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": self,
        }
        return msgspec.json.encode(config).decode()


class Ticket(msgspec.Struct, frozen=True, omit_defaults=True):
    """Ties a leg to its transfer. It rides in the request's `kv_transfer_params`."""

    leg: Literal["prefill", "decode"]
    transfer_id: str
    lease_id: str = ""
    read_token: str = ""

    def to_params(self) -> dict[str, Any]:
        return {"kvrelay": msgspec.to_builtins(self)}

    @classmethod
    def from_params(cls, params: object) -> Self | None:
        """The ticket in `params`, or None for anything else, however malformed."""
        if not isinstance(params, dict) or "kvrelay" not in params:
            return None
        try:
            return msgspec.convert(params["kvrelay"], cls)
        except msgspec.ValidationError:
            return None
