"""What a sidecar tells its connector through vLLM: once at start-up, and with each leg."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec

from kvrelay_core.errors import SetupError
from kvrelay_core.siblings import TransferConfig
from kvrelay_core.stripes import Stripe

DEFAULT_CONNECTOR_ADDRESS = "127.0.0.1:7072"

Transport = Literal["tcp", "nixl"]

T = TypeVar("T")


class ConnectorConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The `kv_connector_extra_config`. Credentials reach the engine in its environment."""

    sidecar: str = DEFAULT_CONNECTOR_ADDRESS
    """The sidecar's ConnectorService: `unix:PATH`, or a loopback `HOST:PORT`."""
    kv_listen: str = "127.0.0.1:0"
    """Where this host's first rank serves KV. Others count up from its port, unless that is 0."""
    kv_advertise: str = ""
    """Where peers reach that listener, if elsewhere. Port 0 stands for the bound port."""
    insecure: bool = False
    transport: Transport = "tcp"
    """The preferred transport. Every engine also supports TCP."""

    @classmethod
    def parse(cls, extra_config: dict[str, Any]) -> Self:
        # Released sidecars also send the instance's role, which no engine uses.
        settings = {name: value for name, value in extra_config.items() if name != "role"}
        try:
            return msgspec.convert(settings, cls)
        except msgspec.ValidationError as error:
            raise SetupError(f"kv_connector_extra_config: {error}") from error

    def kv_transfer_config(self, siblings: Sequence[TransferConfig] = ()) -> str:
        """The value of vLLM's `--kv-transfer-config`, with these connectors after kvrelay's."""
        config: TransferConfig = {
            "kv_connector": "KvRelayConnector",
            "kv_connector_module_path": "kvrelay_connector.connector",
            # Every engine both prefills and decodes under this role. A consumer's role would
            # also turn on --enable-mm-embeds: see the connector's adapter/kv_role.py.
            "kv_role": "kv_producer",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": self,
        }
        if siblings:
            children = [dict(child) for child in (config, *siblings)]
            # vLLM makes the outer id unique to each data-parallel rank, and passes it down.
            ids = [child.pop("engine_id") for child in children if "engine_id" in child]
            config |= {"engine_id": ids[0]} if ids else {}
            config["kv_connector"] = "MultiConnector"
            config["kv_connector_extra_config"] = {"connectors": children}
        return msgspec.json.encode(config).decode()


class PrefixKeys(msgspec.Struct, frozen=True, omit_defaults=True):
    """The keys of a prompt's pieces, by which an engine reports the pieces that it has cached.

    The gateway sends them in `kv_transfer_params`, even for a request that runs on one engine.
    """

    keys: list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]]
    end_tokens: list[int]
    """Where each piece ends, on the scale of `prompt_tokens`."""
    prompt_tokens: Annotated[int, msgspec.Meta(gt=0)]
    """The gateway's estimate of the prompt's length."""
    tokens_held: int = 0
    """The longest prefix that any engine is known to hold, on the same scale."""
    request_id: str = ""
    """The id under which the engine is to report its progress on this leg, if it is to."""

    def to_params(self) -> dict[str, Any]:
        return {"kvrelay_prefix": msgspec.to_builtins(self)}

    @classmethod
    def from_params(cls, params: object) -> Self | None:
        return take_param(params, "kvrelay_prefix", cls)


class Ticket(msgspec.Struct, frozen=True, omit_defaults=True):
    """Ties a leg to its transfer. The gateway sends it in the request's `kv_transfer_params`."""

    leg: Literal["prefill", "decode"]
    transfer_id: str
    lease_id: str = ""
    read_token: str = ""
    cached_only: bool = False
    """Whether the leg only lends its cache. `PrefillLeg` explains this field and the rest."""
    alignment: int = 0
    load_transfer_id: str = ""
    tail_tokens: int = 0
    stripe: Stripe | None = None

    @property
    def load_id(self) -> str:
        """The transfer that fills this leg's prefix, or "" if there is none."""
        return self.transfer_id if self.leg == "decode" else self.load_transfer_id

    def to_params(self) -> dict[str, Any]:
        return {"kvrelay": msgspec.to_builtins(self)}

    @classmethod
    def from_params(cls, params: object) -> Self | None:
        return take_param(params, "kvrelay", cls)


REQUEST_ID = "kvrelay_request"
"""The key in `kv_transfer_params` of the id under which an engine reports a leg's times."""


def take_param(params: object, name: str, kind: type[T]) -> T | None:
    """`params[name]` as a `kind`, or None for anything else, however malformed."""
    if not isinstance(params, dict) or name not in params:
        return None
    try:
        return msgspec.convert(params[name], kind)
    except msgspec.ValidationError:
        return None
