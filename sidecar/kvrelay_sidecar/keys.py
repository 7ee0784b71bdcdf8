"""The keys that the gateway, the peer listener and the engine each require."""

import os

from kvrelay_core.credentials import API_KEY, Token
from kvrelay_sidecar.config import SidecarConfig
from kvrelay_sidecar.engine.flags import ServerFlags


def engine_key(config: SidecarConfig) -> Token:
    """The API keys that the engine itself asks for."""
    keys = ServerFlags.of(config.engine_command).api_key
    return Token(*keys or [os.environ.get("VLLM_API_KEY", "")])


def client_key(config: SidecarConfig) -> Token:
    """What the gateway accepts besides tenants' keys: kvrelay's own, or else the engine's."""
    return Token.from_env(API_KEY) or engine_key(config)


def peer_token(config: SidecarConfig) -> Token:
    """The token that sidecars present to each other.

    Without cluster credentials it is the API key, since an open peer listener would let anyone
    bypass that key.
    """
    return config.credentials.token if config.credentials else client_key(config)
