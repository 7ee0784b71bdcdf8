"""Whether a request can be split into two legs."""

import msgspec
from msgspec import Raw

from kvrelay_sidecar.api.body import Body, type_of
from kvrelay_sidecar.api.prompt import (
    MAX_PROMPTS,
    are_alike,
    estimate_prompt_tokens,
    has_media,
    prompts,
    truncates,
)
from kvrelay_sidecar.api.routes import CHAT, CHAT_BATCH, COMPLETIONS, RESPONSES, Route

PROMPTS_AT_ONCE = 32
MAX_SHARED_BYTES = 256 << 10
"""The most that a list may have beside its prompts, since every leg gets a copy."""

# An estimate is rough, so only one this many times the limit is taken to be past it.
_SURELY_TOO_LONG = 2


class Demand(msgspec.Struct, frozen=True):
    """What a request asks of the cluster."""

    prompt_tokens: int
    local_reason: str


def demand(route: Route, body: Body, max_model_len: int | None) -> Demand:
    """No estimate is above `max_model_len`, or a queue would wait for room that no pool has."""
    tokens, reason = estimate_prompt_tokens(body), local_reason(route, body)
    if max_model_len is None:
        return Demand(tokens, reason)
    one_prompt = reason not in ("prompt_list", "batch_route")
    if tokens > _SURELY_TOO_LONG * max_model_len and one_prompt and not truncates(body):
        # The engine refuses it before it takes any blocks.
        return Demand(1, "too_long")
    return Demand(min(tokens, max_model_len), reason)


def local_reason(route: Route, body: Body) -> str:
    """Why the request must run on one engine, or "" if it can be split."""
    if route is CHAT_BATCH:
        return "batch_route"
    if body.get("use_beam_search"):
        return "beam_search"
    if _wants_prompt_logprobs(route, body):
        return "prompt_logprobs"
    if body.get("prompt_embeds"):
        return "prompt_embeds"
    if has_media(body):
        return "multimodal"
    if route is COMPLETIONS and len(prompts(body)) > 1:
        return "prompt_list"
    return _responses_reason(body) if route is RESPONSES else ""


def separable_prompts(body: Body) -> list[Raw]:
    """The prompts of a list that can have a transfer each, and be merged exactly."""
    items = prompts(body)
    if len(items) < 2:
        return []
    # vLLM checks every prompt before it sends a status, so a stream's must all start at once.
    limit = PROMPTS_AT_ONCE if body.get("stream") else MAX_PROMPTS
    shared = sum(len(name) + len(raw) for name, raw in body.fields.items() if name != "prompt")
    if len(items) > limit or shared > MAX_SHARED_BYTES:
        return []
    if local_reason(COMPLETIONS, body) != "prompt_list":
        return []
    # A mixed list is an error, and an empty prompt alone is not the same as one in a list.
    return items if are_alike(items) else []


def _wants_prompt_logprobs(route: Route, body: Body) -> bool:
    if body.get("prompt_logprobs") is not None:
        return True
    # With echo, vLLM takes them from `logprobs`, or in chat from `top_logprobs`, default 0.
    return bool(body.get("echo")) and (route is CHAT or body.get("logprobs") is not None)


def _responses_reason(body: Body) -> str:
    if body.get("background"):
        return "background_response"
    if body.get("previous_response_id"):
        return "chained_response"
    if body.get("truncation") not in (None, "disabled"):
        return "auto_truncation"
    tools = body.get("tools")
    if isinstance(tools, list) and any(type_of(tool) != "function" for tool in tools):
        # The engine runs these itself, and would use one ticket for each turn's prompt.
        return "built_in_tools"
    return ""
