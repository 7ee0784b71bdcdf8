"""The keys that the gateway, the peer listener and the engine each require."""

import os

from kvrelay_core.credentials import API_KEY, Token
from kvrelay_sidecar.config import SidecarConfig
from kvrelay_sidecar.engine.command import flag_values


def engine_keys(config: SidecarConfig) -> list[Token]:
    """The API keys that the engine itself asks for."""
    keys = flag_values(config.engine_command, "--api-key") or [os.environ.get("VLLM_API_KEY", "")]
    return [Token(key) for key in keys if key]


def client_keys(config: SidecarConfig) -> list[Token]:
    """The keys that the gateway accepts: kvrelay's own, or failing that the engine's."""
    key = Token.from_env(API_KEY)
    return [key] if key else engine_keys(config)


def peer_token(config: SidecarConfig) -> Token:
    """The token that sidecars present to each other.

    Without cluster credentials it is the API key, since an open peer listener would let anyone
    bypass that key.
    """
    keys = client_keys(config)
    return keys[0] if keys and not config.credentials else config.credentials.token
