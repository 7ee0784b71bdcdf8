"""The engine's routes that kvrelay exposes. All others, such as vLLM's admin routes, are hidden."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, eq=False)
class Route:
    """One of vLLM's HTTP routes that the gateway serves."""

    method: str
    path: str
    operation: str = ""
    """For a route that generates, its operation name in OpenTelemetry's GenAI conventions."""

    @property
    def is_anthropic(self) -> bool:
        return self.path.startswith("/v1/messages")


COMPLETIONS = Route("POST", "/v1/completions", "text_completion")
CHAT = Route("POST", "/v1/chat/completions", "chat")
CHAT_BATCH = Route("POST", "/v1/chat/completions/batch", "chat")
RESPONSES = Route("POST", "/v1/responses", "chat")
MESSAGES = Route("POST", "/v1/messages", "chat")
GENERATING = (COMPLETIONS, CHAT, CHAT_BATCH, RESPONSES, MESSAGES)

DETOKENIZE = Route("POST", "/detokenize")
TOKENIZING = (Route("POST", "/tokenize"), DETOKENIZE, Route("POST", "/v1/messages/count_tokens"))

STORED = (
    Route("GET", "/v1/responses/{response_id}"),
    Route("POST", "/v1/responses/{response_id}/cancel"),
)

MODELS = Route("GET", "/v1/models")
VERSION = Route("GET", "/version")
PREFLIGHTS = tuple(
    Route("OPTIONS", route.path) for route in (*GENERATING, *TOKENIZING, *STORED, MODELS)
)
"""Browsers' CORS preflight requests, which the engine answers by its own settings."""

ENGINE_ROUTES = (*GENERATING, *TOKENIZING, *STORED, VERSION, *PREFLIGHTS)
