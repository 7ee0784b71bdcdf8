"""The key that a local cluster's sidecars ask of their clients."""

import os
from dataclasses import dataclass

from kvrelay_core.credentials import API_KEY, Token

_ENGINE_API_KEY = "VLLM_API_KEY"


@dataclass(frozen=True, slots=True)
class ApiKey:
    token: Token
    in_shell: str
    """How a command that we print names the key without showing it."""


def api_key() -> ApiKey:
    if token := Token.from_env(API_KEY):
        in_shell = f"${API_KEY}" if os.environ.get(API_KEY) else f'$(head -n 1 "${API_KEY}_FILE")'
        return ApiKey(token, in_shell)
    return ApiKey(Token(os.environ.get(_ENGINE_API_KEY, "")), f"${_ENGINE_API_KEY}")
