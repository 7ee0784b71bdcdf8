"""Every route of vLLM's: how the gateway serves it, or why it does not."""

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

FORMS = (Route("POST", "/v1/audio/transcriptions"), Route("POST", "/v1/audio/translations"))
UNSPLIT = (
    *FORMS,
    *(Route("POST", path, "embeddings") for path in ("/v1/embeddings", "/v2/embed")),
    *(Route("POST", path) for path in ("/pooling", "/classify", "/score", "/v1/score")),
    *(Route("POST", path) for path in ("/rerank", "/v1/rerank", "/v2/rerank")),
    *(Route("POST", path) for path in ("/invocations", "/generative_scoring", "/cohere/v2/chat")),
    *(Route("POST", path) for path in ("/v1/systemone", "/v1/decisions")),
)
"""These are admitted and balanced as any request is, and run on one engine."""

UNSALTED = (*FORMS, *(it for it in UNSPLIT if it.path in ("/cohere/v2/chat", "/v2/embed")))
"""vLLM ignores a `cache_salt` on these."""

DETOKENIZE = Route("POST", "/detokenize")
TOKENIZING = (Route("POST", "/tokenize"), DETOKENIZE, Route("POST", "/v1/messages/count_tokens"))

STORED = (
    Route("GET", "/v1/responses/{response_id}"),
    Route("POST", "/v1/responses/{response_id}/cancel"),
)

MODELS = Route("GET", "/v1/models")
VERSION = Route("GET", "/version")
DOCS = tuple(
    Route("GET", path)
    for path in ("/docs", "/docs/oauth2-redirect", "/redoc", "/openapi.json", "/static/{name}")
)
OWN_ENGINE = (
    *(Route("GET", path) for path in ("/load", "/tokenizer_info", "/server_info")),
    *(Route("GET", path) for path in ("/health_generate", "/kv_event_sources")),
    *(Route("POST", path) for path in ("/start_profile", "/stop_profile")),
)
"""These are about one engine, which is that of the sidecar that is asked."""

PREFLIGHTS = tuple(
    Route("OPTIONS", route.path) for route in (*GENERATING, *UNSPLIT, *TOKENIZING, *STORED, MODELS)
)
"""Browsers' CORS preflight requests, which the engine answers by its own settings."""

ENGINE_ROUTES = (*GENERATING, *UNSPLIT, *TOKENIZING, *STORED, VERSION, *DOCS, *PREFLIGHTS)
"""What sidecars pass to each other's engines."""

REFUSED = {
    "`kvrelay adapters` loads and unloads an adapter on every engine": (
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
        *("/adapters", "/adapters/{adapter_name}"),
    ),
    "it is for vLLM's own disaggregation, and would let a client choose an engine's peers": (
        *("/inference/v1/{name}", "/cohere/v2/chat/render"),
        *(f"{route.path}/render" for route in (COMPLETIONS, CHAT, RESPONSES, MESSAGES)),
        *(f"{route.path}/derender" for route in (COMPLETIONS, CHAT)),
    ),
    "the gateway speaks no WebSocket": ("/v1/realtime",),
    "it would change an engine behind the control plane's back: drain or restart the instance": (
        *("/sleep", "/wake_up", "/is_sleeping", "/pause", "/resume", "/is_paused"),
        *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"),
        *("/release_kv_cache_memory", "/abort_requests", "/collective_rpc", "/checkpoint/{name}"),
        *("/scale_elastic_ep", "/is_scaling_elastic_ep", "/get_world_size"),
        *("/fault_tolerance/{name}", "/v1/fault_tolerance/{name}"),
        *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine"),
        *("/start_weight_update", "/start_draft_weight_update", "/finish_weight_update"),
        *("/update_weights", "/update_weight_version", "/weight_checker", "/weight_info"),
    ),
}
"""By the reason that a client is given, the paths that are not served."""
